"""What an agent with an expert must beat: always asking, and never asking."""

from collections.abc import Sequence
from typing import Any

from apprentice.advice.briefing import NAME, Briefing
from apprentice.advice.demonstrating import asking
from apprentice.agents.ability import brief, with_briefing
from apprentice.core.progress import Progress
from apprentice.episode import Episode
from apprentice.evaluation.statistics import summarize, withheld
from apprentice.rollouts.player import Player
from apprentice.runs.best import MOST_MISSING
from apprentice.tasks import Task


def both(player: Player, tasks: Sequence[Task], never: Sequence[Episode]) -> dict[str, Any]:
    always = always_ask(expert_alone(player, tasks), player.recipe.advice_cost)
    return {"baselines": {"always_ask": always, "never_ask": summary_of(never)}}


def expert_alone(player: Player, tasks: Sequence[Task]) -> dict[str, Any]:
    """The outcome when the expert takes every turn, for free."""
    if player.recipe.reads_terminal:
        return withheld("a person at the terminal is not asked every question")
    handed_over = _briefed(player, tasks, [Briefing(t.data, skips_drafts=True) for t in tasks])
    return summary_of(player.script(handed_over, lambda _: asking(player.chat)))


def always_ask(alone: dict[str, Any], cost: float) -> dict[str, Any]:
    """It pays once for a task, or asking once at the last turn would look like skill."""
    paid = {k: alone[k] - cost for k in ("outcome", "low", "high") if alone[k] is not None}
    return alone | paid | {k: [end - cost for end in alone[k]] for k in alone.keys() & {"bounds"}}


def played_with(
    player: Player, tasks: Sequence[Task], briefings: Sequence[Briefing], version: int, title: str
) -> list[Episode]:
    recipe = player.recipe
    with Progress(recipe.reads_terminal).bar(title, len(tasks)) as bar:
        return player.collect(
            [_briefed(player, tasks, briefings)],
            key="evaluation",
            attempts=1,
            temperature=recipe.eval_temperature,
            version=version,
            on_episode=bar.advance,
            replays=True,
        )


def summary_of(episodes: Sequence[Episode]) -> dict[str, Any]:
    """A baseline does not stop a run that has finished. With many tasks missing, it is withheld."""
    missing = [episode for episode in episodes if episode.outcome is None]
    if len(missing) <= MOST_MISSING * len(episodes):
        return summarize(episodes)
    cause = (missing[0].error or "its outcome was None").strip().splitlines()[-1]
    cause = cause.rpartition("Asking: ")[2]
    reason = f"{len(missing)} of {len(episodes)} tasks have no score: {cause}"
    return withheld(reason) | {"n": len(episodes) - len(missing), "unscored": len(missing)}


def _briefed(player: Player, tasks: Sequence[Task], briefings: Sequence[Briefing]) -> list[Task]:
    others = brief([ability for ability in player.abilities if ability.name != NAME], tasks)
    return [with_briefing(task, NAME, own) for task, own in zip(others, briefings, strict=True)]
