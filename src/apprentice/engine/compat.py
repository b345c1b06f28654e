"""What the engine uses of PyTorch and Transformers that they do not promise to keep."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

as_in_files = revert_weight_conversion
"""Transformers holds some weights, such as experts, in another layout than their files."""


def causal_flash_attention(*inputs: Any, window: int | None, scale: float | None) -> Tensor:
    """The operator behind `varlen_attn`, which takes grouped queries only in later versions."""
    options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": scale}
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    output: Tensor = torch.ops.aten._flash_attention_forward(*inputs, **options, **sides)[0]
    return output


def attention_implementation(config: Any) -> str:
    """There is a public setter, but no getter."""
    return str(config._attn_implementation)


@contextmanager
def swapped(network: nn.Module, others: Mapping[Any, Tensor]) -> Iterator[None]:
    """Other tensors in the place of some parameters. `functional_call` would last for one call."""
    places = [
        (module._parameters, name, own)
        for module in network.modules()
        for name, own in module._parameters.items()
        if own in others
    ]
    for parameters, name, own in places:
        parameters[name] = others[own]  # type: ignore[assignment]
    try:
        yield
    finally:
        for parameters, name, own in places:
            parameters[name] = own
