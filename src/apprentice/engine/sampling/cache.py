"""The sampler's prefix tree: which slot holds which token, and which slots may be reused."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

_ROOT = -1
_RUN = 64
"""A known prefix is followed this many tokens at a time."""


class PrefixCache:
    """A path is the list of slots from the root. Held paths are never evicted."""

    def __init__(self, capacity: int):
        self.capacity = capacity
        self.held = 0
        """How many slots are on a held path."""
        self._children: dict[tuple[int, int], int] = {}
        self._runs: dict[tuple[int, tuple[int, ...]], array[int]] = {}
        self._edges: list[tuple[int, int]] = []  # each slot's parent and token
        self._holders = np.zeros(capacity, np.int32)
        self._last_used = np.zeros(capacity, np.int64)
        self._free: list[int] = []
        self._clock = 0

    def hold(self, tokens: Sequence[int], room: int) -> tuple[array[int], int] | None:
        """A new path, as `extend` makes it. None if more than `room` slots would then be held."""
        known = self._follow(_ROOT, tokens)
        if self.held + len(tokens) - np.count_nonzero(self._holders[known]) > room:
            return None
        return (path := array("q")), self._append(path, known, tokens)

    def extend(self, path: array[int], tokens: Sequence[int]) -> int:
        """Append and hold the tokens' slots. Returns how many, at the end, must be computed."""
        return self._append(path, self._follow(path[-1] if path else _ROOT, tokens), tokens)

    def release(self, path: array[int]) -> None:
        """Let go of a path. Its slots stay cached until they are needed."""
        if path:
            slots, start, self._clock = np.array(path), self._clock, self._clock + len(path)
            self._last_used[slots] = np.arange(self._clock, start, -1)  # a parent is always newer
            self._holders[slots] = holders = self._holders[slots] - 1
            self.held -= len(path) - int(np.count_nonzero(holders))

    def _append(self, path: array[int], known: array[int], tokens: Sequence[int]) -> int:
        if known:
            holders = self._holders[slots := np.array(known)]
            self.held += len(known) - int(np.count_nonzero(holders))
            self._holders[slots] = holders + 1
            path += known
        for token in tokens[len(known) :]:
            edge = (path[-1] if path else _ROOT, token)
            slot = self._children[edge] = self._allocate(edge)
            self._holders[slot] = 1
            self.held += 1
            path.append(slot)
        return len(tokens) - len(known)

    def _follow(self, slot: int, tokens: Sequence[int]) -> array[int]:
        """The slots of as many of the tokens as are cached below this one."""
        slots = array("q")
        for start in range(0, len(tokens), _RUN):
            key = slot, tuple(tokens[start : start + _RUN])
            if (run := self._runs.get(key)) is None:
                run = array("q")
                for token in key[1]:
                    if (slot := self._children.get((slot, token), _ROOT)) == _ROOT:
                        break
                    run.append(slot)
            slots += run
            if len(run) < _RUN:
                break
            self._runs[key], slot = run, run[-1]
        return slots

    def _allocate(self, edge: tuple[int, int]) -> int:
        if len(self._edges) < self.capacity:
            self._edges.append(edge)
            return len(self._edges) - 1
        if not self._free:
            self._evict()
        slot = self._free.pop()
        self._edges[slot] = edge
        return slot

    def _evict(self) -> None:
        """Free the least recently used slots, many at a time to spread the cost of the sort."""
        idle = np.flatnonzero(self._holders == 0)
        oldest = idle[np.argsort(self._last_used[idle])][: max(1, self.capacity // 8)]
        self._free = np.sort(oldest)[::-1].tolist()  # attention reads consecutive slots in place
        self._runs.clear()
        for slot in self._free:
            del self._children[self._edges[slot]]
