"""What an agent with an expert must beat: always asking, and never asking."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from apprentice.advice.advisor import Advisor, varied
from apprentice.tasks import Task
from apprentice.training.progress import Progress
from apprentice.training.rollouts import Rollouts
from apprentice.training.scripts import asking
from apprentice.training.statistics import summarize


def baselines(rollouts: Rollouts, tasks: Sequence[Task], version: int) -> dict[str, Any]:
    if not rollouts.recipe.expert:
        return {}
    return {
        "baselines": {
            "always_ask": always_ask(rollouts, tasks),
            "never_ask": never_ask(rollouts, tasks, version),
        }
    }


def always_ask(rollouts: Rollouts, tasks: Sequence[Task]) -> dict[str, Any]:
    """The expert's own answers, graded and paid for."""
    recipe = rollouts.recipe
    if recipe.expert == "terminal":  # a person is not made to answer everything for a baseline
        return {"outcome": 1 - recipe.advice_cost, "low": None, "high": None, "n": 0}
    briefed = Advisor(recipe, tasks, None).brief(tasks)
    return summarize(rollouts.script(briefed, lambda _: asking(rollouts.chat)))


def never_ask(rollouts: Rollouts, tasks: Sequence[Task], version: int) -> dict[str, Any]:
    """The same model with the expert away, and so with nothing to remember."""
    recipe = rollouts.recipe
    briefed = Advisor(recipe, tasks, None).brief(tasks)
    with Progress(recipe).stage("Never asking", len(tasks)) as stage:
        episodes = rollouts.collect(
            [[varied(task, is_away=True) for task in briefed]],
            key="evaluation",
            attempts=1,
            temperature=recipe.eval_temperature,
            version=version,
            on_episode=stage.advance,
        )
    return summarize(episodes)
