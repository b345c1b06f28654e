"""Writing a run folder: claiming it, resuming it, and adding to it."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from apprentice.core.files import partial_path, remove, write_json, write_text
from apprentice.episode import Episode
from apprentice.errors import UserError
from apprentice.runs.episode_files import write_episodes
from apprentice.runs.moving import is_gone
from apprentice.runs.run import Run
from apprentice.settings import FREE_ON_RESUME, MODEL_SETTINGS, PATH_SETTINGS, Settings
from apprentice.tasks.splits import Sides, Splits

log = logging.getLogger(__name__)

_LOCK = ".lock"


def check_destination(path: Path, info: dict[str, Any]) -> None:
    """Refuse a folder that holds other files, or a run that these settings would corrupt."""
    run = Run(path)
    if not run.info_file.exists():
        ours = {
            _LOCK,
            run.split_file.name,
            *(partial_path(f).name for f in (run.info_file, run.split_file)),
        }
        if path.is_file() or (path.is_dir() and set(os.listdir(path)) - ours):
            raise UserError(f"{path} already holds something else. Choose a new or empty folder.")
        return
    if not (saved := Run.open(path).checkpoints()):
        if run.metrics or "after" in run.summary:
            raise UserError(
                f"{path} has results but no checkpoints to resume. Choose a new folder."
            )
        return  # nothing has been learned yet, so nothing can be corrupted
    stored = run.info
    old, new = stored["settings"], info["settings"]
    # What a path leads to is known by its contents, so it may move.
    moved = {
        n for n in PATH_SETTINGS if old[n] and new[n] and (n in MODEL_SETTINGS or is_gone(old[n]))
    }
    changes = [
        f"{name} (was {old[name]!r}, now {new[name]!r})"
        for name in new
        if name in old and name not in FREE_ON_RESUME | moved and old[name] != new[name]
    ]
    then, now = (one["sources"].get("demonstrations") for one in (stored, info))
    if then != now and not (now and is_gone(then)):
        changes.append("demonstrations (imitation is over)")
    switched = set(stored["abilities"]).symmetric_difference(info["abilities"])
    changes += [f"{name} (switched on or off)" for name in sorted(switched)]
    if bool(old["eval_every"]) != bool(new["eval_every"]):
        changes.append("eval_every (switching it on or off changes which tasks are trained on)")
    differing = [
        name
        for name, own in stored["fingerprints"].items()
        if info["fingerprints"].get(name) != own
    ]
    causes = [
        f"{name} (their contents differ, or their order)" for name in differing if name != "order"
    ]
    changes = changes or causes or ["tasks (their order differs)"] * len(differing)
    if changes:
        raise UserError(
            f"{path} cannot resume with changed settings: {', '.join(changes)}. "
            "Restore them, or train in a new folder."
        )
    if new["updates"] < max(saved):
        raise UserError(f"{path} has made {max(saved)} updates; updates is {new['updates']}.")


def check_validation(run: Run, splits: Splits) -> None:
    """Format 1 recorded neither its validation tasks nor the order that they followed from."""
    held_out = {task.id for task in splits.validation}
    if (
        held_out
        and not run.split_file.exists()
        and any(e.task_id in held_out for e in run.episodes())
    ):
        raise UserError(f"{run.path} cannot resume: its tasks are in another order. Restore it.")


def identity(info: dict[str, Any]) -> object:
    """What must be the same for work that was done under one description to serve another."""
    settings = {
        k: v for k, v in info["settings"].items() if k not in {*FREE_ON_RESUME, *PATH_SETTINGS}
    }
    return (
        settings,
        info["fingerprints"],
        info["code"],
        Path(info["settings"]["start_from"] or "").name,
    )


def _code_differs(stored: dict[str, Any], info: dict[str, Any]) -> bool:
    mark = "code" if stored["code"] else "recipe_sha256"
    return stored[mark] not in (None, info[mark])


def warn_of_changes(run: Run, info: dict[str, Any], given: Collection[str] = ()) -> None:
    if _code_differs(run.info, info):
        log.warning("The recipe file has changed since this run last trained.")
    known = {*run.info["settings"], *Settings.model_fields, *given}
    if new := [f"{name}={value}" for name, value in info["settings"].items() if name not in known]:
        log.warning("The run was trained before its recipe had %s.", ", ".join(new))


@contextmanager
def claimed(path: Path, work: str = "training") -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / _LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is {work} in {path}.") from None
    with lock:
        yield


class RunWriter:
    """Use it only while the folder is `claimed`."""

    def __init__(self, path: Path, info: dict[str, Any], sides: Sides):
        self.run = Run(path)
        if self.run.checkpoints():
            warn_of_changes(self.run, info)
            if _code_differs(self.run.info, info) or info["set_from_python"] or not info["recipe"]:
                self._forget("after", "gain")  # its grader may not be the one that is now recorded
        write_text(self.run.split_file, json.dumps(vars(sides)))
        write_json(self.run.info_file, info)

    def start(self, template: str) -> None:
        """Clear what an attempt with no checkpoint to go on from has left."""
        self._keep_checkpoints(())
        remove(self.run.imitation_file)
        remove(self.run.summary_file)
        remove(self.run.validations_file)
        remove(self.run.evaluation_file("before").parent)
        write_text(self.run.template_file, template)

    def rewind(self, update: int) -> None:
        """Forget the updates after a checkpoint, which are about to be made again."""
        if self.run.summary.get("after", {}).get("update", 0) > update:
            self._forget("after", "gain")
        if self.run.validations:
            self.record_validations(
                {u: own for u, own in self.run.validations.items() if u <= update}
            )
        kept = (json.dumps(row) + "\n" for row in self.run.metrics if row["update"] <= update)
        write_text(self.run.metrics_file, "".join(kept))
        for file in self.run.episodes_file(0).parent.glob("update-*.jsonl"):
            if int(file.stem.rpartition("-")[2]) > update:
                file.unlink()

    def record_update(self, metrics: dict[str, Any], episodes: Sequence[Episode]) -> None:
        # Episodes first: a reader takes the line of metrics to mean that they are there.
        write_episodes(self.run.episodes_file(metrics["update"]), episodes)
        with self.run.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def record_evaluations(
        self, stages: Mapping[str, Sequence[Episode]], summary: dict[str, Any]
    ) -> None:
        for stage, episodes in stages.items():
            write_episodes(self.run.evaluation_file(stage), episodes)
        write_json(self.run.summary_file, self.run.summary | summary)

    def forget_evaluation(self, stage: str) -> None:
        self._forget(stage)
        remove(self.run.evaluation_file(stage))

    def _forget(self, *names: str) -> None:
        write_json(
            self.run.summary_file, {k: v for k, v in self.run.summary.items() if k not in names}
        )

    def record_validations(self, outcomes: Mapping[int, Sequence[float | None]]) -> None:
        """Those of checkpoints that are gone are dropped, apart from the newest."""
        kept = {*self.run.checkpoints(), max(outcomes, default=0)}
        write_text(
            self.run.validations_file, json.dumps({u: o for u, o in outcomes.items() if u in kept})
        )

    def prune_checkpoints(self) -> None:
        """Keep the start of RL, the best and the last two. Before RL, each stage's newest."""
        remove(self.run.imitation_file)
        remove(partial_path(self.run.imitation_file))
        if saved := self.run.checkpoints():
            updates = {0, self.run.best_update(), *list(saved)[-2:]}
            self._keep_checkpoints([folder for u, folder in saved.items() if u in updates])
        else:
            self._keep_checkpoints([[*own.values()][-1] for own in self._stages()])

    def _stages(self) -> list[dict[int, Path]]:
        folders = self.run.checkpoint_folder(0).parent.glob("*-*[0-9]")
        names = {folder.name.rpartition("-")[0] for folder in folders}
        return [self.run.checkpoints(name) for name in names - {"damaged"}]  # those are set aside

    def _keep_checkpoints(self, kept: Collection[Path]) -> None:
        for folder in {folder for own in self._stages() for folder in own.values()} - {*kept}:
            # Renamed first, so that a half-deleted folder is never taken for a checkpoint.
            folder.replace(partial_path(folder))
        for folder in self.run.checkpoint_folder(0).parent.glob(".*.partial"):
            remove(folder)
