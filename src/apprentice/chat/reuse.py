"""Telling what a prompt has in common with the one before, so that work on it is done once.

Python's equality is not enough for that. It takes 1 for 1.0 and for True, and overlooks the order
of a call's arguments, all of which a template shows.
"""

from __future__ import annotations

import marshal
import pickle
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, count
from operator import is_not
from typing import Any

from apprentice.episode import shared_length

_loaded_once = lru_cache(maxsize=16)(pickle.loads)


def _fingerprint(value: Any) -> object:
    """For anything but plain data, one that equals no other."""
    try:
        return marshal.dumps(value, 2)  # later versions also tell which parts are one object
    except ValueError:
        return object()


def is_same(old: object, new: object) -> bool:
    """Neither may have been changed since it was made. For what may be, see `snapshot`."""
    return old is new or _fingerprint(old) == _fingerprint(new)


def same_start(old: Sequence[object], new: Sequence[object]) -> int:
    """How many of their first items are the same. It is quickest where they are one object."""
    others = compress(count(), map(is_not, old, new))
    return next((n for n in others if not is_same(old[n], new[n])), min(len(old), len(new)))


def equal_start(old: Sequence[object], new: Sequence[object]) -> int:
    """How many of their first items are known to be equal."""
    try:
        return shared_length(old, new)
    except ValueError:  # an array has no plain equality
        return 0


class _Exactly:
    def __init__(self, value: object):
        self._own = _fingerprint(value)

    def __eq__(self, other: object) -> bool:
        return self._own == _fingerprint(other)


def snapshot(message: object) -> object:
    """Something that equals a message for as long as the message reads as it does now."""

    def of(key: object, value: object) -> object:
        if key == "tool_calls" and type(value) is list:
            return [*map(snapshot, value)]
        if value is None or type(value) is str:
            return value
        return snapshot(value) if key == "function" else _Exactly(value)

    if type(message) is not dict:
        return _Exactly(message)
    return {key: of(key, value) for key, value in message.items()}


def shared_copy[T](value: T) -> T:
    """A deep copy that must not be changed, since all who copy the same value may get it."""
    try:
        copy: T = _loaded_once(pickle.dumps(value))
    except (pickle.PickleError, AttributeError, TypeError):
        copy = _with_new_containers(value)
    return copy


def _with_new_containers(value: Any) -> Any:
    """`deepcopy` refuses much of what `pickle` does, such as a read-only mapping."""
    if isinstance(value, Mapping):
        return {key: _with_new_containers(item) for key, item in value.items()}
    return type(value)(map(_with_new_containers, value)) if type(value) in (list, tuple) else value


@dataclass(frozen=True)
class Mapped:
    """A function's result for each item."""

    items: Sequence[Any] = ()
    results: Sequence[Any] = ()

    def updated(self, items: Sequence[Any], function: Callable[[Any], Any]) -> Mapped:
        kept = same_start(self.items, items)
        return Mapped([*items], [*self.results[:kept], *map(function, items[kept:])])

    def copied(self, items: Sequence[Any]) -> Mapped:
        """For results that are copies to hand out. One that was changed since is made again."""
        intact = self.items[: equal_start(self.items, self.results)]
        return Mapped(intact, self.results).updated(items, deepcopy)
