"""Every figure compares what its name says, under one grader."""

import math

import advised
import numpy as np
import pytest
import scripted
import torch
from safetensors.torch import load_file

import apprentice
from apprentice import Episode, Score, ToolEnv, UserError
from apprentice.evaluation.statistics import pass_at_k
from apprentice.rewards import exact_match
from apprentice.runs.best import best_of


def graded_by(recipe, grade, **settings):
    def env(task):
        return ToolEnv(task["question"], outcome=lambda a: grade(task, a), cut_off_cost=0)

    return recipe.with_settings(env=env, **settings)


def weights(folder):
    return load_file(folder / "weights.safetensors")


def test_a_changed_grader_is_no_gain(recipe, out):
    apprentice.train(graded_by(recipe, lambda *_: 0.0), out)
    summary = apprentice.train(graded_by(recipe, lambda *_: 1.0, updates=3), out).summary
    assert (summary["before"]["outcome"], summary["gain"]["outcome"]) == (1, 0)


def test_scoring_the_start_again_uses_the_starting_weights(recipe, out, tmp_path):
    def grade(_, answer):
        return sum(answer.encode()) / 100

    recipe = recipe.with_settings(learning_rate=0.1, imitation_examples=2)
    apprentice.train(graded_by(recipe, grade), out)
    doubled = graded_by(recipe, lambda *both: 2 * grade(*both), updates=3)
    summary = apprentice.train(doubled, out).summary
    start = apprentice.train(doubled.with_settings(updates=0), tmp_path / "start").summary["before"]
    assert summary["before"]["outcome"] == start["outcome"] != summary["after"]["outcome"]
    assert "untrained" not in summary  # the other grader's


def test_every_kept_checkpoint_is_validated_again(recipe, out):
    (held_out,) = recipe.with_settings(eval_every=1).split_tasks().validation
    scores = iter([0, 0, 0, 1, 0, 0, 0])  # on the resume, the start earns 1
    recipe = graded_by(
        recipe, lambda t, _: next(scores) if t["id"] == held_out.id else 0, eval_every=1
    )
    apprentice.train(recipe, out)
    assert apprentice.train(recipe.with_settings(updates=3), out).best_update() == 0


def test_validations_under_an_earlier_grader_do_not_compete(recipe, out):
    scores = iter([0, 50, 40])
    (held_out,) = recipe.with_settings(eval_every=1).split_tasks().validation
    first = graded_by(
        recipe, lambda t, _: next(scores) if t["id"] == held_out.id else 0, eval_every=1
    )
    assert apprentice.train(first, out).best_update() == 1
    assert apprentice.train(graded_by(first, lambda *_: 1, updates=3), out).best_update() == 3


@pytest.mark.parametrize(("scores", "best"), [([1, 0.2, 0, 0], 0), ([0, 0.6, 0.1, 0], 1)])
def test_best_is_what_is_exported_and_may_be_the_start(recipe, out, tmp_path, scores, best):
    (held_out,) = recipe.with_settings(eval_every=1).split_tasks().validation
    given = iter(scores)

    def grade(task, answer):
        return next(given) if task["id"] == held_out.id else len(answer)

    run = apprentice.train(graded_by(recipe, grade, updates=3, eval_every=1, lora_rank=0), out)
    exported = load_file(run.export(tmp_path / "best", best=True) / "model.safetensors")
    for update, folder in run.checkpoints().items():
        is_same = torch.equal(exported["lm_head.weight"], weights(folder)["lm_head.weight"])
        assert is_same == (update == best)


def test_best_compares_only_tasks_that_both_sides_have():
    hard_one_lost = [None, *[0.6] * 19]
    assert best_of({0: [0, *[0.62] * 19], 1: hard_one_lost}) == 0
    assert best_of({0: [0.5] * 20, 1: [1, None] * 10, 2: [0.6] * 20}) == 2
    assert best_of({0: [0.5] * 20, 1: [1, None] * 10}) is None


@pytest.mark.parametrize(
    ("reply", "setting"),
    [
        (scripted.CutOff("<think>Let me see"), "thinking=false"),
        ('<call>double {"number": 1}', "Raise max_turns"),
        ("<call>double {", "could not be run"),
        ("wrong", "last reply to task 10 was 'wrong'"),
    ],
)
def test_a_zero_is_explained_from_the_first_evaluation_on(
    command, recipe_file, out, monkeypatch, caplog, reply, setting
):
    advised.reply_with(monkeypatch, lambda *_: reply)
    recipe_file.write_text(recipe_file.read_text().replace("/ 6", "* 0"))
    assert setting in command("eval", recipe_file)[1]
    command("train", recipe_file, "--out", out, "--set", "updates=0")
    assert any(line.startswith("Evaluating before") and setting in line for line in caplog.messages)


@pytest.mark.parametrize("algorithm", ["gigpo", "rloo", "reinforce++"])
def test_rounding_is_no_signal(recipe, out, algorithm):
    def grade(_, answer):
        tenth, rest, whole = np.float32([0.1, 0.6, 0.7])
        return tenth + rest if sum(answer.encode()) % 2 else whole

    run = apprentice.train(graded_by(recipe, grade, algorithm=algorithm, updates=1), out)
    assert len({episode.outcome for episode in run.episodes()}) == 2
    torch.testing.assert_close(*map(weights, run.checkpoints().values()), atol=0, rtol=0)


def test_a_grader_whose_best_is_below_one_gets_best_of_k_and_no_pass_rate():
    found = pass_at_k([[Episode(0, outcome=value)] for value in (0.8, 0, 0.2, 0)])
    assert not any(name.startswith("pass") for name in found)
    assert found["best@2"]["outcome"] == pytest.approx((3 * 0.8 + 2 * 0.2) / 6)


def test_never_ask_is_measured_or_withheld(model_folder, encoder_folder, monkeypatch, tmp_path):
    def baseline(choose, name):
        advised.reply_with(monkeypatch, choose)
        tasks = advised.tasks("a", "b")
        settings = {"tasks": tasks, "eval_tasks": tasks, "memory": False, "max_turns": 1}
        recipe = advised.recipe(model_folder, encoder_folder, updates=0, **settings)
        return apprentice.train(recipe, tmp_path / name).summary["after"]["baselines"]["never_ask"]

    assert (
        baseline(lambda text, _: advised.ASK if "ask_expert" in text else "secret0x", "a")[
            "outcome"
        ]
        == 0.5
    )
    insisting = baseline(lambda *_: advised.ASK, "b")
    assert insisting["outcome"] is None and "asks the expert even" in insisting["withheld"]


def test_a_group_score_leaves_the_roles_and_a_metric_leaves_the_outcome(recipe, out):
    def grade(_, answer):
        return Score(1, {"ratio": math.nan, "length": 2, "note": None}, roles={"agent": -1})

    recipe = graded_by(recipe, grade, score_group=lambda _, group: [e.outcome for e in group])
    for episode in apprentice.train(recipe, out).episodes():
        assert (episode.outcome, episode.role_outcomes, episode.metrics) == (
            1,
            {"agent": -1},
            {"length": 2},
        )


def test_the_policys_schedule_starts_at_its_own_first_step(recipe, out):
    settings = {"critic_warmup": 2, "warmup_updates": 1, "lr_schedule": "linear", "updates": 5}
    rows = apprentice.train(recipe.with_settings(algorithm="ppo", **settings), out).metrics
    assert [row["learning_rate"] for row in rows[2:]] == pytest.approx([0.005, 0.01, 0.005])


def test_dapo_replaces_groups_that_differ_only_in_their_costs(recipe, out, monkeypatch):
    advised.reply_with(monkeypatch, lambda _, seed: scripted.CutOff("a") if seed % 2 else "b")
    recipe = recipe.with_settings(
        env=lambda _: ToolEnv("Go.", outcome=lambda _: 0), algorithm="dapo"
    )
    row = apprentice.train(recipe.with_settings(updates=1), out).metrics[0]
    assert (row["episodes"], row["grad_norm"]) == (4 * 8, 0)


@pytest.mark.parametrize("broken", [math.nan, None, " "])
@pytest.mark.parametrize("field", ["answer", "gold"])
def test_a_broken_reference_is_named_before_training(recipe, out, field, broken):
    tasks = [
        {"id": "fine", "question": "a", field: "1"},
        {"id": "odd", "question": "b", field: broken},
    ]
    recipe = graded_by(
        recipe, lambda t, a: exact_match(a, t[field]), tasks=tasks, eval_tasks=tasks[:1]
    )
    with pytest.raises(UserError, match=f"'{field}' is empty, None or NaN in task 'odd'"):
        apprentice.train(recipe, out)
    assert not out.exists()
    assert apprentice.train(graded_by(recipe, lambda *_: 1), out).metrics  # it does not read them


def test_a_run_resumes_without_its_first_checkpoint_and_claims_no_gain(recipe, out):
    run = apprentice.train(recipe := recipe.with_settings(eval_every=1), out)
    (run.checkpoint_folder(0) / "weights.safetensors").write_bytes(b"")
    summary = apprentice.train(recipe.with_settings(updates=3), out).summary
    assert summary["after"]["update"] == 3 and "damaged" in summary["gain"]["withheld"]
