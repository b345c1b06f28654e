"""Tree attention as FlashAttention's variable-length kernel, on CUDA in bf16.

Each branch is one sequence: its new tokens are the queries and its whole path the keys. The kernel
aligns its causal mask at the end of both, which is just what a branch needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from apprentice.engine.compat import causal_flash_attention
from apprentice.engine.tree import Branch, Indices
from apprentice.engine.weights.loading import gpu_size

KEYS_AT_ONCE = 2**18
"""Bounds the memory of the paths' gathered copies."""


def keys_at_once(device: torch.device) -> int:
    return int(KEYS_AT_ONCE * gpu_size(device))


def is_available(device: torch.device, dtype: torch.dtype) -> bool:
    is_bf16_on_cuda = device.type == "cuda" and dtype == torch.bfloat16
    return is_bf16_on_cuda and torch.cuda.get_device_capability(device) >= (8, 0)


def layout(branches: Sequence[Branch]) -> tuple[Indices, Indices, Indices]:
    """Where each branch's queries and keys start, and the node of every key."""
    return (
        np.cumsum([0, *(len(branch.tokens) for branch in branches)]),
        np.cumsum([0, *(len(branch.path) for branch in branches)]),
        np.concatenate([branch.path for branch in branches]),
    )


@dataclass(frozen=True)
class Sequences:
    """One call of the kernel. The tensors are int32, and the lengths are upper bounds."""

    query_starts: Tensor
    key_starts: Tensor
    nodes: Tensor
    longest_query: int
    longest_path: int

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float | None
    ) -> Tensor:
        def gathered(all_nodes: Tensor) -> Tensor:
            # A shared node's gradient is a sum over many branches, which bf16 would round.
            source = all_nodes.float() if all_nodes.requires_grad else all_nodes
            return source.index_select(0, self.nodes).to(query.dtype)

        tensors = query.transpose(0, 1).contiguous(), gathered(key), gathered(value)
        spans = self.query_starts, self.key_starts, self.longest_query, self.longest_path
        return causal_flash_attention(*tensors, *spans, window=window, scale=scaling)


class VarlenPlan:
    def __init__(self, branches: Sequence[Branch], device: torch.device):
        parts: list[list[Branch]] = []
        keys, limit = 0, keys_at_once(device)
        for branch in branches:
            keys += len(branch.path)
            if not parts or keys > limit:
                parts.append([])
                keys = len(branch.path)
            parts[-1].append(branch)
        self.query_counts = [sum(len(branch.tokens) for branch in part) for part in parts]
        self.parts = [_sequences(part, device) for part in parts]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float | None
    ) -> Tensor:
        outputs = []
        for part, queries in zip(self.parts, query.split(self.query_counts, 1), strict=True):
            inputs = (queries, key, value, window, scaling)
            # Copies of a shared prompt would outgrow the tree, so the backward pass gathers anew.
            if key.requires_grad and (len(self.parts) > 1 or len(part.nodes) > 4 * len(key)):
                outputs.append(checkpoint(part.attend, *inputs, use_reentrant=False))
            else:
                outputs.append(part.attend(*inputs))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _sequences(branches: Sequence[Branch], device: torch.device) -> Sequences:
    query_starts, key_starts, nodes = (
        torch.from_numpy(array.astype(np.int32)).to(device) for array in layout(branches)
    )
    longest_query = max(len(branch.tokens) for branch in branches)
    longest_path = max(len(branch.path) for branch in branches)
    return Sequences(query_starts, key_starts, nodes, longest_query, longest_path)
