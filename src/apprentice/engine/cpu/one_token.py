"""A standard layer for a pass of one token, as when one caller is served.

Reading the weights empties the processor's caches, and each small PyTorch operation then takes
10 microseconds: together, half as long as the products. NumPy's take a quarter of that.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from apprentice.engine.attention.cascade import CascadePlan
from apprentice.engine.attention.interface import KeyValueStore
from apprentice.engine.cpu.layers import Norm, StandardLayer
from apprentice.engine.cpu.linears import Weights

Array = NDArray[np.float32]

_MOST_KEYS = 256
"""Beyond this, arithmetic outweighs the calls, and PyTorch's attention is faster."""


class OneToken:
    def __init__(self, layer: StandardLayer):
        self.layer, self.width = layer, layer.attention.head_dim
        self.query_key_value, self.output, self.gate_up, self.down = map(_Product, layer.weights)
        heads, key_heads = layer.heads
        joint = self.query_key_value.outputs.view(1, -1, self.width)
        self.query, self.key, self.value = joint.split([heads, key_heads, key_heads], 1)
        self.both, self.queries = joint[0, :-key_heads].numpy(), self.query.numpy()[0]
        self.halves, self.signs = np.roll(range(self.width), self.width // 2), layer.signs.numpy()
        self.norms = [_as_arrays(norm) for norm in (*layer.norms, *layer.head_norms)]

    def __call__(self, hidden_states: Tensor, **inputs: Any) -> Tensor:
        if hidden_states.shape[1] > 1:
            return self.layer(hidden_states, **inputs)
        hidden = self._attend(hidden_states.numpy()[0, 0], **inputs)
        gate, up = self.gate_up(_normed(hidden, *self.norms[1])).reshape(2, -1)
        half = gate * 0.5  # SiLU by tanh, which cannot overflow
        hidden += self.layer.share * self.down((np.tanh(half) + 1) * half * up)
        return torch.from_numpy(hidden[None, None])

    def _attend(
        self,
        hidden: Array,
        attention_mask: int | None,
        position_embeddings: tuple[Tensor, Tensor] | None,
        tree_plan: CascadePlan,
        tree_store: KeyValueStore,
        **_: Any,
    ) -> Array:
        layer, both, window = self.layer, self.both, attention_mask
        self.query_key_value(_normed(hidden, *self.norms[0]))
        if layer.head_norms:
            for heads, norm in zip(np.split(both, layer.heads[:1]), self.norms[2:], strict=True):
                heads[:] = _normed(heads, *norm)
        if position_embeddings:
            cos, sin = (table.numpy()[0] for table in position_embeddings)
            both[:] = both * cos + both.take(self.halves, 1) * (sin * self.signs)
        nodes, scaling = tree_store(layer.attention, self.key, self.value), layer.attention.scaling
        if len(path := tree_plan.pieces[0].path[-(window or 0) :]) > _MOST_KEYS:
            seen = tree_plan.attend(self.query.transpose(0, 1), *nodes, window, scaling).numpy()
        else:
            keys, values = (own.numpy().take(path, 0).swapaxes(0, 1) for own in nodes)
            scores = self.queries.reshape(len(keys), -1, self.width) @ keys.mT
            weights = np.exp((scores - scores.max(2, keepdims=True)) * scaling)
            seen = weights @ values / weights.sum(2, keepdims=True)
        result: Array = hidden + layer.share * self.output(seen.ravel())
        return result


def _as_arrays(norm: Norm) -> tuple[Array, float]:
    return norm.module.weight.detach().numpy(), norm.epsilon.item()


def _normed(rows: Array, weight: Array, epsilon: float) -> Array:
    scale = (np.vecdot(rows, rows) / len(weight) + epsilon) ** -0.5
    result: Array = rows * weight * (scale if rows.ndim == 1 else scale[:, None])
    return result


class _Product:
    """Of a vector, with a part for each thread. Its result lasts until the next call."""

    def __init__(self, layers: Sequence[Weights]):
        sizes = [len(weight) for weight, _ in layers]
        inputs, self.outputs = torch.empty(layers[0][0].shape[1]), torch.empty(sum(sizes))
        self._inputs, self._outputs, self._calls = inputs.numpy(), self.outputs.numpy(), []
        for (weight, bias), place in zip(layers, self.outputs.split(sizes), strict=True):
            count = math.gcd(len(weight), torch.get_num_threads())
            parts = weight.detach().unflatten(0, (count, -1)), inputs[None].T.expand(count, -1, -1)
            added = None if bias is None else bias.detach().view(count, -1, 1)
            self._calls.append((added, parts, place.view(count, -1, 1)))

    def __call__(self, vector: Array) -> Array:
        self._inputs[:] = vector
        for bias, parts, place in self._calls:
            torch.bmm(*parts, out=place) if bias is None else torch.baddbmm(bias, *parts, out=place)
        return self._outputs
