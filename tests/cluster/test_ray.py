"""Real Ray, with the single-process run as the oracle."""

import os
import signal
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import advised
import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file

import apprentice
from apprentice import ToolEnv, UserError
from apprentice.algorithms.losses import ppo_clip

pytest.importorskip("ray")
connected = import_module("apprentice.cluster.local").connected


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with connected(None):
        yield


def tensors(run, update):
    files = run.checkpoint_folder(update).glob("*.safetensors")
    return {(file.stem, name): value for file in files for name, value in load_file(file).items()}


def outline(run):
    return [
        (e.task_id, e.group, e.outcome, [s.action_ids for s in e.steps]) for e in run.episodes()
    ]


def assert_same_first_update(run, expected):
    """After one step, Adam's first moment is a tenth of the gradient."""
    ours, theirs = tensors(run, 1), tensors(expected, 1)
    assert ours.keys() == theirs.keys()
    gradients = [key for key in ours if key[1].endswith("/exp_avg")]
    assert max(theirs[key].abs().max() for key in gradients) > 1e-3
    for key in gradients:
        torch.testing.assert_close(10 * ours[key], 10 * theirs[key], atol=1e-5, rtol=0)
    assert run.metrics[0]["grad_norm"] == pytest.approx(expected.metrics[0]["grad_norm"], rel=1e-5)


def assert_same_training(run, expected):
    assert outline(run) == outline(expected)
    for ours, theirs in zip(run.metrics, expected.metrics, strict=True):
        for name in ("grad_norm", "kl", "value_loss"):
            assert ours.get(name, 0) == pytest.approx(theirs.get(name, 0), rel=2e-3, abs=1e-6)


def dying_once(marker):
    """Kills the process that calls it, the first time."""

    def die():
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    return die


def test_the_local_cluster_listens_on_loopback_only():
    addresses = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            assert "dashboard.py" not in " ".join(process.cmdline())
            addresses |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_the_local_cluster_asks_for_a_token_though_ray_was_imported_before_it():
    assert import_module("ray._private.authentication.authentication_utils").is_token_auth_enabled()


def test_two_learners_with_a_critic_equal_one_process_and_resume_as_any_number(recipe, tmp_path):
    recipe = recipe.with_settings(
        algorithm="ppo",
        kl_weight=0.1,
        lora_rank=3,
        imitation_examples=4,
        imitation_learning_rate=1e-5,
        learning_rate=1e-3,
        batch_tokens=200,
        checkpoint_every=1,
    )
    alone = apprentice.train(recipe, tmp_path / "alone")
    run = apprentice.train(recipe.with_settings(workers=2, rollout_workers=0), tmp_path / "ray")
    assert_same_first_update(run, alone)
    assert all(step.values for episode in run.episodes() for step in episode.steps)
    apprentice.train(recipe.with_settings(updates=3), run.path)
    apprentice.train(recipe.with_settings(updates=5, workers=2, rollout_workers=0), run.path)
    assert_same_training(run, apprentice.train(recipe.with_settings(updates=5), alone.path))


def test_full_weights_when_one_rank_has_nothing_to_train(recipe, tmp_path):
    recipe = recipe.with_settings(
        model=tiny.save_model(tmp_path / "model", "softcapped"),  # which runs as rows
        lora_rank=0,
        learning_rate=1e-4,
        algorithm="reinforce++",
        tasks_per_update=1,
        group_size=1,
        advantage=lambda group, settings: [[[1, -1, 2, 0, 1, 3]]],
        checkpoint_every=1,
    )
    run = apprentice.train(recipe.with_settings(workers=2, rollout_workers=0), tmp_path / "ray")
    alone = apprentice.train(recipe, tmp_path / "alone")
    assert_same_first_update(run, alone)
    assert_same_training(run, alone)
    assert run.export(tmp_path / "exported").is_dir()


def test_full_weights_over_a_prompt_of_many_pieces_in_several_passes(recipe, tmp_path):
    recipe = recipe.with_settings(lora_rank=0, learning_rate=1e-4, batch_tokens=150, passes=2)
    recipe = recipe.with_settings(updates=1, eval_tasks=recipe.eval_tasks[:1])
    run = apprentice.train(recipe.with_settings(workers=2, rollout_workers=0), tmp_path / "ray")
    assert_same_training(run, apprentice.train(recipe, tmp_path / "alone"))


def test_a_killed_learner_costs_no_task(recipe, tmp_path, caplog):
    die, first_update = dying_once(tmp_path / "died"), tmp_path / "ray/metrics.jsonl"

    def loss(actions, settings):
        if settings.workers > 1 and first_update.stat().st_size:
            die()
        return ppo_clip(actions, settings)

    recipe = recipe.with_settings(loss=loss, learning_rate=1e-3)
    run = apprentice.train(recipe.with_settings(workers=2, rollout_workers=0), tmp_path / "ray")
    assert "A learner died" in caplog.text
    assert_same_training(run, apprentice.train(recipe, tmp_path / "alone"))


def test_a_killed_rollout_worker_costs_no_task_and_no_memory(
    model_folder, encoder_folder, tmp_path, caplog
):
    die, driver = dying_once(tmp_path / "died"), os.getpid()

    def env(task):
        if os.getpid() != driver and task["id"] == "secret8":
            die()
        return ToolEnv(task["question"], outcome=lambda answer: sum(map(str.isalpha, answer)))

    tasks = advised.tasks(*["red hat", "blue coat"] * 6)
    recipe = advised.recipe(
        model_folder,
        encoder_folder,
        env=env,
        tasks=tasks,
        eval_tasks=advised.tasks("size", prefix="held"),
        tasks_per_update=2,
        demonstrator=lambda task: [task["answer"]],
        imitation_examples=6,
        max_turn_tokens=12,
    )
    run = apprentice.train(recipe.with_settings(rollout_workers=2), tmp_path / "ray")
    alone = apprentice.train(recipe, tmp_path / "alone")
    assert "It is replaced" in caplog.text
    assert_same_training(run, alone)
    prompts = [[advised.prompt(e.steps[0]) for e in one.episodes()] for one in (run, alone)]
    assert prompts[0] == prompts[1] and any("Earlier (" in prompt for prompt in prompts[0])


def test_asking_by_confidence_is_the_same_on_rollout_workers(
    model_folder, encoder_folder, tmp_path
):
    def env(task):
        return ToolEnv(task["question"], outcome=lambda answer: float(answer == task["answer"]))

    sides = {"tasks": advised.tasks(*(f"red hat {n}" for n in range(12))), "eval_share": 0.2}
    recipe = advised.recipe(
        model_folder, encoder_folder, env=env, asking="confidence", max_turn_tokens=6, **sides
    )
    run = apprentice.train(recipe.with_settings(rollout_workers=2), tmp_path / "ray")
    alone = apprentice.train(recipe, tmp_path / "alone")
    assert outline(run) == outline(alone)
    for one in (run, alone):
        assert one.summary["after"]["outcome"] == pytest.approx(0.7)
        assert all(e.steps[0].is_replaced for e in one.evaluation("after"))


def test_bf16_learners_and_a_rollout_worker_run_ahead(recipe, out, tmp_path):
    tied = tiny.save_model(tmp_path / "model", "sliding-and-full")
    spread = {"workers": 2, "rollout_workers": 1, "max_staleness": 1, "dtype": "bfloat16"}
    rows = apprentice.train(recipe.with_settings(model=tied, updates=3, **spread), out).metrics
    assert all(row["grad_norm"] > 0 and not row["unscored"] for row in rows)
    assert max(row["staleness"] for row in rows) == 1


def test_missing_gpus_are_named(recipe, out):
    with pytest.raises(UserError, match="need 64 GPUs"):
        apprentice.train(recipe.with_settings(ray_address="auto", workers=64, device="cuda"), out)
