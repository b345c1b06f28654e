"""The vectors of one kind of entry in one stream, laid out for a single product."""

import numpy as np
from numpy.typing import NDArray

from apprentice.models.encoder import Vectors

_LABELS = [(name, np.int64) for name in ("id", "scope", "position", "audience")]
_UNKNOWN, _REMOVED = -1, -2


class Shelf:
    def __init__(self, width: int):
        self._vectors = np.zeros((0, width), np.float32)
        self._labels = np.zeros(0, _LABELS)
        self._rows: dict[int, int] = {}
        self._names: dict[str, int] = {}

    def put(self, entry_id: int, scope: str, position: int, audience: str, vector: Vectors) -> None:
        row = self._rows.setdefault(entry_id, len(self._rows))
        if row == len(self._labels):  # doubling keeps adding linear in the entries
            self._labels = np.resize(self._labels, max(16, 2 * row))
            self._vectors = np.resize(self._vectors, (len(self._labels), len(vector)))
        self._labels[row] = entry_id, self._number(scope), position, self._number(audience)
        self._vectors[row] = vector

    def remove(self, entry_id: int) -> None:
        self._labels["audience"][self._rows[entry_id]] = _REMOVED

    def cosines(self, vectors: Vectors) -> Vectors:
        """A row for each vector. Many at once cost little more than one."""
        cosines: Vectors = vectors @ self._vectors[: len(self._rows)].T
        return cosines

    def matches(
        self, cosines: Vectors, above: float, scope: str | None, before: float, audience: str
    ) -> tuple[NDArray[np.int64], Vectors]:
        """The ids and cosines of an audience's entries that are alike, in scope and early."""
        labels = self._labels[: len(cosines)]
        fits = (cosines > above) & (labels["audience"] == self._names.get(audience, _UNKNOWN))
        if scope is not None:
            fits &= labels["scope"] == self._names.get(scope, _UNKNOWN)
        rows = np.flatnonzero(fits & (labels["position"] < before))
        return labels["id"][rows], cosines[rows]

    def _number(self, name: str) -> int:
        return self._names.setdefault(name, len(self._names))
