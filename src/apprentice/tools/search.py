"""The search tool."""

from __future__ import annotations

from apprentice.tools.documents import Passage
from apprentice.tools.indexes import Index


class Searcher:
    """One episode's searches: give `searcher.search` to the agent as a tool.

    A passage is shown only once, so searching again always brings something new.
    """

    def __init__(self, index: Index, passages: int = 3, words: int = 200):
        self.index = index
        self.passages = passages
        self.words = words
        self.shown: list[Passage] = []

    def find(self, query: str) -> list[Passage]:
        """What `search` would show next."""
        ranked = self.index.rank(query, self.passages + len(self.shown))
        return [passage for passage in ranked if passage not in self.shown][: self.passages]

    def search(self, query: str) -> str:
        """Search the documents."""
        found = self.find(query)
        self.shown += found
        return "\n".join(map(self._excerpt, found)) or "Nothing found."

    def _excerpt(self, passage: Passage) -> str:
        words = passage.text.split()
        text = " ".join(words[: self.words]) + ("..." if len(words) > self.words else "")
        return f"{passage.title}: {text}" if passage.title else text
