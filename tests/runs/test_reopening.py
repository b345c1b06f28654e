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


def test_modules_in_a_folder_that_the_recipe_adds_are_its_own_too(project, command):
    for name, pay in (("a", 2), ("b", 3)):
        folder = project(name, 1)
        (folder / "src").mkdir()
        (folder / "src/rules.py").write_text(f"PAY = {pay}")
        adding = f"import sys\nsys.path.append({str(folder / 'src')!r})\nimport rules as grading"
        (folder / "recipe.py").write_text(RECIPE.replace("import grading", adding))
        command("train", folder / "recipe.py", "--out", folder / "runs/one")
    scores = json.loads(command("eval", "--json", "a/runs/one", "b/runs/one")[1])
    assert [score["outcome"] for score in scores.values()] == [2, 3]
    (folder / "src/rules.py").write_text("PAY = 4")
    assert "--recipe" in command("eval", "b/runs/one")[2]


def test_a_finished_run_is_scored_again_by_an_edited_module(project):
    folder = project("a", 1)
    (folder / "grading.py").write_text("PAY = 5")
    summary = apprentice.train(
        apprentice.load_recipe(folder / "recipe.py"), folder / "runs/one"
    ).summary
    assert (summary["before"]["outcome"], summary["after"]["outcome"]) == (5, 5)


def test_held_out_tasks_that_came_from_python_are_asked_for(recipe_file, command, out):
    recipe_file.write_text(
        recipe_file.read_text() + "recipe = recipe.with_settings(eval_tasks=None)"
    )
    apprentice.train(
        apprentice.load_recipe(recipe_file).with_settings(eval_tasks=[{"question": "a"}]), out
    )
    assert "Set eval_tasks" in command("eval", out)[2]
