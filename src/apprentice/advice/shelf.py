"""The vectors of one kind of entry in one stream, laid out for a single product."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from apprentice.encoder import Vectors


class Shelf:
    def __init__(self, width: int):
        self._size = 0
        self._vectors = np.zeros((0, width), np.float32)
        self._labels = np.zeros(0, [("id", np.int64), ("scope", np.int64), ("position", np.int64)])
        self._rows: dict[int, int] = {}
        self._scopes: dict[str, int] = {}

    def put(self, entry_id: int, scope: str, position: int, vector: Vectors) -> None:
        row = self._rows.setdefault(entry_id, self._size)
        self._size = len(self._rows)
        if row == len(self._labels):  # doubling keeps adding linear in the entries
            self._labels = np.resize(self._labels, max(16, 2 * row))
            self._vectors = np.resize(self._vectors, (len(self._labels), len(vector)))
        self._labels[row] = entry_id, self._scopes.setdefault(scope, len(self._scopes)), position
        self._vectors[row] = vector

    def cosines(self, vectors: Vectors) -> Vectors:
        """A row for each vector. Many at once cost little more than one."""
        return vectors @ self._vectors[: self._size].T

    def matches(
        self, cosines: Vectors, above: float, scope: str | None, before: int | None = None
    ) -> tuple[NDArray[np.int64], Vectors]:
        """The ids and cosines of the entries that are alike enough, in scope and early enough."""
        labels, fits = self._labels[: len(cosines)], cosines > above
        if scope is not None:
            fits &= labels["scope"] == self._scopes.get(scope, -1)
        if before is not None:
            fits &= labels["position"] < before
        rows = np.flatnonzero(fits)
        return labels["id"][rows], cosines[rows]
