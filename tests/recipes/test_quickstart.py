import json
from statistics import fmean

import pytest
import scripted

from apprentice.recipes.quickstart import demonstrator, env, recipe


def play(task, lookups, answer):
    calls = [f"<call>lookup {json.dumps({'name': n, 'field': f})}" for n, f in lookups]
    return scripted.episode([*calls, answer], env=lambda _: env(task))


def test_the_needed_lookups_lead_to_the_answer_and_are_paid():
    for task in recipe.tasks[:10]:
        played = play(task, task["lookups"], task["answer"])
        assert scripted.results(played)[-1] == task["answer"]
        assert played.reward == pytest.approx(1 + 0.2 * len(task["lookups"]))


@pytest.mark.parametrize("hops", [1, 2])
def test_demonstrations_do_not_give_away_the_number_of_hops(hops):
    tasks = [task for task in recipe.tasks if len(task["lookups"]) == hops]
    right = fmean([*demonstrator(task)][-1] == task["answer"] for task in tasks)
    assert 0.45 < right < 0.55


def test_no_two_tasks_share_a_directory():
    directories = [json.dumps(task["records"]) for task in recipe.tasks + recipe.eval_tasks]
    assert len(set(directories)) == len(directories)
