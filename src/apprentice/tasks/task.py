"""A task, with the name that it goes by."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from apprentice.episode import TaskId
from apprentice.errors import UserError
from apprentice.tasks.records import checked_record
from apprentice.tasks.sources import read_records


@dataclass(frozen=True)
class Task:
    id: TaskId
    data: dict[str, Any]

    @staticmethod
    def read(
        sources: Sequence[Any],
        reader: Callable[[str], Iterable[dict[str, Any]]] | None = None,
        ids_in_any_case: bool = True,
    ) -> list[Task]:
        """In a table, a column `ID` names tasks as `id` does, except for runs of format 1."""
        tasks: dict[TaskId, Task] = {}
        for source in sources:
            is_file = isinstance(source, str)
            before = len(tasks)
            for record in (reader or read_records)(source) if is_file else [source]:
                if not isinstance(record, dict):
                    raise UserError(f"A task must be a JSON object, not {record!r:.60}.")
                name = record.get("id") if ids_in_any_case else dict.get(record, "id")
                name = len(tasks) if name in (None, "") else name
                name = name if isinstance(name, int | str) else str(name)
                if reader or not is_file:
                    checked_record(record, f"Task {name!r}")
                if name in tasks:
                    where = f" (the second is in {source})" if is_file else ""
                    raise UserError(f"Two tasks have the id {name!r}{where}.")
                tasks[name] = Task(name, record)
            if len(tasks) == before:
                raise UserError(f"{source} holds no tasks.")
        if not tasks:
            raise UserError("The list of tasks is empty.")
        return list(tasks.values())
