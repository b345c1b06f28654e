"""What an agent with an expert must beat: always asking, and never asking."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from apprentice.advice.advisor import Advisor, varied
from apprentice.episode import Episode
from apprentice.tasks import Task
from apprentice.training.progress import Progress
from apprentice.training.rollouts import Collector
from apprentice.training.scripts import asking
from apprentice.training.statistics import summarize

log = logging.getLogger(__name__)


def baselines(rollouts: Collector, tasks: Sequence[Task], version: int) -> dict[str, Any]:
    if not rollouts.recipe.expert:
        return {}
    return {
        "baselines": {
            "always_ask": always_ask(expert_alone(rollouts, tasks), rollouts.recipe.advice_cost),
            "never_ask": never_ask(rollouts, tasks, version),
        }
    }


def expert_alone(rollouts: Collector, tasks: Sequence[Task]) -> dict[str, Any]:
    """The outcome when the expert takes every turn, for free."""
    recipe = rollouts.recipe
    if recipe.expert == "terminal":  # a person is not made to answer everything for a baseline
        return {"outcome": 1.0, "low": None, "high": None, "n": 0}
    free = [varied(task, cost=0.0) for task in Advisor(recipe, tasks, None).brief(tasks)]
    episodes = rollouts.script(free, lambda _: asking(rollouts.chat))
    return _summary(episodes)


def always_ask(alone: dict[str, Any], cost: float) -> dict[str, Any]:
    """It pays once for a task, or asking once at the last turn would look like skill."""
    return alone | {k: alone[k] - cost for k in ("outcome", "low", "high") if alone[k] is not None}


def never_ask(rollouts: Collector, tasks: Sequence[Task], version: int) -> dict[str, Any]:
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
    return _summary(episodes)


def _summary(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Failures are shown, but a baseline does not stop a run that has finished."""
    if failed := [episode for episode in episodes if episode.outcome is None]:
        cause = failed[0].error or "Its outcome was None."
        log.warning("A baseline leaves out %d unscored episodes. One:\n%s", len(failed), cause)
    return summarize(episodes)
