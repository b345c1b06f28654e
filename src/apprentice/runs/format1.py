"""Reading a run of format 1 as one of today's. Its folder changes only when it is resumed."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from apprentice.core.files import partial_path, remove, write_json
from apprentice.episode import TaskId
from apprentice.errors import UserError
from apprentice.runs.folder import ReadTasks, RunFolder, read_json
from apprentice.runs.info import relocated
from apprentice.settings import Settings
from apprentice.tasks.identity import telling_apart
from apprentice.tasks.order import shuffled
from apprentice.tasks.splits import Sides, Splits, part, sample_name
from apprentice.tasks.streams import by_stream
from apprentice.tasks.task import Task

log = logging.getLogger(__name__)

_DEEPEST_RECIPE = 4


class Format1(RunFolder):
    """It infers only what the folder lacks, and so stays right once the run has been resumed."""

    @property
    def info(self) -> dict[str, Any]:
        if (info := read_json(self.info_file))["format"] == 1:
            defaults = Settings(model="any").model_dump(mode="json", exclude={"expert"})
            defaults |= {"asking": "sampled"} if "expert" in info["abilities"] else {}
            info["settings"] = defaults | info["settings"]
            info.update(folder=str(_first_place(info, self.path)), code=None, set_from_python=[])
        return relocated(info, self.path)

    @property
    def validations(self) -> dict[int, list[float | None]]:
        """Only their means were kept."""
        rows = (row for row in self.metrics if "validation" in row)
        return super().validations or {row["update"]: [row["validation"]] for row in rows}

    def sides(self, read: ReadTasks) -> Sides:
        return self.recorded_sides if self.split_file.exists() else _sides(self.info, *read(False))

    def sides_to_hand_on(self, sources: Any, reader: Any) -> Sides:
        if self.split_file.exists():
            return self.recorded_sides
        info = self.info
        for candidate in filter(None, (sources, info["sources"].get("tasks"))):
            with suppress(UserError):
                tasks = Task.read(candidate, reader, ids_in_any_case=False)
                sides = _sides(info, tasks, None)
                held_out, rest = part(tasks, sides.held_out)
                found = Splits(rest, [], [], []).fingerprints()
                if found["tasks"] == info["fingerprints"]["tasks"]:
                    count = len(trained := part(rest, sides.validation)[1])
                    keys = telling_apart([*trained, *held_out])[1]
                    return Sides(trained_keys=keys[:count], held_out_keys=keys[count:])
        log.warning(
            f"The tasks that {self.path} was trained on cannot be found, "
            "so some may now be held out."
        )
        return Sides()

    def check_order(self, validation: list[Task]) -> None:
        """It recorded neither its validation tasks nor the order that they followed from."""
        if (held_out := {task.id for task in validation}) and not self.split_file.exists():
            files = (self.episodes_file(row["update"]).read_bytes() for row in self.metrics)
            if any(json.loads(e)["task_id"] in held_out for f in files for e in f.splitlines()):
                raise UserError(
                    f"{self.path} cannot resume: its tasks are in another order. Restore it."
                )

    def upgrade(self) -> None:
        if validations := self.validations:
            write_json(self.validations_file, validations)
        remove(imitation := self.path / "imitation.safetensors")
        remove(partial_path(imitation))


def upgraded_episode(record: dict[str, Any]) -> dict[str, Any]:
    """A resumed run keeps its earlier episode files, so each record is judged by its own fields."""
    if "blame" in record:
        return record
    added = {"malformed": 0, "message": None, "place": 0, "draft": None}
    steps = [step | added for step in record["steps"]]
    return record | {"steps": steps, "error_type": "", "blame": None}


def _sides(info: dict[str, Any], tasks: list[Task], eval_tasks: list[Task] | None) -> Sides:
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
