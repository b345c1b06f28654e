"""Code outside the package adds an objective and an ability, and advice can be taken away."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F
from clients import ask, served
from safetensors.torch import load_file
from seams.own_ability import COST, Counting
from seams.own_objective import BETA, OnlineDpo

import apprentice
from apprentice import Episode, Recipe, UserError
from apprentice.cli.scoring import evaluate_run
from apprentice.rewards import Judge
from apprentice.training.objectives import Advantages, Objective, PolicyGradient, Reference
from apprentice.training.student import Student

PACKAGE = Path(apprentice.__file__).parent


def weights(run):
    return load_file(run.checkpoint() / "weights.safetensors")


def counts(episodes):
    return {int(re.search(r"Played (\d+)", str(e.messages))[1]) for e in episodes}


@pytest.mark.parametrize("name", ["own_objective.py", "own_ability.py"])
def test_each_takes_at_most_60_lines(name):
    assert len(Path(__file__).with_name(name).read_text().splitlines()) <= 60


@pytest.mark.parametrize("batch_tokens", [20, 1000])
def test_an_own_objective_has_the_gradient_of_its_formula(batch_tokens):
    recipe = Recipe(model="m", tasks=[{}], env=print, lora_rank=0, objective=OnlineDpo)
    student, steps = Student(recipe, tiny.model(), batch_tokens), tiny.forked_steps()
    plain, reference = tiny.network(), tiny.network(seed=1)
    for step in steps:
        step.logprobs = tiny.row_logprobs(plain, step).tolist()
    episodes = [Episode(0, steps[2 * n : 2 * n + 2], n % 4, group=n // 4) for n in range(8)]
    student.begin(None, 1)
    student.annotators[0].weights = dict(reference.named_parameters())
    student.optimizer.step = lambda rate: 0.0
    student.update(episodes, 0)

    def gain(episode):
        rows = (
            (tiny.row_logprobs(plain, s), tiny.row_logprobs(reference, s)) for s in episode.steps
        )
        return sum((ours - theirs).sum() for ours, theirs in rows)

    margins = torch.stack([gain(episodes[n + 3]) - gain(episodes[n]) for n in (0, 4)])
    (-F.logsigmoid(BETA * margins).mean()).backward()
    found = {name: parameter.grad for name, parameter in student.model.trainable.items()}
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_an_own_objective_trains_and_resumes(recipe, out, tmp_path):
    recipe = recipe.with_settings(objective=OnlineDpo, updates=3)
    unbroken = apprentice.train(recipe, tmp_path / "unbroken")
    assert all(row["preferred_steps"] and row["grad_norm"] > 0 for row in unbroken.metrics)
    apprentice.train(recipe.with_settings(updates=1), out)
    resumed = apprentice.train(recipe, out)
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)


def test_an_own_ability_trains_resumes_is_evaluated_and_serves(recipe_file, out):
    source = recipe_file.read_text().replace("updates=2,", "updates=1, abilities=[Counting],")
    recipe_file.write_text(f"from seams.own_ability import Counting\n{source}")
    apprentice.train(recipe := apprentice.load_recipe(recipe_file), out)
    run = apprentice.train(recipe.with_settings(updates=3), out)
    # The evaluations between them have added nothing.
    assert [counts(run.episodes(update)) for update in (1, 2, 3)] == [{0}, {8}, {16}]
    assert [counts(run.evaluation(stage)) for stage in ("before", "after")] == [{0}, {24}]
    assert all(row["grad_norm"] > 0 and row["metrics"] == {"paid": COST} for row in run.metrics)
    assert counts(evaluate_run(run, {}).episodes) == {24}
    with served(run) as (url, service):
        _, reply = ask(url, "Double 2.")
        assert "Played 24." in json.dumps(service.journal.reply(reply["id"]).messages)
    with pytest.raises(UserError, match=r"Counting \(switched on or off"):
        apprentice.train(recipe.with_settings(updates=4, abilities=[]), out)


@pytest.mark.parametrize(
    "settings",
    [{"abilities": [str]}, {"abilities": [Counting, Counting]}, {"objective": max}],
    ids=["no ability", "twice", "no objective"],
)
def test_anything_else_is_refused_before_a_run_begins(recipe, out, settings):
    with pytest.raises(UserError, match="subclass"):
        apprentice.train(recipe.with_settings(**settings), out)
    assert not out.exists()


def test_quickstart_trains_with_advice_taken_away(model_folder, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "apprentice", ignore=shutil.ignore_patterns("advice"))
    sizes = "updates=1 tasks_per_update=2 group_size=2 imitation_examples=2 eval_limit=2".split()
    options = [part for one in (f"model={model_folder}", *sizes) for part in ("--set", one)]
    program = (
        "from importlib.util import find_spec; assert not find_spec('apprentice.advice')\n"
        "from apprentice.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "train", "quickstart", "--out", "run", *options]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    assert apprentice.Run.open(tmp_path / "run").summary["after"]["update"] == 1


def test_the_loop_reads_no_setting_of_advice():
    advice = "expert memory advice_cost advice_cost_range reflection start_memory eval_memory"
    reading = re.compile(
        rf"(recipe|settings)\.({'|'.join(advice.split())}|memory_\w+|has_streams)\b"
    )
    layers = "engine algorithms rollouts evaluation training cluster".split()
    files = [file for layer in layers for file in (PACKAGE / layer).rglob("*.py")]
    assert len(files) > 50 and [f.name for f in files if reading.search(f.read_text())] == []


def test_held_out_episodes_reach_no_ability_that_trains(recipe, out):
    class Noting(Counting):
        def __init__(self, recipe):
            super().__init__(recipe)
            self.judge, self.seen = Judge(recipe.model, ["Good."]), set()

        def brief(self, tasks, training_key):
            known.extend(self.seen if training_key else ())
            return super().brief(tasks, training_key)

        def settle(self, episode):
            self.seen.add(episode.task_id)

    known = []
    apprentice.train(recipe.with_settings(abilities=[Noting]), out)
    assert known and max(known) < min(task["id"] for task in recipe.eval_tasks)


@pytest.mark.parametrize("setting", [{"algorithm": "dapo"}, {"kl_weight": 0.1}, {"loss": max}])
def test_a_setting_that_an_own_objective_does_not_read_is_refused(recipe, out, setting):
    with pytest.raises(UserError, match=f"{next(iter(setting))} has no effect with .*OnlineDpo"):
        apprentice.train(recipe.with_settings(objective=OnlineDpo, **setting), out)


def test_a_run_keeps_its_objective(recipe, out):
    apprentice.train(recipe.with_settings(updates=1), out)
    with pytest.raises(UserError, match="cannot resume with changed settings: OnlineDpo"):
        apprentice.train(recipe.with_settings(objective=OnlineDpo), out)


def test_an_annotator_that_is_named_twice_runs_once(recipe):
    own = type("Own", (PolicyGradient,), {"annotators": (Reference,)})
    student = Student(recipe.with_settings(kl_weight=0.1, objective=own), tiny.model(), 100)
    student.begin(None, 1)
    assert [*map(type, student.annotators)] == [Reference, Advantages]


def test_an_own_objective_finds_advantages_without_asking(recipe, out):
    own = type("Own", (Objective,), {"loss": lambda _, a: -a.advantages * a.logprobs})
    assert apprentice.train(recipe.with_settings(objective=own), out).metrics[0]["grad_norm"] > 0
