"""Sequences packed as a prefix tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from apprentice.episode import shared_length

Indices = NDArray[np.int64]

_PASS_COST = 32
"""What one more forward and backward pass costs, in tokens."""


@dataclass(frozen=True)
class Branch:
    """Tokens to compute, at the end of a path from the root."""

    path: Indices
    """The node at each depth. The new tokens are the last nodes."""
    tokens: list[int]

    @property
    def start(self) -> int:
        """The depth, and so the position, of the first new token."""
        return len(self.path) - len(self.tokens)


class TokenTree:
    """Each distinct prefix is one node. Nodes are numbered depth first, in sorted order."""

    def __init__(self, sequences: Sequence[list[int]]):
        self.branches: list[Branch] = []
        self.size = 0
        paths: dict[int, Indices] = {}
        path = np.empty(0, np.int64)
        for index, shared in _in_order(sequences):
            new = sequences[index][shared:]
            path = np.concatenate([path[:shared], np.arange(self.size, self.size + len(new))])
            paths[index] = path
            if not new:
                continue
            self.size += len(new)
            if self.branches and shared == len(self.branches[-1].path):  # it extends the last one
                new = self.branches.pop().tokens + new
            self.branches.append(Branch(path, new))
        self.paths = [paths[index] for index in range(len(sequences))]
        """For each sequence, the node of each of its tokens."""


def split(sequences: Sequence[list[int]], budget: int, *, forks: bool = True) -> list[list[int]]:
    """Deal the sequences' indices into trees of at most `budget` nodes.

    Trees on both sides of a cut compute what is shared across it, so the cuts go where that adds
    up to least. A sequence longer than the budget shares its tree only with its own prefixes.
    Without `forks` that holds for every sequence, so each tree is one row.
    """
    order = list(_in_order(sequences))
    starts: list[tuple[int, int, int]] = []  # a heap of where the last tree could start
    best_start = []
    cost = nodes = row_start = previous_length = 0
    for place, (index, shared) in enumerate(order):
        heappush(starts, (cost + shared + _PASS_COST, place, nodes - shared))
        nodes += len(sequences[index]) - shared
        row_start = row_start if shared == previous_length else place
        previous_length = len(sequences[index])
        while starts[0][1] < row_start and not (forks and nodes - starts[0][2] <= budget):
            heappop(starts)
        cost, start, _ = starts[0]
        best_start.append(start)
    trees, end = [], len(order)
    while end:
        trees.append([index for index, _ in order[best_start[end - 1] : end]])
        end = best_start[end - 1]
    return trees[::-1]


def distinct_tokens(sequences: Sequence[list[int]]) -> int:
    return sum(len(sequences[index]) - shared for index, shared in _in_order(sequences))


def _in_order(sequences: Sequence[list[int]]) -> Iterator[tuple[int, int]]:
    """Indices in sorted order, which is depth first, with the length shared with the one before."""
    previous: list[int] = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


def tokens_and_depths(branches: Sequence[Branch]) -> tuple[Indices, Indices]:
    """The new tokens of a forward pass, with their positions."""
    return (
        np.concatenate([branch.tokens for branch in branches]),
        np.concatenate([np.arange(branch.start, len(branch.path)) for branch in branches]),
    )
