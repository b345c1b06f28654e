"""Writing a run folder: claiming it, and adding to it."""

import json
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
from apprentice.runs.folder import STAGES
from apprentice.runs.info import code_differs, corrupting_changes, warn_of_changes
from apprentice.runs.run import Run
from apprentice.runs.schema import to_record
from apprentice.tasks.splits import Sides

_LOCK = ".lock"


def check_destination(path: Path, info: dict[str, Any]) -> None:
    """Refuse a folder that holds other files, or a run that these settings would corrupt."""
    if not (run := Run(path)).info_file.exists():
        ours = {path / _LOCK, run.split_file, *map(partial_path, (run.info_file, run.split_file))}
        if path.is_file() or (path.is_dir() and set(path.iterdir()) - ours):
            raise UserError(f"{path} already holds something else. Choose a new or empty folder.")
    elif saved := (run := Run.open(path)).checkpoints():
        if changes := corrupting_changes(run.info, info):
            raise UserError(
                f"{path} cannot resume with changed settings: {', '.join(changes)}. "
                "Restore them, or train in a new folder."
            )
        if (updates := info["settings"]["updates"]) < max(saved):
            raise UserError(f"{path} has made {max(saved)} updates; updates is {updates}.")
    elif run.metrics or "after" in run.summary:  # without them, nothing can be corrupted
        raise UserError(f"{path} has results but no checkpoints to resume. Choose a new folder.")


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
        if self.run.info_file.exists():
            Run.open(path).upgrade()
        if self.run.checkpoints():
            warn_of_changes(stored := Run.open(path).info, info)
            if code_differs(stored, info) or info["set_from_python"] or not info["recipe"]:
                self._forget("after", "gain")  # its grader may not be the one that is now recorded
        write_text(self.run.split_file, json.dumps(to_record(Sides, sides)))
        write_json(self.run.info_file, info)

    def start(self, template: str) -> None:
        """Clear what an attempt with no checkpoint to go on from has left."""
        self._keep_checkpoints(())
        remove(self.run.summary_file)
        remove(self.run.validations_file)
        remove(self.run.evaluation_file("before").parent)
        write_text(self.run.template_file, template)

    def rewind(self, update: int) -> None:
        """Forget the updates after a checkpoint, which are about to be made again."""
        if self.run.summary.get("after", {}).get("update", 0) > update:
            self._forget("after", "gain")
        if validations := self.run.validations:
            self.record_validations({u: own for u, own in validations.items() if u <= update})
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
        kept = {name: entry for name, entry in self.run.summary.items() if name not in names}
        write_json(self.run.summary_file, kept)

    def record_validations(self, outcomes: Mapping[int, Sequence[float | None]]) -> None:
        """Those of checkpoints that are gone are dropped, apart from the newest."""
        kept = {*self.run.checkpoints(), max(outcomes, default=0)}
        text = json.dumps({update: own for update, own in outcomes.items() if update in kept})
        write_text(self.run.validations_file, text)

    def prune_checkpoints(self) -> None:
        """Keep the start of RL, the best and the last two. Before RL, each stage's newest."""
        if saved := self.run.checkpoints():
            kept = {0, self.run.best_update(), *list(saved)[-2:]}
            self._keep_checkpoints([folder for update, folder in saved.items() if update in kept])
        else:
            stages = map(self.run.checkpoints, STAGES)
            self._keep_checkpoints([own[max(own)] for own in stages if own])

    def _keep_checkpoints(self, kept: Collection[Path]) -> None:
        saved = {folder for stage in STAGES for folder in self.run.checkpoints(stage).values()}
        for folder in saved - {*kept}:
            # Renamed first, so that a half-deleted folder is never taken for a checkpoint.
            folder.replace(partial_path(folder))
        for folder in self.run.checkpoints_folder.glob(".*.partial"):
            remove(folder)
