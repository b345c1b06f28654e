"""A checkpoint: one folder, written atomically, with no pickled objects."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from apprentice.core.files import atomically
from apprentice.engine.model import Model
from apprentice.engine.team import Team
from apprentice.errors import UserError, first_line
from apprentice.runs.folder import RunFolder, read_json

log = logging.getLogger(__name__)


@contextmanager
def saving(folder: Path, state: Mapping[str, Any]) -> Iterator[Path]:
    """Yields the place for the tensors, and adds the loop's `state`."""
    with atomically(folder) as partial:
        partial.mkdir()
        yield partial
        (partial / "state.json").write_text(json.dumps(dict(state)))


def write(folder: Path, model: Model, others: Mapping[str, Mapping[str, Tensor]]) -> None:
    """The trainable weights, and a file for each set of `others`."""
    for name, parts in {"weights": model.weights(), **others}.items():
        try:
            model.team.write(file := folder / f"{name}.safetensors", parts)
        except SafetensorError as error:
            raise OSError(f"{file.name}: {first_line(error)}") from None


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


def to_resume(run: RunFolder, damage: Callable[[Path], str | None]) -> Path:
    """The latest checkpoint that is whole. Damaged ones after it are set aside, never deleted."""
    damaged: dict[Path, str] = {}
    for folder in reversed(run.checkpoints().values()):
        if not (fault := damage(folder)):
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
