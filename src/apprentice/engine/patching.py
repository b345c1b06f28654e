"""Temporary changes to how a network's modules run. None changes what they compute."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from apprentice.engine.model import Model


@contextmanager
def replacing_forwards(replacements: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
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


def recomputing_layers(model: Model) -> AbstractContextManager[None]:
    """Keep only each layer's input for the backward pass.

    Transformers' own switch works in training mode only, which would also turn dropout on.
    """
    return replacing_forwards(
        {
            layer: partial(checkpoint, layer.forward, use_reentrant=False)
            for layer in model.network.modules()
            if isinstance(layer, GradientCheckpointingLayer)
        }
    )
