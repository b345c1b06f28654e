"""Ready tools."""

from apprentice.tools.indexes import BM25Index, Passage
from apprentice.tools.search import Searcher

__all__ = ["BM25Index", "Passage", "Searcher"]
