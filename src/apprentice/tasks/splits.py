"""The seeded splits of tasks, and the order in which training draws them."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from apprentice.errors import UserError
from apprentice.seeds import seed_for
from apprentice.settings import Settings
from apprentice.tasks import streams
from apprentice.tasks.task import Task

T = TypeVar("T")


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    validation: list[Task]
    evaluation: list[Task]
    unused: list[Task]
    """The evaluation tasks that `eval_limit` left out."""

    @classmethod
    def of(cls, tasks: list[Task], eval_tasks: list[Task] | None, settings: Settings) -> Splits:
        if eval_tasks is None:
            eval_tasks, tasks = _hold_out(tasks, settings.eval_share, settings, "evaluation")
        validation: list[Task] = []
        if settings.eval_every:
            share = min(settings.validation_share, (settings.eval_limit or len(tasks)) / len(tasks))
            validation, tasks = _hold_out(tasks, share, settings, "validation")
        if settings.has_streams:
            start = streams.starts(eval_tasks, settings.stream_field, settings.eval_limit)
            evaluation, unused = _part(eval_tasks, start)
        else:
            evaluation, unused = _sample(eval_tasks, settings.eval_limit, settings.seed, "limit")
        return cls(tasks, validation, evaluation, unused)

    def everything(self) -> list[Task]:
        return [*self.train, *self.validation, *self.evaluation, *self.unused]

    def fingerprints(self) -> dict[str, str]:
        return {
            "tasks": _fingerprint(sorted(self.train + self.validation, key=lambda t: str(t.id))),
            "eval_tasks": _fingerprint(self.evaluation),
        }


def endless(tasks: Sequence[Task], *key: object) -> Iterator[Task]:
    """Epoch after epoch, each in its own order. A position in it is all that a resume needs."""
    for epoch in count():
        yield from _shuffled(tasks, *key, epoch)


def training_order(tasks: Sequence[Task], settings: Settings) -> Iterator[Task]:
    if settings.memory:
        lanes = settings.tasks_per_update
        return streams.in_turn(tasks, settings.stream_field, lanes, settings.seed)
    return endless(tasks, settings.seed, "training")


def _hold_out(
    tasks: list[Task], share: float, settings: Settings, use: str
) -> tuple[list[Task], list[Task]]:
    """Whole streams where there are several, since a thinned stream repeats itself less."""
    if len(tasks) < 2:
        raise UserError(f"There are too few tasks to hold any out for {use}.")
    units = list(streams.by_stream(tasks, settings.stream_field).values())
    units = units if len(units) > 1 else [[task] for task in tasks]
    size = min(len(units) - 1, max(1, round(share * len(units))))
    held = _shuffled(units, settings.seed, use)[:size]
    return _part(tasks, [task for unit in held for task in unit])


def _sample(tasks: list[Task], size: int | None, *key: object) -> tuple[list[Task], list[Task]]:
    return _part(tasks, _shuffled(tasks, *key)[:size])


def _shuffled(items: Sequence[T], *key: object) -> list[T]:
    return random.Random(seed_for(*key)).sample(items, len(items))


def _part(tasks: list[Task], chosen: Iterable[Task]) -> tuple[list[Task], list[Task]]:
    """The chosen tasks and the rest, both in their given order."""
    ids = {task.id for task in chosen}
    return [t for t in tasks if t.id in ids], [t for t in tasks if t.id not in ids]


def _fingerprint(tasks: Iterable[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        try:
            digest.update(json.dumps(task.data, default=str).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"Task {task.id!r} is not a JSON object: {error}") from None
    return digest.hexdigest()[:16]
