"""How much memory the sampler's cache and a backward pass get, where the user has not said."""

from __future__ import annotations

from typing import NamedTuple

import torch

from apprentice.engine.model import Model
from apprentice.engine.tree import TokenTree

_CACHE_SHARE, _BACKWARD_SHARE = 0.25, 0.45
"""Of the card's spare memory. The rest is for logits, graphs and fragmentation."""
_FEWEST_TOKENS, _MOST_TOKENS = 256, 16_384


class Budgets(NamedTuple):
    cache_gb: float
    batch_tokens: int


def budgets_for(model: Model, extra_copies: int) -> Budgets:
    """Training will add `extra_copies` of the trainable weights: gradients, moments and so on."""
    if model.device.type != "cuda":
        return Budgets(2.0, 1024)
    # A difference, since casting the weights costs the same for any number of tokens.
    each_token = (_kept_for_backward(model, 128) - _kept_for_backward(model, 64)) / 64
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(model.device)
    trainable = sum(weight.nbytes for weight in model.trainable.values())
    return share_out(free - extra_copies * trainable, each_token)


def share_out(spare_bytes: float, bytes_per_backward_token: float) -> Budgets:
    tokens = int(_BACKWARD_SHARE * spare_bytes / max(1, bytes_per_backward_token))
    cache_gb = max(0.25, round(_CACHE_SHARE * spare_bytes / 2**30, 2))
    return Budgets(cache_gb, min(_MOST_TOKENS, max(_FEWEST_TOKENS, tokens)))


def _kept_for_backward(model: Model, tokens: int) -> int:
    with torch.enable_grad():
        hidden = model.hidden(TokenTree([[0] * tokens]).branches)
    held = torch.cuda.memory_allocated(model.device)
    del hidden
    return held - torch.cuda.memory_allocated(model.device)
