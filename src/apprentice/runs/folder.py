"""A run folder of today's format: where its files lie, and what they say."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from apprentice.core.files import explaining_damage
from apprentice.errors import UserError, first_line
from apprentice.runs.best import MOST_MISSING, best_of
from apprentice.runs.info import relocated
from apprentice.runs.schema import from_record
from apprentice.tasks.splits import Sides
from apprentice.tasks.task import Task

log = logging.getLogger(__name__)

STAGES = ("imitation", "update")
"""What checkpoints' folders are called. Any other folder beside them is the user's."""
MEMORY_FILE = "memory.sqlite"
"""In each checkpoint of a run with a memory."""

ReadTasks = Callable[[bool], tuple[list[Task], list[Task] | None]]
"""A recipe's `tasks` and `eval_tasks`, given `ids_in_any_case`."""


def read_json(path: Path) -> dict[str, Any]:
    with explaining_damage(path):
        return dict(json.loads(path.read_bytes()))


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
class _Place:
    name: str

    def __get__(self, run: RunFolder, _: type) -> Path:
        return run.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    info_file = _Place("run.json")
    summary_file = _Place("summary.json")
    split_file = _Place("split.json")
    validations_file = _Place("validations.json")
    metrics_file = _Place("metrics.jsonl")
    template_file = _Place("chat_template.jinja")
    plot_file = _Place("learning_curve.png")
    advice_plot_file = _Place("advice_rate.png")
    reliability_plot_file = _Place("reliability.png")
    cost_plot_file = _Place("cost_curve.png")
    checkpoints_folder = _Place("checkpoints")
    tensorboard_folder = _Place("tensorboard")
    vllm_folder = _Place("for-vllm")
    serving_folder = _Place("serving")
    served_memory_file = _Place(f"serving/{MEMORY_FILE}")
    journal_file = _Place("serving/journal.sqlite")

    def episodes_file(self, update: int) -> Path:
        return self.path / "episodes" / f"update-{update:06d}.jsonl"

    def evaluation_file(self, stage: str) -> Path:
        return self.path / "evaluations" / f"{stage}.jsonl"

    def checkpoint_folder(self, number: int, stage: str = "update") -> Path:
        return self.checkpoints_folder / f"{stage}-{number:06d}"

    @property
    def info(self) -> dict[str, Any]:
        """The format version, the settings, and where the recipe and tasks came from."""
        return relocated(read_json(self.info_file), self.path)

    @property
    def summary(self) -> dict[str, Any]:
        """The evaluations so far: `untrained` (before imitation), `before`, `after` and `gain`."""
        return read_json(self.summary_file) if self.summary_file.exists() else {}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One record for each update."""
        rows, file = [], self.metrics_file
        *whole_lines, _ = (file.read_bytes() if file.exists() else b"").split(b"\n")
        for number, line in enumerate(whole_lines, 1):
            with explaining_damage(f"Line {number} of {file}"):
                rows.append(json.loads(line))
        return rows

    @property
    def template(self) -> str:
        """The chat template of the whole run, whatever has become of the model's own."""
        return self.template_file.read_bytes().decode()

    def checkpoints(self, stage: str = "update") -> dict[int, Path]:
        """A stage's folders by their number, oldest first. Update 0 is the policy as RL began."""
        present = self.checkpoints_folder.glob("*")
        folders = (f for f in present if re.fullmatch(rf"{stage}-\d+", f.name))
        return dict(sorted((int(f.name.rpartition("-")[2]), f) for f in folders))

    @property
    def validations(self) -> dict[int, list[float | None]]:
        """By update, the outcome of each validation task."""
        stored = read_json(self.validations_file) if self.validations_file.exists() else {}
        return {int(update): own for update, own in stored.items()}

    def best_update(self) -> int | None:
        """The update with the highest validation score, and of equals the latest."""
        saved = self.checkpoints()
        return best_of({update: own for update, own in self.validations.items() if update in saved})

    def checkpoint(self, best: bool = False) -> Path:
        """The folder of the latest checkpoint whose weights are whole, or of the best."""
        if not (saved := self.checkpoints()):
            raise UserError(f"{self.path} has no checkpoint yet: its training has not reached RL.")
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

    @property
    def recorded_sides(self) -> Sides:
        with explaining_damage(self.split_file):
            return from_record(Sides, read_json(self.split_file))

    def sides(self, read: ReadTasks) -> Sides:
        return self.recorded_sides

    def sides_to_hand_on(self, sources: Any, reader: Any) -> Sides:
        """To a recipe that starts from this run, and has these `tasks` and this `reader`."""
        return self.recorded_sides

    def check_order(self, validation: list[Task]) -> None:
        """Refuse tasks whose order would spoil a resume, where no fingerprint shows it."""

    def upgrade(self) -> None:
        """Before it is trained on, write down what was inferred from an older format."""
