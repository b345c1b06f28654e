"""Each thing that format 1 lacks is supplied on opening, and written down on a resume."""

import json

import pytest
from folders import contents
from stored import EXPECTED, NAMES, stored_run

import apprentice
from apprentice import Run
from apprentice.recipe.description import describe
from apprentice.recipe.splitting import split_tasks
from apprentice.runs.run import FORMAT
from apprentice.runs.writer import RunWriter


@pytest.fixture
def run(tmp_path):
    return stored_run("stopped", tmp_path)


def recipe_of(run):
    return apprentice.load_recipe(run.info["recipe"])


def take_over(run):
    """A resume that is killed as soon as it has rewritten run.json."""
    splits, sides = split_tasks(recipe := recipe_of(run).of_run(run.path))
    RunWriter(run.path, info := describe(recipe, run.path, splits), sides)
    return info, sides


@pytest.mark.parametrize("name", NAMES)
def test_reading_writes_nothing(name, tmp_path):
    run = stored_run(name, tmp_path)
    before = contents(run.path)
    run = Run.open(run.path)
    splits = recipe_of(run).of_run(run.path).split_tasks()
    assert [task.id for task in splits.evaluation] == EXPECTED[name]["evaluation"]
    assert list(run.episodes()) and run.evaluation("before") and run.checkpoint()
    run.best_update()
    assert contents(run.path) == before


def test_its_description_has_all_of_todays_entries(run):
    info, today = run.info, describe(recipe_of(run), run.path)
    assert info.keys() == today.keys() and info["settings"].keys() >= today["settings"].keys()
    assert info["settings"]["model"] == str(run.path.parents[1] / "model")


def test_its_episodes_get_the_fields_that_they_lack(run):
    assert "blame" not in run.episodes_file(1).read_text()
    episode = next(run.episodes(1))
    assert (episode.blame, episode.error_type) == (None, "")
    assert {(step.malformed, step.message, step.place) for step in episode.steps} == {(0, None, 0)}


def test_its_validations_are_the_means_in_its_metrics(run):
    assert run.validations == {2: [run.metrics[1]["validation"]]}
    assert run.checkpoint(best=True) == run.checkpoint_folder(2)


def test_a_resume_loses_nothing_that_was_inferred(run):
    validations, episodes = run.validations, list(run.episodes())
    info, sides = take_over(run)
    assert json.loads(run.info_file.read_text())["format"] == FORMAT
    # The first was opened before the folder changed its format.
    for reader in (run, Run.open(run.path)):
        assert reader.info == json.loads(json.dumps(info))
        assert (reader.validations, list(reader.episodes())) == (validations, episodes)
    assert split_tasks(recipe_of(run).of_run(run.path))[1] == sides
    assert not sides.ids_in_any_case


def test_it_hands_on_the_same_keys_before_and_after_a_resume(run):
    recipe = recipe_of(run)
    handed = run.sides_to_hand_on(recipe.tasks, None)
    recorded = take_over(run)[1]
    assert sorted(handed.trained_keys) == recorded.trained_keys
    assert sorted(handed.held_out_keys) == recorded.held_out_keys != []


def test_tasks_that_cannot_be_found_are_not_handed_on(run, caplog):
    others = [{"question": str(number)} for number in range(10)]
    assert not run.sides_to_hand_on(others, None).trained_keys
    assert "cannot be found" in caplog.text


def test_a_resume_clears_the_file_of_an_unfinished_imitation(run):
    leftovers = [run.path / "imitation.safetensors", run.path / ".imitation.safetensors.partial"]
    for file in leftovers:
        file.touch()
    take_over(run)
    assert not any(file.exists() for file in leftovers)
