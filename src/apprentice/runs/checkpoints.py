"""A checkpoint: one folder, written atomically, with no pickled objects."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from apprentice.advice.memory import Memory
from apprentice.engine.model import Model
from apprentice.errors import UserError, first_line
from apprentice.runs.files import atomically
from apprentice.runs.run import MEMORY_FILE, read_json


def save(
    folder: Path,
    model: Model,
    state: Mapping[str, Any],
    memory: Memory | None,
    others: Mapping[str, Mapping[str, Tensor]],
) -> None:
    """Trainable weights, the loop's `state`, the memory, and a file for each set of `others`."""
    with atomically(folder) as partial:
        partial.mkdir()
        for name, tensors in {"weights": model.weights(), **others}.items():
            save_file(
                {key: tensor.contiguous() for key, tensor in tensors.items()},
                partial / f"{name}.safetensors",
            )
        if memory:
            memory.save(partial / MEMORY_FILE)
        (partial / "state.json").write_text(json.dumps({**state, "base": model.fingerprint}))


def load(folder: Path, model: Model) -> dict[str, Any]:
    """Put a checkpoint's weights into the model, and return the loop's state."""
    state = read_json(folder / "state.json")
    if state.pop("base") != model.fingerprint:
        raise UserError(f"The base model's weights are not the ones that {folder} was trained on.")
    model.load_weights(tensors(folder, "weights"))
    return state


def tensors(folder: Path, name: str) -> dict[str, Tensor]:
    try:
        return load_file(folder / f"{name}.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The checkpoint {folder} is damaged ({first_line(error)}). "
            "Move it away to go on from the one before."
        ) from None
