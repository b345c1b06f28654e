"""Tree attention for decoding on a CPU, which reads each ancestor where it lies in the cache.

With a query or two for each path, gathering the paths into blocks costs more than the arithmetic.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from apprentice.engine.attention.block import BlockPlan
from apprentice.engine.tree import Branch

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)

_FEW_TOKENS = 6
_MOST_PAIRS = 2**18
"""Of queries and keys. It bounds the index's memory, and what is left goes in blocks."""


class SparsePlan:
    """It has no backward pass. Branches with many new tokens still go in blocks."""

    def __init__(self, branches: Sequence[Branch], device: torch.device):
        counts = np.array([len(branch.tokens) for branch in branches])
        lengths = np.array([len(branch.path) for branch in branches])
        # Paths are padded to the longest, so one that stands out goes in a block too.
        is_short = (counts <= _FEW_TOKENS) & (lengths <= 2 * np.median(lengths))
        pairs = (counts * is_short).cumsum() * lengths.max(where=is_short, initial=0)
        is_short &= pairs <= _MOST_PAIRS
        self.short = [branch for branch, short in zip(branches, is_short, strict=True) if short]
        long = [branch for branch, short in zip(branches, is_short, strict=True) if not short]
        self.blocks = BlockPlan(long, device) if long else None
        self.is_short = torch.from_numpy(is_short.repeat(counts))
        self._masks: dict[tuple[int | None, int, int], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float | None
    ) -> Tensor:
        if self.blocks is None:
            return self._attend(query, key, value, window, scaling)
        if not self.short:
            return self.blocks.attend(query, key, value, window, scaling)
        output = query.new_empty(query.shape[1], len(query), value.shape[-1])
        for attend, own in ((self._attend, self.is_short), (self.blocks.attend, ~self.is_short)):
            output[own] = attend(query[:, own], key, value, window, scaling)
        return output

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float | None
    ) -> Tensor:
        heads, count, width = query.shape
        if (shape := (window, heads, key.shape[1])) not in self._masks:
            self._masks[shape] = _mask(self.short, *shape, len(key))
        mask = self._masks[shape]
        queries, keys = query.transpose(0, 1).flatten(0, 1), key.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(mask, queries, keys.T, alpha=scaling or width**-0.5)
        weights = scores.values().view(count * heads, -1).softmax(-1)
        columns = mask.col_indices().view_as(weights)
        sums = F.embedding_bag(columns, value.flatten(0, 1), mode="sum", per_sample_weights=weights)
        return sums.view(count, heads, -1)


def _mask(
    branches: Sequence[Branch], window: int | None, heads: int, key_heads: int, nodes: int
) -> Tensor:
    """A row for each query and head, with equally many keys: 0 for those it sees, or else -inf."""
    longest = max((branch.path for branch in branches), key=len)
    slots, seen = [], []
    for branch in branches:
        # A sparse row needs distinct columns in order, so it is padded with nodes of another path.
        others = longest[~np.isin(longest, branch.path, assume_unique=True)]
        padded = np.concatenate([branch.path, others])[: len(longest)]
        depths = padded.argsort()
        distance = np.arange(branch.start, len(branch.path))[:, None] - depths
        slots += [padded[depths]] * len(distance)
        seen.append((distance >= 0) & (distance < (window or len(longest))))
    own_key_head = np.arange(heads)[:, None] // (heads // key_heads)
    columns = (np.stack(slots)[:, None] * key_heads + own_key_head).ravel()
    values = np.where(np.concatenate(seen), np.float32(0), np.float32(-np.inf)).repeat(heads, 0)
    row_starts = torch.arange(len(values) + 1) * len(longest)
    entries = torch.from_numpy(columns), torch.from_numpy(values.ravel())
    shape = len(values), nodes * key_heads
    return torch.sparse_csr_tensor(row_starts, *entries, shape, check_invariants=False)
