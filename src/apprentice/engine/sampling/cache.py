"""The sampler's prefix tree: which slot holds which token, and which slots may be reused."""

from collections.abc import MutableSequence, Sequence

import numpy as np

_ROOT = -1


class PrefixCache:
    """A path is the list of slots from the root. Held paths are never evicted."""

    def __init__(self, capacity: int):
        self.capacity = capacity
        self.held = 0
        """How many slots are on a held path."""
        self._children: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []  # each slot's parent and token
        self._holders: list[int] = []
        self._last_used: list[int] = []
        self._free: list[int] = []
        self._clock = 0

    def cost(self, tokens: Sequence[int]) -> int:
        """How many more slots would be held if these tokens were."""
        slot: int | None = _ROOT
        for depth, token in enumerate(tokens):
            slot = self._children.get((slot, token))  # type: ignore[arg-type]
            if slot is None or not self._holders[slot]:
                return len(tokens) - depth
        return 0

    def extend(self, path: MutableSequence[int], tokens: Sequence[int]) -> int:
        """Append and hold the tokens' slots. Returns how many, at the end, must be computed."""
        new = 0
        for token in tokens:
            edge = (path[-1] if path else _ROOT, token)
            slot = self._children.get(edge)
            if slot is None:
                slot = self._children[edge] = self._allocate(edge)
                new += 1
            self.held += not self._holders[slot]
            self._holders[slot] += 1
            path.append(slot)
        return new

    def release(self, path: Sequence[int]) -> None:
        """Let go of a path. Its slots stay cached until they are needed."""
        for slot in reversed(path):  # so a parent is always newer than its children
            self._clock += 1
            self._last_used[slot] = self._clock
            self._holders[slot] -= 1
            self.held -= not self._holders[slot]

    def _allocate(self, edge: tuple[int, int]) -> int:
        if len(self._edges) < self.capacity:
            self._edges.append(edge)
            self._holders.append(0)
            self._last_used.append(0)
            return len(self._edges) - 1
        if not self._free:
            self._evict()
        slot = self._free.pop()
        self._edges[slot] = edge
        return slot

    def _evict(self) -> None:
        """Free the least recently used slots, many at a time to spread the cost of the sort."""
        idle = np.flatnonzero(np.array(self._holders) == 0)
        oldest = idle[np.argsort(np.array(self._last_used)[idle])]
        self._free = oldest[: max(1, self.capacity // 8)].tolist()
        for slot in self._free:
            del self._children[self._edges[slot]]
