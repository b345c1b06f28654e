"""Memory: how much the sampler's cache and a backward pass get, and keeping what is freed."""

import ctypes
import platform
from typing import NamedTuple

import torch

from apprentice.engine.model import Model
from apprentice.engine.tree import TokenTree

_CACHE_SHARE, _BACKWARD_SHARE = 0.25, 0.6
"""Of the GPU's spare memory, and of what that leaves. The rest is for logits and graphs."""
_FEWEST_TOKENS, _MOST_TOKENS = 256, 16_384
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


class Budgets(NamedTuple):
    cache_gb: float
    batch_tokens: int


def budgets_for(model: Model, extra_copies: int, cache_gb: float | None = None) -> Budgets:
    """Training will add `extra_copies` of the trainable weights: gradients, moments and so on."""
    if model.device.type != "cuda":
        is_small = model.network.num_parameters() < 2e8  # then 2048 tokens keep some 3 GB
        return Budgets(cache_gb or 2.0, 2048 if is_small else 1024)
    short, long = _kept_for_backward(model, 64), _kept_for_backward(model, 128)
    cast_weights = max(0, 2 * short - long)  # the part that does not grow with the tokens
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(model.device)
    trainable = sum(weight.nbytes for weight in model.trainable.values())
    return share_out(free - extra_copies * trainable - cast_weights, (long - short) / 64, cache_gb)


def share_out(spare: float, each_backward_token: float, cache_gb: float | None = None) -> Budgets:
    cache_gb = cache_gb or max(0.25, round(_CACHE_SHARE * spare / 2**30, 2))
    tokens = int(_BACKWARD_SHARE * (spare - cache_gb * 2**30) / max(1, each_backward_token))
    return Budgets(cache_gb, min(_MOST_TOKENS, max(_FEWEST_TOKENS, tokens)))


def _kept_for_backward(model: Model, tokens: int) -> int:
    with torch.enable_grad():
        hidden = model.hidden(TokenTree([[0] * tokens]).branches)
    held = torch.cuda.memory_allocated(model.device)
    if model.team.size > 1:  # FSDP2 expects the way back
        (0 * hidden).sum().backward()
        model.finish_passes()
        for parameter in model.trainable.values():
            parameter.grad = None
    del hidden
    return held - torch.cuda.memory_allocated(model.device)


def reuse_freed_memory() -> None:
    """By default glibc hands large blocks back, and the kernel then clears each page anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
