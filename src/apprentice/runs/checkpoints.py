"""A checkpoint: one folder, written atomically, with no pickled objects."""

from __future__ import annotations

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from apprentice.advice.memory import Memory
from apprentice.core.files import atomically
from apprentice.engine.learning.optimizer import Optimizer
from apprentice.engine.model import Model
from apprentice.engine.team import Team
from apprentice.errors import UserError, first_line
from apprentice.runs.run import MEMORY_FILE, Run, damage, read_json

log = logging.getLogger(__name__)


@contextmanager
def saving(folder: Path, state: Mapping[str, Any], memory: Memory | None) -> Iterator[Path]:
    """Yields the place for the tensors, and adds the loop's `state` and the memory."""
    with atomically(folder) as partial:
        partial.mkdir()
        yield partial
        if memory:
            memory.save(partial / MEMORY_FILE)
        (partial / "state.json").write_text(json.dumps(dict(state)))


def write(folder: Path, model: Model, others: Mapping[str, Mapping[str, Tensor]]) -> None:
    """The trainable weights, and a file for each set of `others`."""
    for name, parts in {"weights": model.weights(), **others}.items():
        with _writing(file := folder / f"{name}.safetensors"):
            model.team.write(file, parts)


def load(folder: Path, model: Model) -> dict[str, Any]:
    """Put a checkpoint's weights into the model, and return the loop's state."""
    state = read_json(folder / "state.json")
    if state.pop("base") != model.fingerprint:
        raise UserError(f"The base model's weights are not the ones that {folder} was trained on.")
    model.load_weights(tensors(folder, "weights", model.team))
    return state


def tensors(folder: Path, name: str, team: Team) -> dict[str, Tensor]:
    try:
        return team.read(folder / f"{name}.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(f"The checkpoint {folder} is damaged: {first_line(error)}.") from None


def to_resume(run: Run, parts: Collection[str], with_memory: bool) -> Path:
    """The latest checkpoint that is whole. Damaged ones after it are set aside, never deleted."""
    damaged: dict[Path, str] = {}
    for folder in reversed(run.checkpoints().values()):
        if not (fault := damage(folder, parts) or (with_memory and _memory_damage(folder))):
            for other, cause in damaged.items():
                aside = Path(mkdtemp(prefix="damaged-", dir=other.parent)) / other.name
                other.replace(aside)
                log.warning("%s is damaged (%s), and was moved to %s.", other.name, cause, aside)
            if damaged:
                log.warning("Going on from %s.", folder.name)
            return folder
        damaged[folder] = fault
    causes = "; ".join(f"{folder.name}: {cause}" for folder, cause in damaged.items())
    raise UserError(f"Every checkpoint of {run.path} is damaged ({causes}).")


def save_progress(file: Path, key: str, done: int, model: Model, optimizer: Optimizer) -> None:
    """Imitation so far, in one file, so that a newer state replaces it in one step."""
    if whole := model.team.whole(model.weights() | optimizer.state()):
        with atomically(file) as partial, _writing(file):
            save_file(
                {name: t.contiguous() for name, t in whole.items()}, partial, {key: str(done)}
            )


def load_progress(file: Path, key: str, model: Model, optimizer: Optimizer) -> int:
    """The steps that were done, if the file is whole and was saved under this key."""
    try:
        with safe_open(file, "pt") as opened:
            done = int((opened.metadata() or {}).get(key, 0))
    except (OSError, SafetensorError):
        return 0
    if done:
        saved = model.team.read(file)
        model.load_weights(saved)
        optimizer.load_state({k: v for k, v in saved.items() if k not in model.trainable})
    return done


def _memory_damage(folder: Path) -> str | None:
    try:
        Memory.open(folder / MEMORY_FILE)
    except UserError as error:
        return str(error)
    return None


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"{file.name}: {first_line(error)}") from None
