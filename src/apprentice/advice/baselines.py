"""What an agent with an expert must beat: always asking, and never asking."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from apprentice.advice.advisor import Advisor, varied
from apprentice.core.progress import Progress
from apprentice.episode import Episode
from apprentice.evaluation.statistics import summarize, withheld
from apprentice.rollouts.scripts import asking
from apprentice.runs.best import MOST_MISSING
from apprentice.tasks import Task
from apprentice.training.rollouts import Collector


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
    if recipe.expert == "terminal":
        return withheld("a person at the terminal is not asked every question")
    free = [varied(task, cost=0.0) for task in Advisor(recipe, tasks, None).brief(tasks)]
    episodes = rollouts.script(free, lambda _: asking(rollouts.chat))
    return _summary(episodes)


def always_ask(alone: dict[str, Any], cost: float) -> dict[str, Any]:
    """It pays once for a task, or asking once at the last turn would look like skill."""
    paid = {k: alone[k] - cost for k in ("outcome", "low", "high") if alone[k] is not None}
    return alone | paid | {k: [end - cost for end in alone[k]] for k in alone.keys() & {"bounds"}}


def never_ask(rollouts: Collector, tasks: Sequence[Task], version: int) -> dict[str, Any]:
    """The same model with the expert away, and so with nothing to remember."""
    recipe = rollouts.recipe
    briefed = Advisor(recipe, tasks, None).brief(tasks)
    with Progress(recipe.reads_terminal).stage("Never asking", len(tasks)) as stage:
        episodes = rollouts.collect(
            [[varied(task, is_away=True) for task in briefed]],
            key="evaluation",
            attempts=1,
            temperature=recipe.eval_temperature,
            version=version,
            on_episode=stage.advance,
            replays=True,
        )
    return _summary(episodes)


def _summary(episodes: Sequence[Episode]) -> dict[str, Any]:
    """A baseline does not stop a run that has finished. With many tasks missing, it is withheld."""
    missing = [episode for episode in episodes if episode.outcome is None]
    if len(missing) <= MOST_MISSING * len(episodes):
        return summarize(episodes)
    cause = (missing[0].error or "its outcome was None").strip().splitlines()[-1]
    reason = (
        f"{len(missing)} of {len(episodes)} tasks have no score: {cause.rpartition('Asking: ')[2]}"
    )
    return withheld(reason) | {"n": len(episodes) - len(missing), "unscored": len(missing)}
