"""Playing held-out tasks: each task once, with the same seeds every time."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from apprentice.advice.advisor import Advisor
from apprentice.advice.memory import Memory
from apprentice.core.progress import Progress
from apprentice.core.text import plain_text
from apprentice.episode import Episode
from apprentice.rollouts.explanations import explanation
from apprentice.rollouts.failures import FailureWatch
from apprentice.tasks import Task
from apprentice.tasks.streams import waves
from apprentice.training.rollouts import Collector

log = logging.getLogger(__name__)


def evaluate(
    rollouts: Collector,
    tasks: Sequence[Task],
    version: int,
    memory: Memory | None = None,
    name: str | None = None,
    attempt: int | None = None,
    may_fail: bool = False,
) -> list[Episode]:
    """The `memory` fills as the streams go on. With a `name`, progress is shown.

    A numbered `attempt` has random numbers of its own, and always samples.
    """
    recipe = rollouts.recipe
    temperature = recipe.eval_temperature or (0.0 if attempt is None else recipe.temperature)
    advisor = Advisor(recipe, tasks, memory)
    batches: Iterable[Sequence[Task]] = [tasks]
    if memory:
        batches = waves(tasks, recipe.stream_field, recipe.stream_batch)
    with ExitStack() as stack:
        stage = Progress(recipe.reads_terminal).stage(f"Evaluating {name}", len(tasks))
        episodes = rollouts.collect(
            map(advisor.brief, batches),
            key="evaluation" if attempt is None else ("evaluation", attempt),
            attempts=1,
            temperature=temperature,
            version=version,
            on_episode=stack.enter_context(stage).advance if name else lambda: None,
            on_batch=advisor.remember,
            replays=True,
        )
    failures = FailureWatch(recipe.max_unscored)
    (failures.show if may_fail else failures.check_evaluation)(episodes)
    if name and attempt is None and (why := explanation(episodes)):
        log.warning(plain_text(f"Evaluating {name}: {why}"))
    by_task = {episode.task_id: episode for episode in episodes}
    return [by_task[task.id] for task in tasks]
