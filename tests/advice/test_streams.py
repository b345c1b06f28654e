"""No answer reaches an episode that should not have it."""

import re
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import advised
import pytest
from advised import ASK, prompt, tasks

import apprentice
from apprentice import UserError
from apprentice.advice.memory import Memory
from apprentice.cli.scoring import evaluate_run
from apprentice.tasks.order import training_order


def seen(episode):
    """The answers in an episode's first prompt."""
    return set(re.findall(r"([a-z]+\d+)x", prompt(episode.steps[0])))


def remembered(run, update=None):
    folder = run.checkpoint() if update is None else run.checkpoint_folder(update)
    return list(Memory.open(folder / "memory.sqlite").entries())


SAME = ["red hat 1", "red hat 2", "red hat 3"]
HELD_OUT = tasks(*SAME, prefix="held")


def test_a_task_sees_earlier_answers_only_even_in_a_second_epoch(make, asking, out):
    recipe = make(tasks=tasks(*SAME), eval_tasks=HELD_OUT, updates=6, memory_entries=5)
    run = apprentice.train(recipe.with_settings(max_concurrent_episodes=1), out)
    earlier = {"secret0": set(), "secret1": {"secret0"}, "secret2": {"secret0", "secret1"}}
    episodes = list(run.episodes())
    assert len(episodes) == 12
    # One at a time, so a group's second member starts after its first has been advised.
    assert [seen(e) for e in episodes] == [earlier[e.task_id] for e in episodes]


def test_evaluation_fills_a_memory_of_its_own(make, asking, out):
    recipe = make(tasks=tasks(*SAME, *SAME), eval_tasks=HELD_OUT, memory_entries=5, eval_every=1)
    run = apprentice.train(recipe, out)
    for stage in ("before", "after"):
        assert list(map(seen, run.evaluation(stage))) == [set(), {"held0"}, {"held0", "held1"}]
    trained = {e.task_id for e in run.episodes()}
    assert {e.text[:-1] for e in remembered(run) if e.kind == "answer"} == trained
    assert set().union(*map(seen, run.episodes())) <= trained


def test_evaluation_can_start_from_the_trained_memory_and_leaves_it_alone(make, asking, out):
    recipe = make(tasks=tasks(*SAME), eval_tasks=HELD_OUT, memory_entries=5, eval_memory="trained")
    run = apprentice.train(recipe, out)
    assert seen(run.evaluation("before")[0]) == set()
    assert seen(run.evaluation("after")[0]) == {"secret0", "secret1"}
    more = apprentice.train(recipe.with_settings(updates=3), out)
    assert not [entry for entry in remembered(more) if "held" in entry.text]


def test_another_run_can_start_from_that_memory(make, asking, tmp_path):
    recipe = make(tasks=tasks(*SAME), eval_tasks=HELD_OUT, memory_entries=5)
    first = apprentice.train(recipe, tmp_path / "first")
    recipe = recipe.with_settings(start_memory=first.path, updates=0)
    assert seen(apprentice.train(recipe, tmp_path / "second").evaluation("after")[0]) == {
        "secret0",
        "secret1",
    }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"stream_field": "who"}, [set(), set(), {"a0"}, {"b0"}]),
        ({"memory_scope": "who"}, [set(), set(), {"a0"}, {"b0"}]),
        ({"stream_batch": 2}, [set(), set(), {"a0", "b0"}, {"a0", "b0"}]),
        (
            {"memory_scope": "who", "share_lessons": True},
            [set(), {"a0"}, {"a0", "b0"}, {"a0", "b0", "a1"}],
        ),
    ],
)
def test_who_shares_a_memory(make, asking, out, settings, expected):
    a, b = (tasks("red hat 1", "red hat 2", prefix=who, who=who) for who in "ab")
    mixed = [a[0], b[0] | {"question": "red hat 3"}, a[1], b[1] | {"question": "red hat 4"}]
    recipe = make(tasks=a, eval_tasks=mixed, updates=0, memory_entries=5, **settings)
    assert list(map(seen, apprentice.train(recipe, out).evaluation("after"))) == expected


def test_the_proxy_reward_has_the_published_values(make, asking, out):
    stream = tasks("red hat 1", "red hat 2", "red hat 3", "blue coat")
    run = apprentice.train(make(tasks=stream, eval_tasks=HELD_OUT, updates=4, group_size=1), out)
    assert [e.reward for e in run.episodes()] == pytest.approx([0.8, 0.75, 0.7, 0.7])
    assert [e.outcome for e in run.episodes()] == pytest.approx([0.7] * 4)
    assert [e.reward for e in run.evaluation("after")] == pytest.approx([0.7] * 3)


def test_only_asking_earns_the_bonus_and_the_first_episode_writes(make, monkeypatch, out):
    def choose(text, seed):
        return "lesson" if "Write a short" in text else [ASK, "secret0x"][seed % 2]

    advised.reply_with(monkeypatch, choose)
    recipe = make(tasks=tasks(*SAME), eval_tasks=HELD_OUT, updates=1, group_size=12)
    run = apprentice.train(recipe, out)
    episodes = list(run.episodes())
    assert {(bool(e.consultations), round(e.reward, 6)) for e in episodes} == {(1, 0.8), (0, 1)}
    assert bool(remembered(run)) == bool(episodes[0].consultations)


def test_streams_run_side_by_side_in_order(make):
    streams = [t for who in "abc" for t in tasks("q", "q", prefix=who, who=who)]
    recipe = make(tasks=streams, eval_tasks=streams, stream_field="who", tasks_per_update=2)
    splits = recipe.with_settings(eval_limit=4).split_tasks()
    assert [task.id for task in splits.evaluation] == ["a0", "a1", "b0", "c0"]
    drawn = [task.id for task in islice(training_order(splits.train, recipe), 12)]
    assert "".join(name[1] for name in drawn) == "001101" * 2
    assert sorted(drawn) == sorted([task["id"] for task in streams] * 2)
    held = recipe.with_settings(eval_tasks=None).split_tasks().evaluation
    assert len(held) == 2 and len({task.data["who"] for task in held}) == 1


KILLED = """
import os, signal, sys
sys.path.insert(0, {tests!r})
import advised, apprentice, pytest
from apprentice.runs.writer import RunWriter

advised.reply_with(pytest.MonkeyPatch(), advised.always_asking)
record = RunWriter.record_update
def record_and_die(self, metrics, episodes):
    record(self, metrics, episodes)
    if metrics["update"] == 3:
        os.kill(os.getpid(), signal.SIGKILL)
RunWriter.record_update = record_and_die
apprentice.train(advised.recipe({model!r}, {encoder!r}, **{settings!r}), {out!r})
"""


def test_a_killed_run_resumes_with_the_same_memory(make, asking, tmp_path):
    stream = tasks(*SAME, "blue coat", "red hat 1")
    settings = {"tasks": stream, "eval_tasks": HELD_OUT, "updates": 5, "checkpoint_every": 2}
    recipe = make(**settings)
    script = KILLED.format(
        tests=str(Path(advised.__file__).parent),
        model=recipe.model,
        encoder=recipe.memory_encoder,
        settings=settings,
        out=str(tmp_path / "killed"),
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    resumed, whole = (apprentice.train(recipe, tmp_path / name) for name in ("killed", "whole"))
    assert remembered(resumed) == remembered(whole) != []
    assert list(resumed.episodes()) == list(whole.episodes())


def test_switching_the_expert_on_in_mid_run_is_refused(recipe, out):
    apprentice.train(recipe.with_settings(updates=0), out)
    with pytest.raises(UserError, match="expert"):
        apprentice.train(recipe.with_settings(expert=lambda question: "yes"), out)


def test_memory_can_be_switched_off_at_evaluation_on_the_same_tasks(make, asking, tmp_path, out):
    asked = []
    settings = {"tasks": tasks(*SAME), "eval_tasks": tasks(*SAME * 7), "eval_limit": 2}
    run = apprentice.train(make(**settings), out)
    file = tmp_path / "again.py"
    file.write_text(f"import advised\nrecipe = advised.recipe('m', 'e', **{settings})")
    expert = lambda question: asked.append(question.task["id"]) or "no"  # noqa: E731
    evaluate_run(run, {"memory": False, "expert": expert}, str(file))
    assert set(asked) == {"secret0", "secret1"}


def test_validation_plays_only_the_start_of_a_held_out_stream(make, asking, out):
    streams = [task for who in "ab" for task in tasks(*SAME, prefix=who, who=who)]
    recipe = make(tasks=streams, eval_tasks=streams, stream_field="who", eval_every=1, eval_limit=2)

    def paying_its_place(task):
        return apprentice.ToolEnv(task["question"], outcome=lambda _: int(task["id"][1]))

    run = apprentice.train(recipe.with_settings(env=paying_its_place, advice_cost=0), out)
    assert run.validations[1] == [0, 1]


@pytest.mark.parametrize("setting", ["question_field", "memory_scope", "stream_field"])
def test_a_missing_field_is_named_before_any_work(make, out, setting):
    with pytest.raises(UserError, match=f"has no 'nope', which {setting} names"):
        apprentice.train(make(tasks=tasks(*SAME), **{setting: "nope"}), out)
    assert not out.exists()
