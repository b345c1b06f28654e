"""Which of a network's modules run in a faster way, and with which kernels."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from apprentice.engine.cpu import kernels
from apprentice.engine.cpu.layers import StandardLayer, is_standard
from apprentice.engine.cpu.linears import Linears, Multiply, as_forward
from apprentice.engine.cpu.one_token import OneToken
from apprentice.engine.weights.lora import is_plain_lora

Forwards = dict[nn.Module, Callable[..., Any]]

_NARROWEST = 256
"""In a narrower model, no kernel makes a difference."""
_MOST_PACKED_BYTES = 2**31


class CpuNetwork:
    def __init__(
        self, network: Any, layers: list[Any], dtype: torch.dtype, is_whole: bool, has_roles: bool
    ):
        """Unless it `is_whole`, a layer's weights are there only while that layer runs."""
        self.network, self.dtype = network, dtype
        self.defers = is_whole and not has_roles  # a row's role is known only within its pass
        self.merges = self.defers and dtype == torch.float32  # bf16 would round an adapter away
        self.standard = layers if all(map(is_standard, layers)) else []
        self.rest = nn.Identity()
        """What the decoder leaves undone, for the rows that need it."""
        self._frozen: Forwards = {}
        """Weights that never change are packed only once."""
        self.choices: dict[str, kernels.Choice] = {}
        """By precision. They are made when first needed."""

    def forwards(self, is_sampling: bool) -> Forwards:
        """What to run in place of each module, for as long as the weights stay as they are."""
        may_pack = self.network.num_parameters() * self.dtype.itemsize < _MOST_PACKED_BYTES
        body, of_head = (
            Linears(self._choice(dtype), dtype, self.merges, is_sampling, may_pack)
            for dtype in (self.dtype, torch.float32)
        )
        forwards, head = self.fused(body), self.network.get_output_embeddings()

        todo = [(self.network, False)]
        while todo:
            module, is_fused = todo.pop()
            if type(module) is nn.Linear:
                kept = self._frozen if is_sampling and not module.weight.requires_grad else {}
                if module not in kept:
                    kept[module] = as_forward((of_head if module is head else body).plain(module))
                forwards[module] = kept[module]
            elif self.merges and is_plain_lora(module):
                if not is_fused:
                    forwards[module] = as_forward(body.joined([module]).product)
            else:
                children = (
                    [module.base_layer] if isinstance(module, LoraLayer) else module.children()
                )
                todo += [(child, is_fused or module in forwards) for child in children]
        return forwards

    def fused(self, linears: Linears | None = None) -> Forwards:
        """The standard layers alone. By default, their linear layers run as they are."""
        linears = linears or Linears(kernels.Choice(), self.dtype)
        layers: dict[nn.Module, Any] = {
            layer: StandardLayer(layer, linears) for layer in self.standard
        }
        if not (layers and self.defers):
            return {**layers}
        last, norm = self.standard[-1], self.network.get_decoder().norm
        own, normalise = layers[last], norm.forward

        def rest(rows: Tensor) -> Any:
            return normalise(own.feed_forward(rows))

        if linears.is_sampling and self.dtype == torch.float32 and all(own.weights):
            layers = {module: OneToken(layer) for module, layer in layers.items()}
        return {**layers, last: layers[last].attend, norm: lambda rows: rows, self.rest: rest}

    def multiply(self, rows: Tensor, weight: Tensor) -> Tensor:
        """By the transpose of fp32 weights."""
        outputs: Tensor = Multiply.apply(self._choice(torch.float32), rows, weight)
        return outputs

    def state(self) -> dict[str, Any]:
        choices = {str(own): asdict(self._choice(own)) for own in (self.dtype, torch.float32)}
        return {"machine": kernels.machine(), "choices": choices}

    def load_state(self, state: dict[str, Any]) -> None:
        """On another machine, the same kernels would not give the same bits, nor be the fastest."""
        if state["machine"] == kernels.machine():
            self.choices = {name: kernels.Choice(**own) for name, own in state["choices"].items()}
            self._frozen.clear()

    def _choice(self, dtype: torch.dtype) -> kernels.Choice:
        if (name := str(dtype)) not in self.choices:
            is_wide = self.network.config.get_text_config().hidden_size >= _NARROWEST
            choice = kernels.fastest(dtype, kernels.machine()) if is_wide else kernels.Choice()
            self.choices[name] = choice
        return self.choices[name]
