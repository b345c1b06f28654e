"""A run is played with its own code, wherever its project has gone."""

import json
import shutil
import sys

import pytest

import apprentice
from apprentice import Run, ToolEnv

RECIPE = """
import grading
from apprentice import Recipe, ToolEnv

def env(task):
    from parts import weight
    return ToolEnv(task["question"], outcome=lambda answer: grading.PAY * weight.OF)

recipe = Recipe(model="./model", env=env, tasks="tasks.jsonl", updates=1, group_size=2,
                tasks_per_update=1, max_turn_tokens=2, lora_rank=1, device="cpu")
"""


@pytest.fixture
def project(tmp_path, model_folder, command, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(name, pay):
        folder = tmp_path / name
        shutil.copytree(model_folder, folder / "model")
        (folder / "parts").mkdir()
        (folder / "parts/weight.py").write_text(f"OF = {pay}")
        (folder / "grading.py").write_text(f"PAY = {pay}")
        (folder / "recipe.py").write_text(RECIPE)
        (folder / "tasks.jsonl").write_text('{"question": "a"}\n{"question": "b"}\n')
        assert command("train", folder / "recipe.py", "--out", folder / "runs/one")[0] == 0
        return folder

    return make


def outcome(command, *arguments):
    return json.loads(command("eval", "--json", *arguments)[1])["outcome"]


def test_two_projects_each_get_their_own_modules(project, command):
    targets = [
        project("a", 2) / "runs/one",
        project("b", 3) / "runs/one",
        "a/recipe.py",
        "b/recipe.py",
    ]
    scores = json.loads(command("eval", "--json", *targets)[1])
    assert [score["outcome"] for score in scores.values()] == [4, 9, 4, 9]


def test_a_copied_project_uses_its_own_files(project, command, tmp_path):
    original = project("a", 2)
    shutil.copytree(original, tmp_path / "copy")
    (original / "recipe.py").write_text(RECIPE.replace("grading.PAY", "100"))
    assert outcome(command, "copy/runs/one") == 4


@pytest.mark.parametrize("file", ["recipe.py", "grading.py", "parts/weight.py"])
def test_changed_code_is_played_only_when_it_is_asked_for(project, command, file):
    folder = project("a", 2)
    recipe = folder / "recipe.py"
    recipe.write_text("# A comment.\n" + RECIPE.replace("updates=1", "updates=5"))
    assert outcome(command, folder / "runs/one") == 4
    (folder / file).write_text((folder / file).read_text() + "\nMORE = 1\n")
    code, _, error = command("eval", folder / "runs/one")
    assert code == 1 and f"--recipe {recipe}" in error
    assert outcome(command, folder / "runs/one", "--recipe", recipe) == 4


def test_code_that_was_set_from_python_is_not_taken_from_the_file(recipe, command, out):
    apprentice.train(recipe.with_settings(env=lambda _: ToolEnv("Go.", outcome=lambda _: 1)), out)
    code, _, error = command("eval", out)
    assert code == 1 and "env came from Python" in error and "--recipe" in error


def test_a_renamed_project_resumes_and_exports(project, command, tmp_path):
    project("a", 2).rename(tmp_path / "b")
    assert outcome(command, "b/runs/one") == 4
    assert command("export", "b/runs/one", "exported")[0] == 0
    assert command("train", "b/recipe.py", "--out", "b/runs/one", "--set", "updates=2")[0] == 0
    assert len(Run.open(tmp_path / "b/runs/one").metrics) == 2


def test_a_run_moved_alone_still_finds_its_project(project, command, tmp_path):
    (project("a", 2) / "runs/one").rename(tmp_path / "elsewhere")
    assert outcome(command, "elsewhere") == 4


def test_every_command_takes_a_new_path(project, command, tmp_path):
    folder, run = project("a", 2), "a/runs/one"
    (folder / "model").rename(tmp_path / "base")
    (folder / "tasks.jsonl").rename(tmp_path / "t.jsonl")
    assert "Set model to where it is" in command("export", run, "exported")[2]
    moved = ["--set", "model=base", "--set", "tasks=t.jsonl"]
    assert command("export", run, "exported", *moved[:2])[0] == 0
    assert outcome(command, run, *moved) == 4
    assert command("train", "a/recipe.py", "--out", run, "--set", "updates=2", *moved)[0] == 0
