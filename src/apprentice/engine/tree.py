"""Sequences packed as a prefix tree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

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

    def cut(self, size: int) -> Iterator["Branch"]:
        for done in range(0, len(self.tokens), size):
            yield Branch(self.path[: self.start + done + size], self.tokens[done : done + size])

    def after(self, depth: int) -> "Branch":
        """Without its first ancestors."""
        return Branch(self.path[depth:], self.tokens) if depth else self


@dataclass(frozen=True)
class Piece:
    """Nodes that go through the model together. Their other ancestors are one path, the trunk."""

    nodes: Indices
    branches: list[Branch]
    """These number the trunk's nodes by depth, and the piece's own after them."""
    fork: int
    """How much of its trunk the next piece shares."""
    handed_on: Indices
    """Which of its nodes are the rest of the next piece's trunk."""

    @property
    def trunk(self) -> int:
        return self.branches[0].start

    @property
    def size(self) -> int:
        return len(self.nodes)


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
        self.tokens, self.depths = tokens_and_depths(self.branches)
        self._starts = np.cumsum([0, *(len(branch.tokens) for branch in self.branches)])

    def pieces(self, budget: int) -> Iterator[Piece]:
        """Consecutive nodes, at most `budget` at a time."""
        first = 0
        while first < self.size:
            end = min(first + budget, self.size)
            if end < self.size:
                forks = self._starts[(first < self._starts) & (self._starts < end)]
                end = min([end, *forks.tolist()], key=partial(self._waste, first))
            ancestors = self._ancestors(end)
            fork, nodes = int(ancestors.searchsorted(first)), np.arange(first, end)
            yield Piece(nodes, self._branches_of(nodes), fork, ancestors[fork:] - first)
            first = end

    def trunk_of(self, piece: Piece, budget: int) -> Iterator[Piece]:
        """The part of its trunk that the next piece does not share."""
        ancestors = self._ancestors(piece.nodes[0])
        for depth in range(piece.fork, piece.trunk, budget):
            nodes = ancestors[depth : depth + budget]
            yield Piece(nodes, self._branches_of(nodes), depth, np.arange(len(nodes)))

    def rows_in(self, piece: Piece, nodes: Indices) -> Indices:
        """The numbers that a piece's branches have for these nodes, its own or its trunk's."""
        first = piece.nodes[0]
        return np.where(nodes < first, self.depths[nodes], nodes - first + piece.trunk)

    def _waste(self, first: int, end: int) -> float:
        """For each node of such a piece. Those on a later piece's trunk go forward twice."""
        ancestors = self._ancestors(end)
        return (_PASS_COST + len(ancestors) - int(ancestors.searchsorted(first))) / (end - first)

    def _ancestors(self, node: int) -> Indices:
        if node == self.size:
            return np.empty(0, np.int64)
        return self.branches[self._starts.searchsorted(node, "right") - 1].path[: self.depths[node]]

    def _branches_of(self, nodes: Indices) -> list[Branch]:
        depths, tokens = self.depths[nodes], self.tokens[nodes].tolist()
        path, branches = np.arange(depths[0]), []
        for first, end in pairwise([0, *(np.flatnonzero(np.diff(depths) != 1) + 1), len(nodes)]):
            path = np.concatenate([path[: depths[first]], depths[0] + np.arange(first, end)])
            branches.append(Branch(path, tokens[first:end]))
        return branches


def dealt(sequences: Sequence[list[int]], hands: int) -> list[list[int]]:
    """The sequences' indices in runs of neighbours, with about as many nodes in each."""
    if hands == 1 or not sequences:
        return [list(range(len(sequences)))] * hands
    order, shared = np.array(list(_in_order(sequences))).T
    shared[0] = min(shared[1:], default=0)  # every hand computes what all share
    new = np.array([len(sequences[index]) for index in order]) - shared
    hand = (new.cumsum() - new / 2) * hands // (new.sum() + 1)
    return [order[hand == number].tolist() for number in range(hands)]


def rows(sequences: Sequence[list[int]], indices: Sequence[int]) -> list[list[int]]:
    """These indices in trees that do not fork: each is a sequence with its own prefixes."""
    trees: list[list[int]] = []
    for place, shared in _in_order([sequences[index] for index in indices]):
        if not trees or shared < len(sequences[trees[-1][-1]]):
            trees.append([])
        trees[-1].append(indices[place])
    return trees


def common_start(first: Indices, second: Indices) -> int:
    """How many nodes two paths share."""
    depth = min(len(first), len(second))
    return int(np.count_nonzero(first[:depth] == second[:depth]))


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
