"""A prompt as text and as ids, at a cost that follows what is new in it."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from apprentice.chat.compat import Internals
from apprentice.chat.loops import Passes, ResumingTemplate
from apprentice.chat.messages import Schemas
from apprentice.chat.reuse import Mapped
from apprentice.chat.template import ANSWER, CALLING, QUESTION, RESULT, TOOL, Template
from apprentice.episode import Message

log = logging.getLogger(__name__)

_NO_NORMALIZERS = "Sequence(normalizers=[])"

Runs = list[tuple[list[int], str | None]]
"""Ids, cut into turns and what stands between them. A turn has its text, and stop tokens None."""


@dataclass(frozen=True)
class Rendering:
    """Messages and tools, each with the form that the template gets, and the text of them all."""

    messages: Mapped = field(default_factory=Mapped)
    tools: Mapped = field(default_factory=Mapped)
    passes: Passes = field(default_factory=dict)
    text: str = ""


class Renderer:
    """It gives the ids of `Template.encode` piece by piece, and each piece can be encoded alone."""

    def __init__(self, template: Template):
        self._template, self._internals = template, Internals(template.tokenizer, template.source)
        self._jinja = ResumingTemplate(self._internals.environment, template.source)
        self._variables: dict[str, Any] = {"documents": None, "add_generation_prompt": True}
        self._variables |= template.tokenizer.special_tokens_map
        self._opening = Rendering()
        cuts = _clean_cuts(template)
        self.longest_cut = max(map(len, cuts), default=0)
        any_cut = "|".join(map(re.escape, cuts)) or "(?!)"
        self._cut = re.compile(f"(?<!{self._internals.mark})(?={any_cut})")
        self.shared_runs = lru_cache(maxsize=32)(self.runs)
        """For first prompts, much of which is the same in every episode."""

    @classmethod
    def of(cls, template: Template) -> Renderer | None:
        """None if the tokenizer, or this version of Transformers, has other ways than we know."""
        spelt = template.decode(sorted(template.stop_ids))
        reply = ANSWER | {"reasoning": spelt, "name": None}
        messages = [QUESTION, reply, QUESTION | {"content": spelt}, CALLING, RESULT]
        try:
            renderer = cls(template)
            pieces = renderer.pieces(renderer.render(messages, [TOOL], None).text)
            ids = [token for piece in pieces for run, _ in renderer.runs(piece) for token in run]
            if ids == template.encode(messages, [TOOL]):
                return renderer
        except (AttributeError, TypeError, ValueError, TemplateError) as error:
            log.debug("Prompts are encoded whole: %r", error)
        return None

    def render(
        self, messages: Sequence[Message], tools: Schemas, earlier: Rendering | None
    ) -> Rendering:
        """With no `earlier` rendering, it starts from the latest first prompt of any episode."""
        known = earlier or self._opening
        said = known.messages.updated(messages, self._internals.message)
        offered = known.tools.updated(tools, self._internals.data)
        given = {"messages": said.results, "tools": offered.results or None}
        text, passes = self._jinja.render(known.passes, self._variables | given)
        rendering = Rendering(said, offered, passes, text)
        self._opening = self._opening if earlier else rendering
        return rendering

    def pieces(self, text: str) -> list[str]:
        """Each but the first begins with a stop token."""
        return [piece for piece in self._cut.split(text) if piece]

    def runs(self, piece: str) -> Runs:
        template = self._template
        if not self._internals.has_marks(piece):
            return runs_of(template, template.encode_text(piece))
        marked = template.tokenizer(piece, add_special_tokens=False, sanitize_control_tokens=True)
        return runs_of(template, marked["input_ids"])


def runs_of(template: Template, ids: list[int]) -> Runs:
    runs = (([*run], is_stop) for is_stop, run in groupby(ids, template.stop_ids.__contains__))
    return [(run, None if is_stop else template.decode(run)) for run, is_stop in runs]


def _clean_cuts(template: Template) -> list[str]:
    """The stop tokens before which a text can be cut with no effect on its ids.

    A tokenizer first cuts a text at its added tokens, and then encodes each part alone.
    """
    tokenizer: Any = template.tokenizer
    if not tokenizer.is_fast:
        return []
    added = tokenizer.added_tokens_decoder
    normalizes = str(tokenizer.backend_tokenizer.normalizer) not in ("None", _NO_NORMALIZERS)

    def is_clean(number: int) -> bool:
        token, text = added[number], added[number].content
        starts = tuple(text[:length] for length in range(1, len(text)))
        is_entangled = any(
            other.content.endswith(starts) or (text in other.content and own != number)
            for own, other in added.items()
        )
        looks_back = token.lstrip or token.single_word or (token.normalized and normalizes)
        is_found = template.encode_text(text) == [number]
        return is_found and not (is_entangled or looks_back or re.match(r"[\w\s]", text))

    return [added[n].content for n in sorted(template.stop_ids) if n in added and is_clean(n)]
