import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

import apprentice
from apprentice import Recipe, Run
from apprentice.core.text import plain

SOUND = """
from apprentice import Recipe, ToolEnv

def env(task):
    return ToolEnv(task["question"], outcome=lambda answer: answer == task["answer"])

tasks = [{"question": f"Say {n}.", "answer": str(n)} for n in range(4)]
recipe = Recipe(model="unset", env=env, tasks=tasks)
"""


def test_help_does_not_load_torch():
    code = "import sys, apprentice.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_train_then_eval_then_export(command, recipe_file, out, tmp_path):
    code, shown, progress = command(
        "train", recipe_file, "--out", out, "--set", "updates=3", "--set", "workers=1"
    )
    assert code == 0
    assert all(text in shown for text in ("Before RL: task", "95% interval", "learning_curve.png"))
    assert "Training 3/3  reward" in progress
    score, summary = json.loads(command("eval", out, "--json")[1]), Run.open(out).summary
    assert (score["outcome"], score["gain"]) == (summary["after"]["outcome"], summary["gain"])
    base = json.loads(command("eval", recipe_file, "--json")[1])
    assert base["outcome"] == score["before"]["outcome"] == summary["before"]["outcome"]
    assert json.loads(command("eval", out, "--json", "--set", "eval_limit=3")[1])["n"] == 3
    assert "Set eval_temperature" in command("eval", out, "--set", "temperature=2")[2]
    assert command("export", out, "exported")[:2] == (0, "Exported to exported\n")
    assert (tmp_path / "exported/model.safetensors").exists()


def test_a_run_that_gained_nothing_is_reported_as_eval_reports_it(command, recipe_file):
    imitation = ["--set", "imitation_examples=2", "--set", "updates=0"]
    shown = command("train", recipe_file, "--out", "run", *imitation)[1]
    assert re.findall(r"(.*): task", shown) == ["After RL"]
    assert "Learning curve: run/learning_curve.png" in shown
    (row,) = re.findall(r"After imitation +\d.*", shown)
    assert row in command("eval", "run")[1]


def test_check_warns_of_real_calls_and_exits_1_on_a_fault(command, recipe_file, model_folder):
    code, shown, warning = command("check", recipe_file, "--sample", "2")
    assert code == 1 and "real tools" in warning
    assert "Fault: The grader pays for a long irrelevant answer" in shown and "glaciers" in shown
    assert shown.startswith("Behaviour") and "a call resent with extra spaces" in shown
    settings = ["--set", f"model={model_folder}", "--set", "eval_limit=2"]
    (recipe_file.parent / "sound.py").write_text(SOUND)
    code, shown, _ = command("check", "sound.py", *settings)
    assert code == 0 and re.search(r"the right answer +1.00 +1.00 +3", shown)


def test_a_run_made_from_python_takes_its_recipe_as_an_option(command, recipe, recipe_file, out):
    apprentice.train(Recipe(**dict(recipe)), out)
    assert "--recipe FILE" in command("eval", out)[2]
    assert command("eval", out, "--recipe", recipe_file)[0] == 0


def test_paths_are_relative_to_the_recipe_or_for_set_to_the_working_folder(
    command, recipe_file, tmp_path
):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/r.py").write_text(
        recipe_file.read_text() + 'recipe = recipe.with_settings(eval_tasks="t.jsonl")'
    )
    (tmp_path / "project/t.jsonl").write_text('{"question": "a"}\n')
    (tmp_path / "t.jsonl").write_text('{"question": "a"}\n' * 2)
    for options, count in (([], 1), (["--set", "eval_tasks=t.jsonl"], 2)):
        assert json.loads(command("eval", "project/r.py", "--json", *options)[1])["n"] == count


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("learning_rat=1", "Did you mean learning_rate?"),
        ("updates=many", "updates='many': Input should be a valid integer"),
        ("temperature=nan", "temperature"),
        ("algorithm=magic", "Choose from gigpo, grpo"),
        ("updates", "key=value"),
        ("workers=0", "workers"),
        ("model=./nowhere", "nowhere does not exist"),
        ("model=.", "Cannot load the model"),
        ("tasks=nothing.csv", "No file"),
        ("device=cuda:63", "no such device"),
        ("max_turn_tokens=5000", "leaves no room"),
        ("cache_gb=0.00001", "set by cache_gb"),
    ],
)
def test_a_mistake_gets_one_short_line_and_writes_nothing(
    command, recipe_file, out, setting, cause
):
    code, _, error = command("train", recipe_file, "--out", out, "--set", setting)
    assert (code, error.count("\n"), out.exists()) == (1, 1, False)
    assert cause in error


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "must define `recipe"),
        ("\nimport nothing_here", "line 2: ModuleNotFoundError"),
        ("from apprentice import *\nrecipe = Recipe(model='m', tasks=[])", "one of env and agent"),
    ],
)
def test_a_broken_recipe_names_the_cause(command, tmp_path, source, cause):
    (tmp_path / "r.py").write_text(source)
    assert cause in command("train", "r.py", "--out", "run")[2]


def test_new_copies_a_listed_recipe_and_overwrites_nothing(command, tmp_path):
    for line in command("recipes")[1].splitlines():
        name = line.split()[0]
        code, said, _ = command("new", name)
        assert code == 0
        try:
            original = apprentice.load_recipe(name)
        except apprentice.UserError as error:
            assert re.search(r"needs an extra|needs Chromium|Install bubblewrap", str(error))
            continue
        copy = apprentice.load_recipe(tmp_path / said.split()[3].rstrip("."))
        assert copy.plain_settings() == original.plain_settings()
    assert "already exists" in command("new", "quickstart")[2]


def test_harvest_counts_one_in_the_singular(command, monkeypatch, tmp_path):
    counts = Counter(replies=1, tasks=1, demonstrations=1)
    monkeypatch.setattr("apprentice.serving.harvest.harvest", lambda *_: counts)
    (tmp_path / "run.json").write_text('{"format": 2}')
    said = command("harvest", ".", "next")[1]
    assert said == "Of 1 served reply, 1 became a task and 1 a demonstration, in next.\n"


def test_model_text_cannot_command_the_terminal():
    assert plain("[bold]\x1b[2J").plain == "[bold]\\x1b[2J"


def test_only_plotting_and_dashboards_load_their_libraries():
    unused = "{'matplotlib.figure', 'tensorboard'} & sys.modules.keys()"
    code = f"import sys, apprentice.runs.plot, apprentice.runs.dashboards; sys.exit(len({unused}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_file_that_a_recipe_leaves_open_is_written_at_the_exit(model_folder, tmp_path):
    noting = "class Notes:\n    file = open('notes.txt', 'w')\nNotes.file.write('kept')\n"
    (tmp_path / "noting.py").write_text(noting + SOUND)
    line = ["-m", "apprentice", "check", "noting.py", "--set", f"model={model_folder}"]
    subprocess.run([sys.executable, *line, "--set", "eval_limit=2"], cwd=tmp_path, check=True)
    assert (tmp_path / "notes.txt").read_text() == "kept"


def test_triton_has_no_leak_to_report_at_the_exit():
    pytest.importorskip("triton")
    code = "from apprentice.cli import collector as c; c.preload('triton'); c.before_exit()"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


def test_a_table_of_several_runs_does_not_score_their_starts(command, recipe_file, out):
    command("train", recipe_file, "--out", out)
    targets = [out, shutil.copytree(out, "other")]
    _, table, progress = command("eval", *targets)
    assert "Evaluating after" in progress and "Evaluating before" not in progress
    scores, summary = json.loads(command("eval", *targets, "--json")[1]), Run.open(out).summary
    assert scores["other"]["gain"] == summary["gain"]
    assert re.search(rf"^other +{summary['after']['outcome']:.3f}", table, re.MULTILINE)
