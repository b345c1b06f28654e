"""Indexes that rank passages for a query."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from apprentice.errors import UserError
from apprentice.rewards import normalize

_CANDIDATES = 30
_TITLE_BONUS = 1.5


class Passage(NamedTuple):
    title: str
    text: str

    @property
    def name(self) -> str:
        """The title as running text would give it: "Mercury" for "Mercury (planet)"."""
        return re.sub(r"\s*\([^()]*\)$", "", self.title)

    def is_named_in(self, text: str) -> bool:
        return bool(self.name) and f" {normalize(self.name)} " in f" {normalize(text)} "


class BM25Index:
    def __init__(self, passages: Iterable[Passage]):
        import bm25s

        self.passages = list(passages)
        if not self.passages:
            raise UserError("There are no passages to search.")
        self._bm25 = bm25s.BM25()
        texts = [f"{passage.title} {passage.text}" for passage in self.passages]
        self._bm25.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)

    def rank(self, query: str, count: int) -> list[Passage]:
        """The best matches first. A passage that shares no word with the query is left out."""
        import bm25s

        words = bm25s.tokenize(query, return_ids=False, show_progress=False)[0]
        if not words:
            return []
        scores = self._bm25.get_scores(words)
        size = min(len(scores), count + _CANDIDATES)
        best = np.argpartition(-scores, size - 1)[:size]

        def score(index: int) -> float:
            # BM25 alone often puts a page that mentions a name above the page about it.
            named = self.passages[index].is_named_in(query)
            return float(scores[index]) * (_TITLE_BONUS if named else 1.0)

        ranked = sorted((i for i in best if scores[i] > 0), key=lambda i: (-score(i), i))
        return [self.passages[index] for index in ranked[:count]]
