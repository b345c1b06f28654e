"""Tasks are checked before training, without holding it up."""

import asyncio

import pytest

from apprentice import Env, UserError, launch
from apprentice.tasks import Task


@pytest.fixture
def measured(recipe):
    opened, counts = [], {"now": 0, "most": 0}

    class Slow(Env):
        def __init__(self, task):
            self.task = task

        async def reset(self):
            opened.append(self.task)
            counts["now"] += 1
            counts["most"] = max(counts.values())
            await asyncio.sleep(0.02)
            counts["now"] -= 1
            return [{"role": "user", "content": self.task["question"].strip()}]

        def step(self, reply):
            raise AssertionError("nothing is played")

    def measure(data, *seconds):
        own = recipe.with_settings(env=Slow, max_concurrent_episodes=8)
        with launch.without_model(own, own.split_tasks()) as player:
            player.measure([Task(n, fields) for n, fields in enumerate(data)], *seconds)
            player.context.check()
            return player.context.first_prompts, len(opened), counts["most"]

    return measure


USUAL = [{"question": "q" * (n % 7 + 2)} for n in range(60)]


def test_as_many_environments_are_open_at_once_as_in_training(measured, caplog):
    lengths, opened, at_once = measured(USUAL)
    assert (opened, at_once) == (60, 8) and not caplog.text
    assert [tokens - lengths[0][1] for _, tokens in lengths] == [n % 7 for n in range(60)]


def test_when_time_is_up_no_more_are_opened_and_that_is_said(measured, caplog):
    assert measured(USUAL, 0)[1] == 8
    assert "only 8 of 60 tasks" in caplog.text


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"question": "x" * 3000}, "does not fit"),
        ({"q": "x"}, "cannot start"),
        ({"question": 1}, "cannot start"),
    ],
)
def test_the_largest_and_the_odd_tasks_are_checked_however_short_the_time(measured, odd, cause):
    with pytest.raises(UserError, match=f"Task 60 {cause}"):
        measured([*USUAL, odd], 0)
