"""What the sampler has computed for each slot of its cache."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from apprentice.engine.model import Model
from apprentice.engine.tree import Branch, Indices


def new_slots(branches: Sequence[Branch]) -> Indices:
    return np.concatenate([branch.path[branch.start :] for branch in branches])


class Pools:
    """Every layer's keys and values, and the last layer's output."""

    def __init__(self, model: Model, size: int):
        self.model, self.size = model, size
        self._pools: dict[object, Tensor] = {}

    def compute(self, branches: Sequence[Branch]) -> None:
        slots = torch.from_numpy(new_slots(branches)).to(self.model.device)
        # Kept so that a request whose whole prompt is cached needs no forward pass.
        self._write("hidden", slots, self.model.hidden(branches, partial(self._store, slots)))

    def hidden(self, slots: Indices) -> Tensor:
        return self.model.finished(self._pools["hidden"][torch.from_numpy(slots)])

    def _store(
        self, slots: Tensor, layer: torch.nn.Module, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._write((layer, "key"), slots, key), self._write((layer, "value"), slots, value)

    def _write(self, name: object, slots: Tensor, rows: Tensor) -> Tensor:
        if name not in self._pools:
            # On a CPU, pages that are never written take no memory.
            self._pools[name] = rows.new_empty(self.size, *rows.shape[1:])
        return self._pools[name].index_copy_(0, slots, rows)
