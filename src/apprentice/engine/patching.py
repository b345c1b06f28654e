"""Temporary changes to how a network's modules run. None changes what they compute."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from apprentice.engine.model import Model
from apprentice.engine.sampling.linears import fast_linears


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
    if model.device.type != "cpu" or model.dtype != torch.float32 or model.roles.count > 1:
        return _forwards({})
    return _forwards(fast_linears(model.network))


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
