"""Reading a run folder, also while it is being written."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from apprentice.episode import Episode
from apprentice.errors import UserError, first_line
from apprentice.runs import format1
from apprentice.runs.best import MOST_MISSING, best_of
from apprentice.runs.episode_files import read_episodes
from apprentice.runs.moving import relocated

log = logging.getLogger(__name__)

FORMAT = 2
MEMORY_FILE = "memory.sqlite"
"""In each checkpoint of a run with a memory."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        value: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    return value


def damage(checkpoint: Path, parts: Iterable[str] = ()) -> str | None:
    """What is missing or cut short among a checkpoint's state, weights and further `parts`."""
    file = checkpoint / "state.json"
    try:
        json.loads(file.read_bytes())
        for file in (checkpoint / f"{name}.safetensors" for name in ("weights", *parts)):
            safe_open(file, "numpy")  # it compares the header with the file's length
    except (FileNotFoundError, ValueError, SafetensorError) as error:
        return f"{file.name}: {first_line(error)}"
    return None


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def open(cls, path: str | Path) -> Run:
        run = cls(Path(path).resolve())
        info = read_json(run.info_file) if run.info_file.is_file() else {}
        if "format" not in info:
            raise UserError(f"{path} is not a run folder: it has no run.json of Apprentice's.")
        if info["format"] not in (1, FORMAT):
            raise UserError(
                f"{path} has format {info['format']}, and this version of Apprentice reads "
                f"formats up to {FORMAT}. Upgrade Apprentice."
            )
        return run

    @property
    def info(self) -> dict[str, Any]:
        """The format version, the settings, and where the recipe and tasks came from."""
        info = read_json(self.info_file)
        return relocated(
            format1.upgraded(info, self.path) if info["format"] == 1 else info, self.path
        )

    @property
    def summary(self) -> dict[str, Any]:
        """The evaluations so far: `untrained` (before imitation), `before`, `after` and `gain`."""
        return read_json(self.summary_file) if self.summary_file.exists() else {}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One record for each update."""
        if not self.metrics_file.exists():
            return []
        *whole_lines, _ = self.metrics_file.read_bytes().split(b"\n")
        return [json.loads(line) for line in whole_lines]

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What the watch has said: each an `update`, `kind`, `message` and `episodes`."""
        rows = self.metrics
        return [{"update": r["update"], **found} for r in rows for found in r.get("findings", [])]

    @property
    def template(self) -> str:
        """The chat template of the whole run, whatever has become of the model's own."""
        return self.template_file.read_bytes().decode()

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

    def checkpoints(self, stage: str = "update") -> dict[int, Path]:
        """A stage's folders by their number, oldest first. Update 0 is the policy as RL began."""
        folders = (self.path / "checkpoints").glob(f"{stage}-*[0-9]")
        return dict(sorted((int(f.name.rpartition("-")[2]), f) for f in folders))

    @property
    def validations(self) -> dict[int, list[float | None]]:
        """By update, the outcome of each validation task."""
        if not self.validations_file.exists():
            return format1.validations(self.metrics)
        return {int(update): own for update, own in read_json(self.validations_file).items()}

    def best_update(self) -> int | None:
        """The update with the highest validation score, and of equals the latest."""
        saved = self.checkpoints()
        return best_of({update: own for update, own in self.validations.items() if update in saved})

    def checkpoint(self, best: bool = False) -> Path:
        """The folder of the latest checkpoint whose weights are whole, or of the best."""
        if not (saved := self.checkpoints()):
            raise UserError(f"{self.path} has no checkpoint yet.")
        if best:
            if (update := self.best_update()) is None:
                cause = "train with eval_every to get one"
                if self.validations:
                    cause = f"over {MOST_MISSING:.0%} of the validation tasks could not be scored"
                raise UserError(f"{self.path} has no best checkpoint: {cause}.")
            return saved[update]
        for folder in reversed(saved.values()):
            if not (fault := damage(folder)):
                return folder
            log.warning("%s is damaged (%s), so the one before is used.", folder, fault)
        raise UserError(f"Every checkpoint of {self.path} is damaged.")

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
        from apprentice.runs.export import export

        return export(self, Path(folder), best=best, adapter=adapter, role=role, base=model)

    @property
    def info_file(self) -> Path:
        return self.path / "run.json"

    @property
    def summary_file(self) -> Path:
        return self.path / "summary.json"

    @property
    def split_file(self) -> Path:
        return self.path / "split.json"

    @property
    def validations_file(self) -> Path:
        return self.path / "validations.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def template_file(self) -> Path:
        return self.path / "chat_template.jinja"

    @property
    def imitation_file(self) -> Path:
        return self.path / "imitation.safetensors"

    @property
    def plot_file(self) -> Path:
        return self.path / "learning_curve.png"

    @property
    def advice_plot_file(self) -> Path:
        return self.path / "advice_rate.png"

    @property
    def cost_plot_file(self) -> Path:
        return self.path / "cost_curve.png"

    @property
    def tensorboard_folder(self) -> Path:
        return self.path / "tensorboard"

    @property
    def vllm_folder(self) -> Path:
        return self.path / "for-vllm"

    @property
    def serving_folder(self) -> Path:
        return self.path / "serving"

    @property
    def served_memory_file(self) -> Path:
        return self.serving_folder / MEMORY_FILE

    @property
    def journal_file(self) -> Path:
        return self.serving_folder / "journal.sqlite"

    def episodes_file(self, update: int) -> Path:
        return self.path / "episodes" / f"update-{update:06d}.jsonl"

    def evaluation_file(self, stage: str) -> Path:
        return self.path / "evaluations" / f"{stage}.jsonl"

    def checkpoint_folder(self, number: int, stage: str = "update") -> Path:
        return self.path / "checkpoints" / f"{stage}-{number:06d}"


def memory_file(run_or_file: str | Path) -> Path:
    """A memory file, or that of a run's latest checkpoint."""
    path = Path(run_or_file)
    file = Run.open(path).checkpoint() / MEMORY_FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There is no memory in {path}.")
    return file
