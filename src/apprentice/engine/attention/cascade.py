"""Tree attention on a CPU, which reads a shared run of keys once for all the queries below it.

Attention to all of a query's keys is a weighted mean of attention to parts of them. So a shared
prompt is one dense product with no mask and no copy, and only what is left needs blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from apprentice.engine import compat
from apprentice.engine.attention.block import CALL_COST, GATHER_COST, blocks_of, mask_of
from apprentice.engine.attention.sparse import SparseQueries, suits_sparse
from apprentice.engine.tree import Branch, Indices, common_start

_QUERIES_AT_ONCE = 128
"""Of a long branch, so that its early queries skip its later keys."""
_MERGE_COST = 40
"""For each query of a shared run, in query-key pairs."""


@dataclass(frozen=True)
class _Part:
    """Some queries with some of their keys."""

    rows: slice
    nodes: slice | Tensor
    mask: Tensor | None = None

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Key heads serve as the batch, so that grouped queries share them without a copy."""
        own = (_rows_of(t, self.nodes).transpose(0, 1)[:, None] for t in (key, value))
        keys, values = (t.expand(-1, query.shape[1], -1, -1) for t in own)
        return query[:, :, self.rows], keys, values


@dataclass(frozen=True)
class _Layout:
    shared: list[_Part]
    blocks: list[_Part]
    sparse: SparseQueries | None
    """Each query is in one of the blocks, or here."""


class CascadePlan:
    def __init__(self, branches: Sequence[Branch], device: torch.device):
        self.pieces = [piece for branch in branches for piece in branch.cut(_QUERIES_AT_ONCE)]
        self._layouts: dict[int | None, _Layout] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float | None
    ) -> Tensor:
        if window not in self._layouts:
            self._layouts[window] = _layout(self.pieces, window, query.dtype)
        inputs = query.unflatten(0, (key.shape[1], -1)), key, value, self._layouts[window], scaling
        output: Tensor = _Attend.apply(*inputs) if torch.is_grad_enabled() else _attend(*inputs)[0]
        return output.flatten(0, 1).transpose(0, 1)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, layout: _Layout, scaling: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's sum. All are [key heads, group, tokens, ...]."""

    def of(part: _Part) -> tuple[Tensor, Tensor]:
        return compat.cpu_attention(*part.inputs(query, key, value), part.mask, scaling)

    if len(layout.blocks) == 1 and not (layout.sparse or layout.shared):
        return of(layout.blocks[0])
    output = torch.empty(query.shape[2], *query.shape[:2], query.shape[3]).permute(1, 2, 0, 3)
    sums = torch.empty(query.shape[:3])
    if sparse := layout.sparse:
        output[:, :, sparse.rows], sums[:, :, sparse.rows] = sparse(query, key, value, scaling)
    for part in layout.blocks:
        output[:, :, part.rows], sums[:, :, part.rows] = of(part)
    for part in layout.shared:
        merge_softmax(output[:, :, part.rows], sums[:, :, part.rows], *of(part))
    return output.to(query.dtype), sums


def merge_softmax(mean: Tensor, log_sum: Tensor, part_mean: Tensor, part_log_sum: Tensor) -> None:
    """Widen a mean under a softmax, in place, to one more part of its terms."""
    mean.lerp_(part_mean.float(), (part_log_sum - log_sum).sigmoid_()[..., None])
    torch.logaddexp(log_sum, part_log_sum, out=log_sum)


class _Attend(torch.autograd.Function):
    """Given the whole output and sums, each part's backward pass is its share of the gradient."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output, sums = _attend(*inputs)
        ctx.save_for_backward(*inputs[:3], output, sums)
        ctx.layout, ctx.scaling = inputs[3:]
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, sums = ctx.saved_tensors
        # A shared node's gradient is a sum over many parts, which bf16 would round.
        for_query, *for_nodes = (torch.zeros_like(one, dtype=torch.float32) for one in inputs)
        for part in (*ctx.layout.blocks, *ctx.layout.shared):
            incoming, *results = (whole[:, :, part.rows] for whole in (gradient, output, sums))
            own_query, *own_nodes = compat.cpu_attention_backward(
                incoming, [*part.inputs(*inputs), *results], part.mask, ctx.scaling
            )
            for_query[:, :, part.rows].add_(own_query)
            for total, own in zip(for_nodes, own_nodes, strict=True):
                own = own.permute(2, 0, 1, 3).sum(2, dtype=torch.float32)
                if isinstance(part.nodes, slice):
                    total[part.nodes].add_(own)
                else:
                    total.index_add_(0, part.nodes, own)
        return for_query, *for_nodes, None, None


def _layout(pieces: list[Branch], window: int | None, dtype: torch.dtype) -> _Layout:
    starts = [0, *accumulate(len(piece.tokens) for piece in pieces)]
    shared: list[_Part] = []
    if window and any(len(piece.path) > window for piece in pieces):
        rests = [piece.after(max(0, piece.start + 1 - window)) for piece in pieces]
    else:
        shared, rests = _shared_runs(pieces, starts)
    may_be_sparse = dtype == torch.float32 and not torch.is_grad_enabled()
    is_sparse = suits_sparse(rests) if may_be_sparse else np.zeros(len(rests), bool)
    blocks = []
    edges = [0, *(np.flatnonzero(np.diff(is_sparse)) + 1), len(rests)]
    for first, end in (span for span in pairwise(edges) if not is_sparse[span[0]]):
        for block in blocks_of(rests[first:end]):
            rows = slice(starts[first], starts[first := first + len(block)])
            nodes = np.unique(np.concatenate([branch.path for branch in block]))
            mask = torch.from_numpy(mask_of(block, nodes, window))
            blocks.append(_Part(rows, _index(nodes), mask.to(dtype) if mask.any() else None))
    if not is_sparse.any():
        return _Layout(shared, blocks, None)
    own = [rest for rest, chosen in zip(rests, is_sparse, strict=True) if chosen]
    places = _index(np.flatnonzero(is_sparse.repeat(np.diff(starts))))
    return _Layout(shared, blocks, SparseQueries(own, places, window))


def _shared_runs(pieces: list[Branch], starts: list[int]) -> tuple[list[_Part], list[Branch]]:
    """The runs of keys that are worth a call of their own, and each piece without those."""
    pasts = [piece.path[: piece.start] for piece in pieces]
    in_common = np.array([common_start(*pair) for pair in pairwise(pasts)], np.int64)
    parts, rests, spans = [], list(pieces), [(0, len(pieces), 0)]
    while spans:
        first, end, done = spans.pop()
        depth = int(in_common[first : end - 1].min(initial=len(pasts[first])))
        queries = starts[end] - starts[first]
        saved = (depth - done) * (GATHER_COST * (end - first - 1) + queries // 8)
        if saved > 2 * CALL_COST + _MERGE_COST * queries:
            nodes = _index(np.sort(pasts[first][done:depth]))
            parts.append(_Part(slice(starts[first], starts[end]), nodes))
            done = depth
        if end - first == 1:
            rests[first] = pieces[first].after(done)
        else:
            forks = first + 1 + np.flatnonzero(in_common[first : end - 1] == depth)
            spans += [(*span, done) for span in pairwise([first, *forks.tolist(), end])]
    return parts, rests


def _index(ascending: Indices) -> slice | Tensor:
    if ascending[-1] - ascending[0] + 1 == len(ascending):
        return slice(int(ascending[0]), int(ascending[-1]) + 1)
    return torch.from_numpy(ascending)


def _rows_of(tensor: Tensor, index: slice | Tensor) -> Tensor:
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)
