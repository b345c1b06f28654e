"""Playing held-out tasks: each task once, with the same seeds every time."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from apprentice.agents.ability import brief
from apprentice.core.progress import Progress
from apprentice.core.text import plain_text
from apprentice.episode import Episode
from apprentice.rollouts.explanations import explanation
from apprentice.rollouts.failures import FailureWatch
from apprentice.rollouts.player import Player
from apprentice.tasks import Task

log = logging.getLogger(__name__)


def for_evaluation(player: Player, tasks: Sequence[Task]) -> Player:
    """With copies of its abilities, so that nothing that these tasks teach reaches training."""
    return replace(player, abilities=[own.for_evaluation(tasks) for own in player.abilities])


def evaluate(
    player: Player,
    tasks: Sequence[Task],
    version: int,
    name: str | None = None,
    attempt: int | None = None,
    *,
    may_fail: bool = False,
) -> list[Episode]:
    """With a `name`, progress is shown.

    A numbered `attempt` has random numbers of its own, and always samples.
    """
    recipe = player.recipe
    temperature = recipe.eval_temperature or (0.0 if attempt is None else recipe.temperature)
    copies = (player := for_evaluation(player, tasks)).abilities
    batches = [tasks]
    for copy in copies:
        batches = [part for batch in batches for part in copy.batches(batch)]

    def learn(episodes: list[Episode]) -> None:
        for copy in copies:
            copy.learn(episodes)

    with ExitStack() as stack:
        bar = Progress(recipe.reads_terminal).bar(f"Evaluating {name}", len(tasks))
        episodes = player.collect(
            (brief(copies, batch) for batch in batches),
            key="evaluation" if attempt is None else ("evaluation", attempt),
            attempts=1,
            temperature=temperature,
            version=version,
            on_episode=stack.enter_context(bar).advance if name else lambda: None,
            on_batch=learn,
            replays=True,
        )
    failures = FailureWatch(recipe.max_unscored)
    (failures.show if may_fail else failures.check_evaluation)(episodes)
    if name and attempt is None and not may_fail and (why := explanation(episodes)):
        log.warning(plain_text(f"Evaluating {name}: {why}"))
    by_task = {episode.task_id: episode for episode in episodes}
    return [by_task[task.id] for task in tasks]


def baselines(player: Player, tasks: Sequence[Task], version: int) -> dict[str, Any]:
    """What the abilities say that the agent must beat, as a part of its score."""
    player = for_evaluation(player, tasks)
    each = (ability.baselines(player, tasks, version) for ability in player.abilities)
    found = {name: score for own in each for name, score in own.items()}
    return {"baselines": found} if found else {}
