"""Reading a run of format 1 as one of today's. Its folder changes only when it is resumed."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from apprentice.episode import TaskId
from apprentice.settings import Settings
from apprentice.tasks.order import shuffled
from apprentice.tasks.splits import Sides, part, sample_name
from apprentice.tasks.streams import by_stream
from apprentice.tasks.task import Task

_DEEPEST_RECIPE = 4


def upgraded(info: dict[str, Any], folder: Path) -> dict[str, Any]:
    defaults = Settings(model="any").model_dump(mode="json", exclude={"expert"})
    return info | {
        "folder": str(_first_place(info, folder)),
        "code": None,
        "set_from_python": [],
        "settings": defaults | info["settings"],
    }


def validations(metrics: list[dict[str, Any]]) -> dict[int, list[float | None]]:
    """Only their means were kept."""
    return {row["update"]: [row["validation"]] for row in metrics if "validation" in row}


def sides(info: dict[str, Any], tasks: list[Task], eval_tasks: list[Task] | None) -> Sides:
    """They were not recorded. They followed from the seed and the order of the tasks."""
    settings = Settings(**{k: v for k, v in info["settings"].items() if k in Settings.model_fields})
    held_out = []
    if info["sources"].get("eval_tasks", True) is None:
        held_out = _hold_out(tasks, settings.eval_share, settings, "evaluation")
    own, tasks = part(tasks, held_out)
    validation = []
    if settings.eval_every:
        share = min(settings.validation_share, (settings.eval_limit or len(tasks)) / len(tasks))
        validation = _hold_out(tasks, share, settings, "validation")
    pool, samples = own or eval_tasks or [], {}
    if settings.eval_limit and not settings.has_streams:
        sample = shuffled(pool, settings.seed, "limit")[: settings.eval_limit]
        samples = {sample_name(pool, settings): [task.id for task in sample]}
    return Sides(held_out, validation, samples=samples, ids_in_any_case=False)


def _hold_out(tasks: list[Task], share: float, settings: Settings, use: str) -> list[TaskId]:
    units = list(by_stream(tasks, settings.stream_field).values())
    units = units if len(units) > 1 else [[task] for task in tasks]
    size = min(len(units) - 1, max(1, round(share * len(units))))
    return [task.id for unit in shuffled(units, settings.seed, use)[:size] for task in unit]


def _first_place(info: dict[str, Any], folder: Path) -> Path:
    """Where the run was written, judged by where its recipe file, or else its model, now is."""
    known = Path(info["recipe"] or "")
    known = known if known.is_absolute() else Path(info["settings"]["model"])
    for project in folder.parents if known.is_absolute() else ():
        for first_project in known.parents[:_DEEPEST_RECIPE]:
            found = project / known.relative_to(first_project)
            if found.exists() and (not known.exists() or _is_the_recipe(found, info)):
                return first_project / folder.relative_to(project)
    return folder


def _is_the_recipe(file: Path, info: dict[str, Any]) -> bool:
    return file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() == info["recipe_sha256"]
