"""A standard layer for a pass of one token, as when one caller is served.

Reading the weights empties the processor's caches, and each small PyTorch operation then takes
10 microseconds: together, half as long as the products. NumPy's take a quarter of that.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from apprentice.engine.attention.cascade import CascadePlan
from apprentice.engine.attention.interface import KeyValueStore
from apprentice.engine.cpu.kernels import for_each_thread
from apprentice.engine.cpu.layers import Norm, StandardLayer
from apprentice.engine.cpu.linears import Weights

Array = NDArray[np.float32]

_MOST_KEYS = 256
"""Beyond this, arithmetic outweighs the calls, and PyTorch's attention is faster."""


class OneToken:
    def __init__(self, layer: StandardLayer):
        self.layer, self.width = layer, layer.attention.head_dim
        products = map(_Product, layer.weights, (1, layer.share, 1, layer.share))
        self.query_key_value, self.output, self.gate_up, self.down = products
        heads, key_heads = layer.heads
        joint = self.query_key_value.outputs.view(1, -1, self.width)
        self.query, self.key, self.value = joint.split([heads, key_heads, key_heads], 1)
        self.both = joint[0, :-key_heads].numpy()
        self.queries = self.both[:heads].reshape(key_heads, -1, self.width)
        self.new = self.key.numpy(), self.value.numpy()
        self._pools: list[Array] = []
        self.norms = [_as_arrays(norm) for norm in (*layer.norms, *layer.head_norms)]

    def __call__(self, hidden_states: Tensor, **inputs: Any) -> Tensor:
        if hidden_states.shape[1] > 1:
            return self.layer(hidden_states, **inputs)
        hidden = self._attend(hidden_states.numpy()[0, 0], **inputs)
        gate, up = self.gate_up(_normed(hidden, *self.norms[1])).reshape(2, -1)
        half = gate * 0.5  # SiLU by tanh, which cannot overflow
        hidden += self.down((np.tanh(half) + 1) * half * up)
        return torch.from_numpy(hidden[None, None])

    def attend(self, hidden_states: Tensor, **inputs: Any) -> Tensor:
        if hidden_states.shape[1] > 1:
            return self.layer.attend(hidden_states, **inputs)
        return torch.from_numpy(self._attend(hidden_states.numpy()[0, 0], **inputs)[None, None])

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
        scaling = layer.attention.scaling
        self.query_key_value(_normed(hidden, *self.norms[0]))
        if layer.head_norms:
            for heads, norm in zip(np.split(both, layer.heads[:1]), self.norms[2:], strict=True):
                heads[:] = _normed(heads, *norm)
        if position_embeddings:
            np.matmul(both, _rotation(*position_embeddings), out=both)
        if not self._pools:  # a sampler keeps its cache in place while the model is prepared
            self._pools = [own.numpy() for own in tree_store(layer.attention, self.key, self.value)]
        path, (keys, values) = tree_plan.pieces[0].path[-(window or 0) :], self._pools
        keys[path[-1]], values[path[-1]] = self.new
        if len(path) > _MOST_KEYS:
            nodes = torch.from_numpy(keys), torch.from_numpy(values)
            seen = tree_plan.attend(self.query.transpose(0, 1), *nodes, window, scaling).numpy()
        else:
            scores = self.queries @ keys.take(path, 0).transpose(1, 2, 0)
            weights = np.exp((scores - scores.max(2, keepdims=True)) * scaling)
            seen = weights @ values.take(path, 0).swapaxes(0, 1)
            seen /= weights.sum(2, keepdims=True)
        result: Array = hidden + self.output(seen.ravel())
        return result


@lru_cache(maxsize=1)
def _rotation(cos: Tensor, sin: Tensor) -> Array:
    """The rotary embedding as a matrix, made once for all the layers of a pass."""
    half, sines = cos.numel() // 2, sin.numpy().ravel()
    turned = np.diag(sines[half:], half) - np.diag(sines[:half], -half)
    matrix: Array = np.diag(cos.numpy().ravel()) + turned
    return matrix


def _as_arrays(norm: Norm) -> tuple[Array, float]:
    return norm.module.weight.detach().numpy(), norm.epsilon.item()


def _normed(rows: Array, weight: Array, epsilon: float) -> Array:
    scale = (np.vecdot(rows, rows) / len(weight) + epsilon) ** -0.5
    result: Array = rows * weight * (scale if rows.ndim == 1 else scale[:, None])
    return result


class _Product:
    """Of a vector, into a buffer that lasts until the next call.

    Memory sets its speed, so no kernel is chosen, and this one can write in place.
    """

    def __init__(self, layers: Sequence[Weights], scale: float):
        self._scale = scale
        sizes = [len(weight) for weight, _ in layers]
        inputs, self.outputs = torch.empty(layers[0][0].shape[1]), torch.empty(sum(sizes))
        self._inputs, self._outputs, self._calls = inputs.numpy(), self.outputs.numpy(), []
        for (weight, bias), place in zip(layers, self.outputs.split(sizes), strict=True):
            count = len(split := for_each_thread(weight.detach()))
            parts = split, inputs[None].T.expand(count, -1, -1)
            added = None if bias is None else bias.detach().view(count, -1, 1)
            self._calls.append((added, parts, place.view(count, -1, 1)))

    def __call__(self, vector: Array) -> Array:
        self._inputs[:] = vector
        for bias, parts, place in self._calls:
            torch.bmm(*parts, out=place) if bias is None else torch.baddbmm(bias, *parts, out=place)
        if self._scale != 1:
            self._outputs *= self._scale
        return self._outputs
