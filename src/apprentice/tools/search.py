"""The search tool."""

from dataclasses import dataclass, field

from apprentice.agents.tool import read_only
from apprentice.tools.documents import Passage
from apprentice.tools.indexes import Index
from apprentice.tools.words import cut

_LINK_CANDIDATES = 100


@dataclass(eq=False)
class Searcher:
    """One episode's searches: give `searcher.search` to the agent as a tool.

    A passage is shown only once, so searching again always brings something new. With
    `follow_links`, later searches put first the matches that an earlier result or the query names.
    If they are `numbered`, passages begin with [1], [2] and so on, for an answer to cite.
    """

    index: Index
    passages: int = 3
    words: int = 200
    follow_links: bool = False
    numbered: bool = False
    shown: list[Passage] = field(default_factory=list, init=False)

    def find(self, query: str) -> list[Passage]:
        """What `search` would show next."""
        follows = self.follow_links and self.shown
        count = self.passages + len(self.shown) + (_LINK_CANDIDATES if follows else 0)
        ranked = [passage for passage in self.index.rank(query, count) if passage not in self.shown]
        if follows:
            read = " ".join([query, *map(self._opening, self.shown)])
            ranked.sort(key=lambda passage: not passage.is_named_in(read))
        return ranked[: self.passages]

    @read_only
    def search(self, query: str) -> str:
        """Search the documents."""
        found = self.find(query)
        self.shown += found
        return "\n".join(map(self._excerpt, found)) or "Nothing found."

    def _opening(self, passage: Passage) -> str:
        parts = cut(passage.text, self.words)
        return next(parts, "") + ("..." if next(parts, None) else "")

    def _excerpt(self, passage: Passage) -> str:
        text = self._opening(passage)
        number = f"[{self.shown.index(passage) + 1}] " if self.numbered else ""
        return number + (f"{passage.title}: {text}" if passage.title else text)
