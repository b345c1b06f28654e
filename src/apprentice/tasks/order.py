"""The seeded order in which training draws its tasks."""

from collections.abc import Iterator, Sequence
from itertools import count

from apprentice.core.seeds import shuffled
from apprentice.settings import Settings
from apprentice.tasks import streams
from apprentice.tasks.task import Task


def endless(tasks: Sequence[Task], *key: object) -> Iterator[Task]:
    """Epoch after epoch, each in its own order. A position in it is all that a resume needs."""
    for epoch in count():
        yield from shuffled(tasks, *key, epoch)


def training_order(tasks: Sequence[Task], settings: Settings) -> Iterator[Task]:
    if settings.memory:
        lanes = settings.tasks_per_update
        return streams.in_turn(tasks, settings.stream_field, lanes, settings.seed)
    return endless(tasks, settings.seed, "training")
