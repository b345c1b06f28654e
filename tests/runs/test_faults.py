"""Whatever stops a run, the same command ends where the unbroken run does."""

import errno
import itertools
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import time

import advised
import folders
import pytest
import torch
from folders import assert_same_run, contents
from pydantic import BaseModel, SecretStr

import apprentice
from apprentice import Recipe, Run, ToolEnv, UserError
from apprentice.cli.scoring import evaluate_run
from apprentice.engine.learning.learner import Learner
from apprentice.engine.learning.optimizer import Optimizer
from apprentice.engine.sampling.sampler import Sampler

SETTINGS = {"updates": 6, "checkpoint_every": 2, "imitation_examples": 3, "imitation_batch_size": 1}


@pytest.fixture
def recipe(recipe):
    return recipe.with_settings(**SETTINGS)


@pytest.fixture
def unbroken(recipe, tmp_path):
    return apprentice.train(recipe, tmp_path / "unbroken")


def test_a_run_killed_at_a_random_moment(recipe, recipe_file, unbroken, tmp_path, request):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["apprentice.training.loop", "transformers.models.llama.modeling_llama"]
    )

    def run_for(seconds, out):
        started = context.Event()
        process = context.Process(target=folders.train, args=(recipe_file, out, SETTINGS, started))
        process.start()
        assert started.wait(120)
        begun = time.monotonic()
        process.join(seconds)
        process.kill()
        process.join()
        return process.exitcode, time.monotonic() - begun

    code, whole = run_for(120, tmp_path / "timed")
    assert code == 0
    moments, kills = random.Random(0), 0
    while kills < request.config.getoption("--kills"):
        out = tmp_path / "killed"
        code, _ = run_for(moments.uniform(0, whole), out)
        assert code in (0, -signal.SIGKILL)
        kills += bool(code)
        assert_same_run(apprentice.train(recipe, out), unbroken)
        shutil.rmtree(out)


@pytest.fixture(autouse=True)
def as_at_a_terminal():
    """A job that a shell starts in the background ignores Ctrl-C."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def interrupt_once(monkeypatch, owner, method, is_due, times=1):
    original, sent = getattr(owner, method), []

    def interrupted(*arguments, **options):
        if not sent and is_due():
            sent.append(True)
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, interrupted)


@pytest.mark.parametrize(
    ("owner", "method", "times", "saved"),
    [(Sampler, "_step", 1, 3), (Optimizer, "step", 1, 4), (Optimizer, "step", 2, 2)],
)
def test_ctrl_c_saves_every_whole_update(
    recipe, unbroken, out, monkeypatch, owner, method, times, saved
):
    interrupt_once(monkeypatch, owner, method, lambda: len(Run(out).metrics) == 3, times)
    with pytest.raises(KeyboardInterrupt):
        apprentice.train(recipe, out)
    assert max(Run(out).checkpoints()) == saved
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same_run(apprentice.train(recipe, out), unbroken)


@pytest.mark.parametrize(("changes", "steps_left"), [({}, 1), ({"seed": 1}, 3)])
def test_imitation_goes_on_where_ctrl_c_stopped_it_unless_settings_changed(
    recipe, out, tmp_path, monkeypatch, changes, steps_left
):
    recipe, passes = recipe.with_settings(updates=0), itertools.count(1)
    interrupt_once(monkeypatch, Learner, "backward", lambda: next(passes) == 2)
    with pytest.raises(KeyboardInterrupt):
        apprentice.train(recipe, out)
    steps, recipe = [], recipe.with_settings(**changes)
    interrupt_once(monkeypatch, Optimizer, "step", lambda: steps.append(1))
    run = apprentice.train(recipe, out)
    assert len(steps) == steps_left and not run.checkpoints("imitation")
    assert_same_run(run, apprentice.train(recipe, tmp_path / "unbroken"))


def test_a_disk_that_fills_again_and_again(recipe, unbroken, out, monkeypatch):
    def fsync(_):
        if next(writes) == room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    for room in (0, 3, 6, 9, 12, 5, 7):  # noqa: B007
        writes = itertools.count()
        with pytest.raises(UserError, match="no room to write"):
            apprentice.train(recipe, out)
        assert not list(out.rglob("*.partial"))
    room = None
    assert_same_run(apprentice.train(recipe, out), unbroken)


def test_weights_that_really_do_not_fit_leave_the_last_checkpoint(recipe, out):
    recipe = recipe.with_settings(lora_rank=0, imitation_examples=0, updates=1)
    apprentice.train(recipe, out)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"no room to write.*weights\.safetensors"):
            apprentice.train(recipe.with_settings(updates=2), out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(Run(out).checkpoints()) == [0, 1]


@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(recipe, unbroken, out, caplog, name):
    run = apprentice.train(recipe.with_settings(updates=4), out)
    file = run.checkpoint() / name
    file.write_bytes(cut := file.read_bytes()[:-9])
    assert run.checkpoint() == run.checkpoint_folder(4 if "optimizer" in name else 2)
    assert_same_run(apprentice.train(recipe, out), unbroken)
    assert "Going on from update-000002" in caplog.text
    assert [f.read_bytes() for f in out.glob(f"checkpoints/damaged-*/*/{name}")] == [cut]


def test_a_run_with_no_whole_checkpoint_is_left_as_it_is(recipe, out):
    apprentice.train(recipe, out)
    for file in out.glob("checkpoints/*/weights.safetensors"):
        file.write_bytes(b"")
    before = contents(out)
    with pytest.raises(UserError, match="Every checkpoint"):
        apprentice.train(recipe, out)
    assert contents(out) == before


@pytest.mark.parametrize("eval_every", [0, 4])
def test_a_graders_outage_keeps_the_updates_before_it(recipe, out, eval_every):
    recipe = recipe.with_settings(imitation_examples=0, max_unscored=0, eval_every=eval_every)
    splits = recipe.split_tasks()
    failing = {task.id for task in splits.validation or splits.train}

    def env(task):
        is_out = task["id"] in failing and len(Run(out).metrics) >= 3
        return ToolEnv("Go.", outcome=lambda answer: None if is_out else len(answer))

    with pytest.raises(UserError, match="could not be scored"):
        apprentice.train(recipe.with_settings(env=env), out)
    assert max(Run(out).checkpoints()) == 3


def test_nothing_is_unpickled(recipe, out, tmp_path, monkeypatch):
    apprentice.train(recipe.with_settings(updates=2, algorithm="ppo"), out)
    for owner, name in (
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ):
        monkeypatch.setattr(owner, name, None)
    run = apprentice.train(recipe.with_settings(updates=3, algorithm="ppo"), out)
    assert evaluate_run(run, {}).score["n"] == 7 and run.export(tmp_path / "exported").is_dir()
    kinds = {file.suffix for file in contents(out) if file.parent != run.tensorboard_folder}
    assert kinds == {".json", ".jsonl", ".safetensors", ".jinja", ".png"}


def test_api_keys_never_reach_the_run_folder(recipe, out, monkeypatch):
    keys = [f"k{n}-0123456789abcdef" for n in range(7)]
    monkeypatch.setenv("SEARCH_API_KEY", keys[0])

    class Judge(BaseModel):
        headers: dict[str, str]

    class Keyed(Recipe):
        judge_api_key: str = keys[1]
        other: SecretStr = SecretStr(keys[2])
        address: str = f"https://me:{keys[3]}@example.invalid"
        stop_token: str = "Final Answer:"
        judge: Judge = Judge(headers={"x-api-key": keys[6]})

    def double(number: int) -> str:
        if number % 2:
            raise ConnectionError(f"GET /search?key={keys[4]} failed")
        return " ".join([*keys[:4], keys[6]])

    def env(task):
        def grade(answer):
            if task["id"] == 10:
                raise PermissionError(f"Bearer {keys[5]} and {keys[1]}")
            return 0

        return ToolEnv(task["question"], [double], outcome=grade)

    def reply(prompt, seed):
        return "done" if "Result" in prompt else f'<call>double {{"number": {seed % 2}}}'

    advised.reply_with(monkeypatch, reply)
    changes = {"env": env, "updates": 1, "imitation_examples": 0}
    run = apprentice.train(Keyed(**dict(recipe) | changes), out)
    prompts = [advised.prompt(step) for episode in run.episodes() for step in episode.steps]
    everything = b"".join(contents(out).values()) + "".join(prompts).encode()
    assert [key for key in keys if key.encode() in everything] == []
    assert b"key=[redacted] failed" in everything and b"Bearer [redacted]" in everything
    assert run.info["settings"]["stop_token"] == "Final Answer:"
