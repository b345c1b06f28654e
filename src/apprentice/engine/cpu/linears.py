"""A network's linear layers, run by the chosen kernels while the weights stay as they are."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apprentice.engine.cpu.kernels import COPYING, FEW_ROWS, KERNELS, Choice, Product
from apprentice.engine.weights.lora import is_plain_lora

_LIMITS = list(FEW_ROWS)


Weights = tuple[Tensor, Tensor | None]
"""A matrix and its bias."""


class Joined(NamedTuple):
    """Layers that get the same rows, as one product with their outputs side by side."""

    product: Product
    weights: list[Weights]
    """Empty unless the product is nothing but these."""


@dataclass(frozen=True)
class Linears:
    choice: Choice
    dtype: torch.dtype
    merges: bool = False
    """Whether an adapter is added to a copy of its layer's weights. The base stays untouched,
    since merging and unmerging would round it."""
    is_sampling: bool = False
    may_pack: bool = False
    """Whether there is room for one more copy of the weights."""

    def plain(self, layer: nn.Linear) -> Product:
        """The layer itself. A learner reads its weights at each call, as FSDP2 needs."""
        decode = self._for_sampling(layer.weight.to(self.dtype)) if self.is_sampling else None

        def product(rows: Tensor) -> Tensor:
            rows = rows.to(self.dtype)
            if decode:
                outputs = decode(rows)
            else:
                outputs = Multiply.apply(self.choice, rows, layer.weight.to(self.dtype))
            return outputs if layer.bias is None else outputs + layer.bias.to(self.dtype)

        return product

    def joined(self, layers: Sequence[Any]) -> Joined:
        if self.merges and all(map(is_plain_lora, layers)):
            return self._merged(layers)
        are_plain = all(type(layer) is nn.Linear for layer in layers)
        weights = [(layer.weight, layer.bias) for layer in layers if are_plain]
        if len(layers) == 1:
            return Joined(layers[0], weights)
        return Joined(lambda rows: torch.cat([layer(rows) for layer in layers], 1), weights)

    def _merged(self, layers: Sequence[Any]) -> Joined:
        downs = [layer.lora_A["default"].weight for layer in layers]
        ups = [layer.lora_B["default"].weight for layer in layers]
        sizes, scaling = list(map(len, ups)), layers[0].scaling["default"]
        weight = torch.empty(sum(sizes), layers[0].in_features)
        with torch.no_grad():
            for layer, up, down, place in zip(layers, ups, downs, weight.split(sizes), strict=True):
                torch.addmm(layer.base_layer.weight, up, down, alpha=scaling, out=place)

        def learned(rows: Tensor) -> Tensor:
            outputs: Tensor = _Adapt.apply(self.choice, rows, weight, scaling, *downs, *ups)
            return outputs

        product = self._for_sampling(weight) if self.is_sampling else learned
        biases = [layer.base_layer.bias for layer in layers]
        if all(own is None for own in biases):
            return Joined(product, [(weight, None)])
        pairs = zip(biases, sizes, strict=True)
        bias = torch.cat([torch.zeros(size) if own is None else own for own, size in pairs])
        return Joined(lambda rows: product(rows) + bias, [(weight, bias)])

    def _for_sampling(self, weight: Tensor) -> Product:
        usable = ((n for n in own if self.may_pack or n != COPYING) for own in self.choice.decoding)
        names = list(map(next, usable))
        prepared: dict[str, Product] = {}

        def product(rows: Tensor) -> Tensor:
            if (size := bisect_left(_LIMITS, rows.shape[0])) == len(names):
                return (prepared.get(name := self.choice.forward) or KERNELS[name](weight))(rows)
            if (name := names[size]) not in prepared:
                prepared[name] = KERNELS[name](weight)
            return prepared[name](rows)

        return product


def as_forward(product: Product) -> Product:
    """For a module, whose input may have any number of dimensions."""
    return partial(_on_rows, product)


def _on_rows(product: Product, inputs: Tensor) -> Tensor:
    if inputs.dim() == 2:
        return product(inputs)
    return product(inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)


class Multiply(torch.autograd.Function):
    """Not every kernel has a backward pass of its own."""

    @staticmethod
    def forward(ctx: Any, choice: Choice, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.kernel = KERNELS[choice.backward]
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weight)
        return KERNELS[choice.forward](weight)(rows).detach()  # a view could not be added to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (_, for_rows, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            None,
            ctx.kernel(weight.T)(gradient) if for_rows else None,
            ctx.kernel(rows.T)(gradient.T) if for_weight else None,
        )


class _Adapt(torch.autograd.Function):
    """A product with merged weights, whose gradient goes to the adapters that were merged."""

    @staticmethod
    def forward(
        ctx: Any, choice: Choice, rows: Tensor, weight: Tensor, scaling: float, *factors: Tensor
    ) -> Tensor:
        ctx.kernel, ctx.weight, ctx.scaling = KERNELS[choice.backward], weight, scaling
        ctx.save_for_backward(rows, *factors)
        return KERNELS[choice.forward](weight)(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, *factors = ctx.saved_tensors
        count = len(factors) // 2
        down, ups = torch.cat(factors[:count]), factors[count:]
        parts = gradient.split(list(map(len, ups)), 1)
        lows = (rows @ down.T).mul_(ctx.scaling).chunk(count, 1)
        back = torch.cat([part @ up for part, up in zip(parts, ups, strict=True)], 1)
        for_downs = (back.mul_(ctx.scaling).T @ rows).chunk(count)
        for_ups = [part.T @ low for part, low in zip(parts, lows, strict=True)]
        for_rows = ctx.kernel(ctx.weight.T)(gradient) if ctx.needs_input_grad[1] else None
        return None, for_rows, None, None, *for_downs, *for_ups
