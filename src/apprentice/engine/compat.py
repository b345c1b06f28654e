"""What the engine uses of PyTorch and Transformers that they do not promise to keep."""

from collections.abc import Iterator, Mapping, Sequence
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


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The operator behind `scaled_dot_product_attention`. It also gives each softmax's log-sum."""
    operator = torch._scaled_dot_product_flash_attention_for_cpu
    return operator(query, key, value, attn_mask=mask, scale=scale)


def cpu_attention_backward(
    gradient: Tensor, inputs_and_results: Sequence[Tensor], mask: Tensor | None, scale: float | None
) -> tuple[Tensor, ...]:
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return tuple(operator(gradient, *inputs_and_results, 0.0, False, attn_mask=mask, scale=scale))


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """What `torch.compile` calls. In fp32, `F.linear` always goes to BLAS instead."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
    return output


def packed_for_onednn(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight.default(weight, 64)
    return packed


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
