"""A run that a released version wrote still opens, scores the same, resumes and exports."""

import json

import pytest
from stored import EXPECTED, NAMES, stored_run

import apprentice
from apprentice.cli.scoring import evaluate_run


@pytest.fixture(params=NAMES)
def run(request, tmp_path):
    return stored_run(request.param, tmp_path)


def recipe_of(run):
    return apprentice.load_recipe(run.path.parent.parent / f"{run.path.name}.py")


def test_it_opens_whole(run):
    lines = run.episodes_file(1).read_text().splitlines()
    for episode, stored in zip(run.episodes(1), map(json.loads, lines), strict=True):
        assert episode.outcome == stored["outcome"]
        assert episode.steps[0].advantages == stored["steps"][0]["advantages"]
    expected = EXPECTED[run.path.name]
    assert [episode.task_id for episode in run.evaluation("before")] == expected["evaluation"]


def test_it_scores_the_same_and_exports(run, tmp_path):
    expected = EXPECTED[run.path.name]
    assert expected["score"] not in (0, expected["base"])
    assert evaluate_run(run, {}).score["outcome"] == pytest.approx(expected["score"])
    role = "editor" if run.path.name == "roles" else None
    assert (run.export(tmp_path / "model", role=role) / "model.safetensors").exists()


def test_it_resumes_as_its_release_would_have(run):
    first, expected = run.metrics, EXPECTED[run.path.name]
    apprentice.train(recipe_of(run).with_settings(updates=4), run.path)
    assert run.metrics[: len(first)] == first
    assert [row["outcome"] for row in run.metrics] == pytest.approx(expected["resumed_outcomes"])
    assert [episode.task_id for episode in run.episodes(4)] == expected["resumed_tasks"]
    assert [episode.task_id for episode in run.evaluation("after")] == expected["evaluation"]
    assert run.summary["after"]["outcome"] == pytest.approx(expected["resumed_score"])
