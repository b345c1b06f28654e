"""Whose fault a failed episode is, in training and in scores."""

import asyncio
import errno
import json
import sqlite3
import subprocess
import sys
from argparse import ArgumentParser
from collections import Counter
from urllib.error import HTTPError

import advised
import httpx2
import openai
import pytest

import apprentice
from apprentice import Env, InfrastructureError, Run, Score, ToolEnv, Transition, UserError
from apprentice.errors import StopRun

ASK = [{"role": "user", "content": "Go."}]
REQUEST = httpx2.Request("GET", "http://127.0.0.1")


@pytest.fixture
def recipe(recipe, monkeypatch):
    """Held-out tasks 10 to 19. In training, a reply is a digit or an x, by chance."""
    advised.reply_with(monkeypatch, lambda _, seed: "123x"[seed % 4])
    held_out = [{"id": n, "question": f"Double {n}."} for n in range(10, 20)]
    return recipe.with_settings(eval_tasks=held_out, group_size=8, updates=1)


def after_a_reply(recipe, then, **settings):
    async def agent(policy, task):
        reply = await policy.act(ASK)
        return then(task, reply)

    return recipe.with_settings(env=None, agent=agent, **settings)


def raising(error, on=range(10, 14)):
    def then(task, _):
        if task["id"] in on:
            raise error
        return 1.0

    return then


def caused_by(cause):
    error = RuntimeError("the framework gave up")
    error.__cause__ = cause
    return error


def status(code):
    response = httpx2.Response(code, request=REQUEST)
    return httpx2.HTTPStatusError("refused", request=REQUEST, response=response)


@pytest.mark.parametrize(
    "error",
    [
        KeyError("no such tool"),
        json.JSONDecodeError("bad", "", 0),
        sqlite3.OperationalError("no such column: locked"),
        status(400),
        SystemExit(2),
        pytest.fail.Exception("DID NOT RAISE"),
        ExceptionGroup("tasks", [ValueError()]),
    ],
)
def test_a_failure_that_the_model_caused_counts(recipe, out, error):
    score = apprentice.train(after_a_reply(recipe, raising(error)), out).summary["before"]
    assert (score["outcome"], score["n"], score["failed"], score["floor"]) == (0.6, 10, 4, 0)


@pytest.mark.parametrize(
    "error",
    [
        InfrastructureError(),
        caused_by(ConnectionResetError()),
        ExceptionGroup("tasks", [caused_by(TimeoutError())]),
        sqlite3.OperationalError("database is locked"),
        OSError(errno.ENETUNREACH, "Network is unreachable"),
        status(429),
        caused_by(status(503)),
        HTTPError("http://127.0.0.1", 502, "bad gateway", {}, None),
        httpx2.ReadTimeout("slow"),
        openai.APIConnectionError(request=REQUEST),
    ],
)
def test_an_outage_leaves_a_score_incomplete_and_its_gain_withheld(recipe, out, error):
    summary = apprentice.train(after_a_reply(recipe, raising(error)), out).summary
    score = summary["after"]
    assert (score["incomplete"], score["bounds"], score["failed"]) == (True, [0.6, 1], 0)
    assert score["low"] < 0.6 and summary["gain"]["outcome"] is None


def test_the_headline_says_that_it_is_incomplete(command, recipe_file, out):
    source = recipe_file.read_text()
    recipe_file.write_text(
        source.replace("answer: sum(", "answer: None if task['id'] == 10 else 1 or sum(")
    )
    shown = command("train", recipe_file, "--out", out)[1]
    assert "incomplete" in shown and "between 0.857 and 1.000" in shown
    assert "Gain from RL is withheld: 1 of 7 tasks" in shown


def test_tasks_lost_to_an_outage_are_played_again(recipe, out):
    plays = Counter()

    def then(task, reply):
        plays[task["id"]] += 1
        if task["id"] % 2 and plays[task["id"]] < 3:
            raise ConnectionError
        return len(reply.step.action_ids) + task["id"]

    before = apprentice.train(after_a_reply(recipe, then, updates=0), out).evaluation("before")
    assert [episode.outcome for episode in before] == [2 + n for n in range(10, 20)]


def test_the_floor_is_a_setting_and_never_above_a_real_outcome(recipe, tmp_path):
    stated = after_a_reply(recipe, raising(ValueError()), failure_outcome=-1, updates=0)
    assert apprentice.train(stated, tmp_path / "a").summary["after"]["outcome"] == pytest.approx(
        0.2
    )
    costly = after_a_reply(recipe, lambda *both: -5 * raising(ValueError())(*both), updates=0)
    assert apprentice.train(costly, tmp_path / "b").summary["after"]["outcome"] == -5


class Crashing(Env):
    def __init__(self, task):
        pass

    def reset(self):
        return ASK

    def step(self, reply):
        return Transition([], {"steps": -3.0}, True, outcome=int(reply.text))


@pytest.mark.parametrize("env", [Crashing, lambda _: ToolEnv("Go.", outcome=lambda a: int(a) - 3)])
def test_a_crash_is_trained_on_below_the_lowest_of_its_group(recipe, out, env, caplog):
    run = apprentice.train(recipe.with_settings(env=env, updates=2), out)
    crashed = [episode for episode in run.episodes(1) if episode.error]
    assert run.metrics[0]["errors"] == {"ValueError": len(crashed)}
    for episode in crashed:
        rivals = [e.reward for e in run.episodes(1) if e.group == episode.group and not e.error]
        assert episode.reward == pytest.approx(min(rivals) - 0.5)
        assert episode.steps[0].advantages[0] < 0
    assert caplog.text.count("of 16 episodes raised ValueError") == 1


def test_dapo_keeps_a_group_in_which_some_crash_and_the_rest_are_wrong(recipe, out):
    recipe = after_a_reply(recipe, lambda _, reply: 0 * int(reply.text), algorithm="dapo")
    assert apprentice.train(recipe, out).metrics[0]["grad_norm"] > 0


def test_one_failure_does_not_stop_an_evaluation_of_one_task(recipe, out):
    recipe = after_a_reply(recipe, raising(KeyError(), range(10, 20)), eval_limit=1)
    assert apprentice.train(recipe, out).summary["after"]["failed"] == 1


def test_a_crash_is_last_within_its_own_role(recipe, out):
    async def agent(policy, task):
        await policy.act(ASK)
        verdict = await policy.act(ASK, role="critic")
        return Score(1, roles={"critic": -4 + 0 * int(verdict.text)})

    run = apprentice.train(recipe.with_settings(env=None, agent=agent), out)
    crashed = [episode for episode in run.episodes() if episode.error]
    assert crashed and all(episode.steps[1].advantages[0] < 0 for episode in crashed)


def test_a_grader_is_tried_twice_and_without_a_scored_sibling_blames_nobody(recipe, out):
    tries = Counter()

    def env(task):
        def grade(answer):
            tries[grade] += 1
            if task["id"] in (0, 1) or tries[grade] == 1:
                raise ValueError
            return 1

        return ToolEnv("Go.", outcome=grade)

    run = apprentice.train(recipe.with_settings(env=env, tasks_per_update=6), out)
    assert set(tries.values()) == {2}
    assert {(e.task_id < 2, e.outcome) for e in run.episodes()} == {(True, None), (False, 1)}


def test_a_failure_before_any_reply_stays_unscored(recipe, out):
    async def agent(policy, task):
        assert task["id"] != 10
        return len((await policy.act(ASK)).text)

    score = apprentice.train(recipe.with_settings(env=None, agent=agent), out).summary["after"]
    assert (score["unscored"], score["failed"]) == (1, 0)


def test_a_failure_to_close_is_not_the_models(recipe, out):
    class Leaking(ToolEnv):
        def close(self):
            assert self.messages[0]["content"] != "Double 10." or len(self.messages) == 1

    run = apprentice.train(
        recipe.with_settings(env=lambda t: Leaking(t["question"], outcome=len)), out
    )
    assert (run.summary["after"]["unscored"], run.summary["after"]["failed"]) == (1, 0)


def test_a_run_in_which_most_episodes_fail_stops_with_the_traceback(recipe, out):
    with pytest.raises(UserError, match=r"(?s)6 of 10 episodes failed.*test_failures.py.*KeyError"):
        apprentice.train(after_a_reply(recipe, raising(KeyError(), range(10, 16))), out)


def test_one_episode_can_stop_the_run(recipe, out):
    with pytest.raises(StopRun, match="the cause"):
        apprentice.train(after_a_reply(recipe, raising(caused_by(StopRun("the cause")), [12])), out)


def test_an_exit_inside_a_task_is_one_failed_call(recipe, out, monkeypatch):
    async def parse() -> str:
        """Parse a command line."""

        async def exiting():
            ArgumentParser().parse_args(["--unknown"])

        return await asyncio.wait_for(exiting(), 5)

    advised.reply_with(
        monkeypatch, lambda text, _: "done" if "Result" in text else "<call>parse {}"
    )
    recipe = recipe.with_settings(env=lambda _: ToolEnv("Go.", [parse], outcome=len), updates=0)
    episode = apprentice.train(recipe, out).evaluation("after")[0]
    assert episode.outcome == 4 and "SystemExit" in episode.messages[2]["content"]


def test_a_closed_pipe_saves_and_exits(recipe_file, out):
    lines = "import apprentice.core.progress as p; p._SECONDS_BETWEEN_LINES = 0\n"
    recipe_file.write_text(lines + recipe_file.read_text())
    arguments = [
        "train",
        recipe_file,
        "--out",
        out,
        "--set",
        "updates=999",
        "--set",
        "checkpoint_every=999",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "apprentice", *arguments], stderr=subprocess.PIPE
    ) as process:
        try:
            next(line for line in process.stderr if line.startswith(b"Training 2/"))
            process.stderr.close()
            assert process.wait(120) != 0
        finally:
            process.kill()
    assert max(Run(out).checkpoints()) == len(Run(out).metrics) >= 2


def test_a_traceback_begins_at_the_users_code(recipe, out):
    def then(task, reply):
        return json.loads("1" if task["id"] != 10 else "{")

    error = (
        apprentice.train(after_a_reply(recipe, then, updates=0), out).evaluation("after")[0].error
    )
    assert "test_failures.py" in error.splitlines()[1] and "in agent" in error.splitlines()[1]
