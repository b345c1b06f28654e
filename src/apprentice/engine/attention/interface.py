"""Attention over a token tree, plugged into Transformers' own model classes."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

TREE_ATTENTION = "apprentice_tree"

KeyValueStore = Callable[[torch.nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's new keys and values, and returns those of all nodes."""


class AttentionPlan(Protocol):
    """Who attends to whom in one forward pass. Every layer uses the same plan."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float | None
    ) -> Tensor:
        """Queries are [heads, tokens, width]. The rest, and the result, have tokens first."""


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    *,
    tree_plan: AttentionPlan,
    tree_store: KeyValueStore | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width]."""
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise ValueError(f"its attention uses {name}")
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotary code undoes autocast
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tree_store:
        key, value = tree_store(module, key, value)
    return tree_plan.attend(query[0], key, value, window, scaling)[None], None


def _window_as_mask(*args: Any, local_size: int | None = None, **kwargs: Any) -> int | None:
    """The model hands each layer the mask of its type, so this tells each layer its window."""
    return local_size


AttentionInterface.register(TREE_ATTENTION, tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, _window_as_mask)
