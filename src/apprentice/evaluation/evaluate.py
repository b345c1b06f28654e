"""Playing held-out tasks: each task once, with the same seeds every time."""

import logging
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from apprentice.agents.ability import Ability, brief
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
    return played(for_evaluation(player, tasks), tasks, version, name, attempt, may_fail)


def reported(
    player: Player, tasks: Sequence[Task], version: int, name: str
) -> tuple[list[Episode], dict[str, Any]]:
    """An evaluation, with what the abilities add to its score."""
    own = for_evaluation(player := player.remembering(), tasks)
    episodes, found = played(own, tasks, version, name), dict[str, Any]()
    # Baselines are scripted in a model's own tokens, which a hosted model does not show.
    for copy in own.abilities if player.format else ():
        for key, part in copy.report(for_evaluation(player, tasks), tasks, version).items():
            joins = operator.add if isinstance(part, list) else operator.or_
            found[key] = joins(found[key], part) if key in found else part
    return episodes, found


def calibrate(player: Player, tasks: Sequence[Task], version: int) -> list[Ability]:
    """On validation tasks. Returns the abilities that have changed."""
    return [ability for ability in player.abilities if ability.calibrate(player, tasks, version)]


def batches_of(copies: Sequence[Ability], tasks: Sequence[Task]) -> list[Sequence[Task]]:
    batches = [tasks]
    for copy in copies:
        batches = [part for batch in batches for part in copy.batches(batch)]
    return batches


def played(
    player: Player,
    tasks: Sequence[Task],
    version: int,
    name: str | None,
    attempt: int | None = None,
    may_fail: bool = False,
) -> list[Episode]:
    """The player's abilities are already copies `for_evaluation`."""
    recipe, copies = player.recipe, player.abilities
    temperature = recipe.eval_temperature or (0.0 if attempt is None else recipe.temperature)

    def learn(episodes: list[Episode]) -> None:
        for copy in copies:
            copy.learn(episodes)

    with ExitStack() as stack:
        bar = Progress(recipe.reads_terminal).bar(f"Evaluating {name}", len(tasks))
        episodes = player.collect(
            (brief(copies, batch) for batch in batches_of(copies, tasks)),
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
