"""The ids of an episode's prompts, in which the model's earlier replies keep their sampled ids.

The template alone decides the text of a prompt. That text is cut into turns at stop tokens, and a
turn that reads exactly as one the model sampled gets the sampled ids back. A turn that the template
or the agent rewrote is encoded afresh, and so becomes a branch of the token tree.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import Schemas
from apprentice.chat.rendering import Rendering, Runs, runs_of
from apprentice.episode import Message, SharedIds, shared_length


class _Piece(NamedTuple):
    text: str
    runs: Runs
    characters_before: int
    ids_before: int
    unsettled_before: int


_CHARACTERS, _UNSETTLED = attrgetter("characters_before"), attrgetter("unsettled_before")


@dataclass(frozen=True)
class _Encoded:
    """It is replaced whole, since prompts are encoded on several threads and may fail."""

    rendering: Rendering | None = None
    pieces: list[_Piece] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)
    """The turns that were not sampled at their place. A later reply may give them other ids."""
    spellings: int = 0
    """How many had been sampled."""


class Encoder:
    def __init__(self, chat: ChatFormat):
        self._chat, self._last = chat, _Encoded()
        self._sampled: defaultdict[str, list[tuple[SharedIds, list[int]]]] = defaultdict(list)
        self._spellings: list[str] = []

    @property
    def rendering(self) -> Rendering:
        """Of the last prompt."""
        return self._last.rendering or Rendering()

    def remember(self, spelling: str, prompt: SharedIds, turn: list[int]) -> None:
        self._sampled[spelling].append((prompt, turn))
        self._spellings.append(spelling)

    def encode(self, messages: Sequence[Message], tools: Schemas) -> list[int]:
        """Only what differs from the last prompt. The arguments must not be changed afterwards."""
        template, renderer, last = self._chat.template, self._chat.renderer, self._last
        if not renderer:
            self._append(
                runs_of(template, template.encode(messages, tools)), ids := list[int](), []
            )
            return ids
        spellings, rendering = (
            len(self._spellings),
            renderer.render(messages, tools, last.rendering),
        )
        same = shared_length(last.rendering.text, rendering.text) if last.rendering else 0
        # The token that ends a piece must stand whole in the text that is the same.
        kept = bisect_right(last.pieces, same - renderer.longest_cut, key=_CHARACTERS) - 1
        for spelling in self._spellings[last.spellings :]:
            if spelling in last.unsettled:
                place = last.unsettled.index(spelling)
                kept = min(kept, bisect_right(last.pieces, place, key=_UNSETTLED) - 1)
        start = last.pieces[kept] if (kept := max(kept, 0)) else _Piece("", [], 0, 0, 0)
        pieces, ids = last.pieces[:kept], last.ids[: start.ids_before]
        characters, unsettled = start.characters_before, last.unsettled[: start.unsettled_before]
        known = {piece.text: piece.runs for piece in last.pieces[kept:]}
        for text in renderer.pieces(rendering.text[characters:]):
            runs = known.get(text) or (renderer.runs if known else renderer.shared_runs)(text)
            pieces.append(_Piece(text, runs, characters, len(ids), len(unsettled)))
            self._append(runs, ids, unsettled)
            characters += len(text)
        self._last = _Encoded(rendering, pieces, ids, unsettled, spellings)
        return [*ids]

    def _append(self, runs: Runs, ids: list[int], unsettled: list[str]) -> None:
        for run, text in runs:
            candidates = self._sampled.get(text, []) if text is not None else []
            # Equal text can have been sampled as different ids: take the reply given at this place.
            long = (c for c in candidates if c[0].kept + len(c[0].own) >= len(ids))
            in_place = next((turn for p, turn in long if p.whole()[: len(ids)] == ids), None)
            if text is not None and not in_place:
                unsettled.append(text)
            ids += in_place or (candidates[-1][1] if candidates else run)
