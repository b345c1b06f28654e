"""Temporary changes to how a network's modules run. None changes what they compute."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from apprentice.engine.lora import is_plain_lora, merged_weight
from apprentice.engine.model import Model

_FEW_ROWS = 128


@contextmanager
def _forwards(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in replacements}
    for module, forward in replacements.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            if own:
                module.forward = own
            else:
                del module.forward


def merged_for_sampling(model: Model) -> AbstractContextManager[None]:
    """On a CPU, run each adapted layer as one product with a merged copy of its weights.

    The base weights stay untouched, since merging and unmerging would round them. A GPU's memory
    is too dear for the copy, and bf16 would round the adapter away.
    """
    merged: dict[nn.Module, Callable[..., Any]] = {}
    if model.device.type == "cpu" and model.dtype == torch.float32:
        with torch.no_grad():
            for module in model.network.modules():
                if is_plain_lora(module):
                    base = module.base_layer
                    weight = merged_weight(module)
                    merged[module] = partial(_linear, weight, base.bias)
                elif type(module) is nn.Linear:
                    merged[module] = partial(_linear, module.weight, module.bias)
    return _forwards(merged)


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if bias is not None or len(rows) > _FEW_ROWS:
        return F.linear(inputs, weight, bias)
    # With few rows, BLAS is up to three times as fast when the weights come first.
    return torch.mm(weight, rows.T).T.contiguous().view(*inputs.shape[:-1], -1)


def recomputing_layers(model: Model) -> AbstractContextManager[None]:
    """Keep only each layer's input for the backward pass.

    Transformers' own switch works in training mode only, which would also turn dropout on.
    """
    return _forwards(
        {
            layer: partial(checkpoint, layer.forward, use_reentrant=False)
            for layer in model.network.modules()
            if isinstance(layer, GradientCheckpointingLayer)
        }
    )
