"""A run that a released version wrote still opens, resumes, evaluates and exports."""

import json
import shutil
from pathlib import Path

import pytest

import apprentice
from apprentice import Run
from apprentice.training.scoring import evaluate_run

STORED = Path(__file__).parent.resolve() / "stored"


@pytest.fixture(params=["format-1"])
def run(request, out):
    shutil.copytree(STORED / request.param, out)
    info = (out / "run.json").read_text().replace("STORED", json.dumps(str(STORED))[1:-1])
    (out / "run.json").write_text(info)
    return Run.open(out)


def test_it_opens_whole(run):
    lines = run.episodes_file(1).read_text().splitlines()
    for episode, stored in zip(run.episodes(), map(json.loads, lines), strict=True):
        assert episode.outcome == stored["outcome"]
        assert episode.steps[0].advantages == stored["steps"][0]["advantages"]
    assert len(run.evaluation("after")) == run.summary["after"]["n"] == 2


def test_it_scores_the_same_and_exports(run, tmp_path):
    assert evaluate_run(run, {}).score["outcome"] == run.summary["after"]["outcome"]
    assert (run.export(tmp_path / "model") / "model.safetensors").exists()


def test_a_setting_that_it_never_had_cannot_change_it(run):
    recipe = apprentice.load_recipe(STORED / "recipe.py").with_settings(role_adapters=["critic"])
    with pytest.raises(apprentice.UserError, match="role_adapters"):
        apprentice.train(recipe, run.path)


def test_it_resumes(run):
    first = run.metrics
    apprentice.train(
        apprentice.load_recipe(STORED / "recipe.py").with_settings(updates=2), run.path
    )
    assert run.metrics[:1] == first and len(run.metrics) == 2
