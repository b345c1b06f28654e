"""A network's linear layers as products that suit the few rows of decoding on a CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apprentice.engine.model import Model
from apprentice.engine.weights.lora import is_plain_lora

Product = Callable[[Tensor], Tensor]

_SIBLINGS: tuple[tuple[str, ...], ...] = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Layers that usually get the same input."""
_FEW_ROWS = 128


@torch.no_grad()
def fast_linears(model: Model) -> dict[nn.Module, Product]:
    """What to run in place of each layer, for as long as the weights stay as they are.

    On a CPU, an adapted layer becomes one product with a merged copy of its weights. The base
    weights stay untouched, since merging and unmerging would round them. A GPU's memory is too
    dear for the copy, and bf16 would round the adapter away.
    """
    if model.device.type != "cpu" or model.dtype != torch.float32 or model.roles.count > 1:
        return {}
    products: dict[nn.Module, Product] = {}
    for parent in model.network.modules():
        if is_plain_lora(parent):
            continue
        children = dict(parent.named_children())
        adapted = {name: layer for name, layer in children.items() if is_plain_lora(layer)}
        families = [names for names in _SIBLINGS if adapted.keys() >= set(names)]
        families += [(name,) for name in adapted if not any(name in names for names in families)]
        for names in families:
            layers = [adapted[name] for name in names]
            fused = _Fused(layers)
            products |= {layer: partial(fused.part, n) for n, layer in enumerate(layers)}
        for layer in children.values():
            if type(layer) is nn.Linear:  # these need no copy, so none is made
                products[layer] = partial(_weights_first, layer.weight, layer.bias)
    return products


class _Fused:
    """Adapted layers as one product, which is made again whenever the input is another."""

    def __init__(self, layers: Sequence[Any]):
        self.sizes = [layer.out_features for layer in layers]
        weight = torch.empty(sum(self.sizes), layers[0].in_features)
        biases = [layer.base_layer.bias for layer in layers]
        for layer, place in zip(layers, weight.split(self.sizes), strict=True):
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            scaling = layer.scaling["default"]
            torch.addmm(layer.base_layer.weight, up, down, alpha=scaling, out=place)
        bias = None
        if any(own is not None for own in biases):
            pairs = zip(biases, self.sizes, strict=True)
            bias = torch.cat([torch.zeros(size) if own is None else own for own, size in pairs])
        self.product = partial(_weights_first, weight, bias)
        self._inputs: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, number: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or number not in self._parts:
            self._parts = dict(enumerate(self.product(inputs).split(self.sizes, -1)))
        part = self._parts.pop(number)
        self._inputs = inputs if self._parts else None
        return part


def _weights_first(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if bias is not None or len(rows) > _FEW_ROWS:
        return F.linear(inputs, weight, bias)
    # With few rows, BLAS is up to three times as fast when the weights come first.
    return torch.mm(weight, rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
