"""Named tasks, their seeded splits, and the order in which training draws them."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from apprentice.episode import TaskId
from apprentice.errors import UserError
from apprentice.seeds import seed_for
from apprentice.settings import Settings
from apprentice.tasks.sources import read_records


@dataclass(frozen=True)
class Task:
    id: TaskId
    data: dict[str, Any]

    @staticmethod
    def read(
        sources: Sequence[Any], reader: Callable[[str], Iterable[dict[str, Any]]] | None = None
    ) -> list[Task]:
        tasks: dict[TaskId, Task] = {}
        for source in sources:
            is_file = isinstance(source, str)
            before = len(tasks)
            for record in (reader or read_records)(source) if is_file else [source]:
                if not isinstance(record, dict):
                    raise UserError(f"A task must be a JSON object, not {record!r:.60}.")
                name = len(tasks) if record.get("id") in (None, "") else record["id"]
                name = name if isinstance(name, int | str) else str(name)
                if name in tasks:
                    where = f" (the second is in {source})" if is_file else ""
                    raise UserError(f"Two tasks have the id {name!r}{where}.")
                tasks[name] = Task(name, record)
            if len(tasks) == before:
                raise UserError(f"{source} holds no tasks.")
        if not tasks:
            raise UserError("The list of tasks is empty.")
        return list(tasks.values())


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    validation: list[Task]
    evaluation: list[Task]
    unused: list[Task]
    """The evaluation tasks that `eval_limit` left out."""

    @classmethod
    def of(cls, tasks: list[Task], eval_tasks: list[Task] | None, settings: Settings) -> Splits:
        seed = settings.seed
        if eval_tasks is None:
            eval_tasks, tasks = _hold_out(tasks, settings.eval_share, seed, "evaluation")
        validation: list[Task] = []
        if settings.eval_every:
            share = min(settings.validation_share, (settings.eval_limit or len(tasks)) / len(tasks))
            validation, tasks = _hold_out(tasks, share, seed, "validation")
        evaluation, unused = _sample(eval_tasks, settings.eval_limit, seed, "limit")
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
        yield from random.Random(seed_for(*key, epoch)).sample(tasks, len(tasks))


def _hold_out(
    tasks: list[Task], share: float, seed: int, use: str
) -> tuple[list[Task], list[Task]]:
    if len(tasks) < 2:
        raise UserError(f"There are too few tasks to hold any out for {use}.")
    return _sample(tasks, min(len(tasks) - 1, max(1, round(share * len(tasks)))), seed, use)


def _sample(tasks: list[Task], size: int | None, *key: object) -> tuple[list[Task], list[Task]]:
    """A seeded sample and the rest, both in their given order."""
    order = random.Random(seed_for(*key)).sample(range(len(tasks)), len(tasks))
    chosen = set(order[:size])
    return (
        [task for index, task in enumerate(tasks) if index in chosen],
        [task for index, task in enumerate(tasks) if index not in chosen],
    )


def _fingerprint(tasks: Iterable[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        try:
            digest.update(json.dumps(task.data, default=str).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"Task {task.id!r} is not a JSON object: {error}") from None
    return digest.hexdigest()[:16]
