"""Attention for decoding on a CPU, which reads each ancestor where it lies in the cache.

With a query or two for each path, gathering the paths into blocks costs more than the arithmetic.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from apprentice.engine.tree import Branch

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)

_FEW_TOKENS = 3
_FEWEST_KEYS = 400
"""Below this, one block is quicker."""
_MOST_PAIRS = 2**18
"""Of queries and keys. It bounds the index's memory, and what is left goes in blocks."""


def suits_sparse(branches: Sequence[Branch]) -> NDArray[np.bool_]:
    counts = np.array([len(branch.tokens) for branch in branches])
    lengths = np.array([len(branch.path) for branch in branches])
    # Paths are padded to the longest, so one that stands out goes in a block too.
    is_short = (counts <= _FEW_TOKENS) & (lengths <= 2 * np.median(lengths) + 32)
    pairs = (counts * is_short).cumsum() * lengths.max(where=is_short, initial=0)
    is_worth_it = is_short.sum() * lengths.sum(where=is_short) >= _FEWEST_KEYS
    chosen: NDArray[np.bool_] = is_short & (pairs <= _MOST_PAIRS) & is_worth_it
    return chosen


class SparseQueries:
    """Those of some branches, which are these `rows` of a pass. It has no backward pass."""

    def __init__(self, branches: Sequence[Branch], rows: slice | Tensor, window: int | None):
        self.branches, self.rows, self.window = branches, rows, window
        self._masks: dict[tuple[int, ...], Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scaling: float | None
    ) -> tuple[Tensor, Tensor]:
        """The output and the log of each softmax's sum, as [key heads, group, tokens, ...]."""
        own = query[:, :, self.rows].permute(2, 0, 1, 3)
        count, key_heads, group, width = own.shape
        if (shape := (key_heads * group, key_heads, len(key))) not in self._masks:
            self._masks[shape] = mask_of(self.branches, self.window, *shape)
        mask, queries, keys = self._masks[shape], own.flatten(0, 2), key.flatten(0, 1)
        scores = torch.sparse.sampled_addmm(mask, queries, keys.T, alpha=scaling or width**-0.5)
        scores = scores.values().view(len(queries), -1)
        weights, columns = scores.softmax(-1), mask.col_indices().view_as(scores)
        means = F.embedding_bag(
            columns, value.flatten(0, 1), mode="sum", per_sample_weights=weights
        )
        sums = scores.amax(-1) - weights.amax(-1).log_()
        by_head = count, key_heads, group
        return means.view(*by_head, -1).permute(1, 2, 0, 3), sums.view(by_head).permute(1, 2, 0)


def mask_of(
    branches: Sequence[Branch], window: int | None, heads: int, key_heads: int, nodes: int
) -> Tensor:
    """A row for each query and head, with equally many keys: 0 for those it sees, or else -inf."""
    longest = max((branch.path for branch in branches), key=len)
    slots, seen, is_own = [], [], np.zeros(nodes, bool)
    for branch in branches:
        # A sparse row needs distinct columns in order, so it is padded with nodes of another path.
        is_own[branch.path] = True
        padded = np.concatenate([branch.path, longest[~is_own[longest]]])[: len(longest)]
        is_own[branch.path] = False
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
