"""Opening a run folder of any format, also while it is being written."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apprentice.episode import Episode
from apprentice.errors import UserError
from apprentice.runs.episode_files import read_episodes
from apprentice.runs.folder import MEMORY_FILE, RunFolder, read_json
from apprentice.runs.format1 import Format1

FORMAT = 2


class Run(RunFolder):
    """`Run(path)` is for a folder that is yet to be written. To read one, use `Run.open`."""

    @staticmethod
    def open(path: str | Path) -> Run:
        """Whatever the folder's format, the result reads as today's. Nothing is written."""
        run = Run(Path(path).resolve())
        info = read_json(run.info_file) if run.info_file.is_file() else {}
        if "format" not in info:
            raise UserError(f"{path} is not a run folder: it has no run.json of Apprentice's.")
        if info["format"] not in (1, FORMAT):
            raise UserError(
                f"{path} has format {info['format']}, and this version of Apprentice reads "
                f"formats up to {FORMAT}. Upgrade Apprentice."
            )
        return RunOfFormat1(run.path) if info["format"] == 1 else run

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What the watch has said: each an `update`, `kind`, `message` and `episodes`."""
        rows = self.metrics
        return [{"update": r["update"], **found} for r in rows for found in r.get("findings", [])]

    def episodes(self, update: int | None = None) -> Iterator[Episode]:
        """The training episodes of one update, or of them all."""
        updates = [row["update"] for row in self.metrics]
        if update is not None and update not in updates:
            raise UserError(f"{self.path} has no update {update}: it has made {len(updates)}.")
        for number in updates if update is None else [update]:
            yield from read_episodes(self.episodes_file(number))

    def evaluation(self, stage: str) -> list[Episode]:
        """The episodes behind the summary's `untrained`, `before` or `after`."""
        if not self.evaluation_file(stage).exists():
            raise UserError(f"{self.path} has no evaluation called {stage!r}.")
        return list(read_episodes(self.evaluation_file(stage)))

    def export(
        self,
        folder: str | Path,
        *,
        best: bool = False,
        adapter: bool = False,
        role: str | None = None,
        model: str | Path | None = None,
    ) -> Path:
        """Write the weights, tokenizer and chat template for plain Transformers.

        `model` says where the base model is, if it has moved.
        """
        from apprentice.runs.export import export  # it loads torch

        return export(self, Path(folder), best=best, adapter=adapter, role=role, base=model)


class RunOfFormat1(Format1, Run):
    """A run that is read through the migration."""


def memory_file(run_or_file: str | Path) -> Path:
    """A memory file, or that of a run's latest checkpoint."""
    path = Path(run_or_file)
    file = Run.open(path).checkpoint() / MEMORY_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There is no memory in {path}.")
    return file
