"""A recipe's code, and the settings that a subclass adds or changes."""

import pytest

from apprentice import Recipe
from apprentice.settings import Settings


@pytest.mark.parametrize("name", ["env", "reader", "score_group", "task_from_question"])
def test_code_that_plays_is_recorded_when_it_comes_from_python(recipe, name):
    assert recipe.with_settings(**{name: print}).code_from_python() == [name]


def test_abilities_play_and_an_objective_only_learns(recipe):
    learning = dict.fromkeys(("demonstrator", "advantage", "loss", "objective"), print)
    assert recipe.with_settings(**learning).code_from_python() == []
    assert recipe.with_settings(abilities=[print]).code_from_python() == ["abilities"]


def test_a_run_stores_the_plain_settings_and_no_tasks_or_code(recipe):
    assert recipe.plain_settings().keys() == Settings.model_fields.keys()


def test_a_subclass_keeps_its_own_settings_and_the_checks_of_those_it_redeclares():
    class Own(Recipe):
        level: int = 1
        memory_entries: int = 3

    own = Own(model="m", env=print, tasks=[{}]).with_settings(level=2)
    assert own.plain_settings()["level"] == 2
    assert list(own.cautions()) == ["memory_entries has no effect, since memory is off."]
