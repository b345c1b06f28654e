"""Telling that a prompt is too long, at a cost that does not grow with the excess."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from jinja2 import TemplateError

from apprentice.chat.messages import Schemas
from apprentice.chat.reuse import same_start
from apprentice.chat.template import ANSWER, CALLING, QUESTION, RESULT, Template
from apprentice.episode import Message

SMALL = 20_000
"""So many bytes, or characters, are encoded in milliseconds."""
_USUAL_BYTES_A_TOKEN = 5
_MESSAGES_A_BLOCK = 1000


class AtLeast(int):
    """A number of tokens at which counting stopped."""

    def __str__(self) -> str:
        return f"at least {int(self)}"


def size_of(messages: Sequence[object], tools: Schemas) -> int:
    """In bytes, wherever they stand. A character of three bytes may take three tokens."""
    return len(repr((messages, tools)).encode())


def size_of_news(
    messages: Sequence[Message], tools: Schemas, known: Sequence[Message], known_tools: Schemas
) -> int:
    """The size of what follows the known messages and tools."""
    return size_of(messages[same_start(known, messages) :], tools[same_start(known_tools, tools) :])


def excess(
    template: Template, messages: Sequence[Message], tools: Schemas, limit: int, news: int
) -> AtLeast | None:
    """A length above `limit` that the prompt is sure to have. None if it is worth encoding.

    `news` is the size of what has not been encoded yet.
    Rendered text is measured, since a template may leave out much, such as old reasoning.
    """
    if news <= max(SMALL, _USUAL_BYTES_A_TOKEN * limit):
        return None
    tokens = 0
    for text, added in _rendered_in_blocks(template, messages, tools):
        tokens += max(0, _fewest_tokens(template, text, limit - tokens + added) - added)
        if tokens > limit:
            return AtLeast(tokens)
    return None


def _fewest_tokens(template: Template, text: str, enough: int) -> int:
    # Some tokenizers swallow any amount of white space.
    characters = len(text) - sum(map(text.count, " \t\r\n"))
    if (tokens := characters // template.longest_token) > enough:
        return tokens
    # One token can hold over a hundred characters, so a long context needs a closer count.
    tokens = 0
    for start in range(0, len(text), SMALL):
        ids = template.encode_text(text[start : start + SMALL])
        tokens += max(0, len(ids) - template.longest_token)  # the cut may have shattered one
        if tokens > enough:
            break
    return tokens


def _rendered_in_blocks(
    template: Template, messages: Sequence[Message], tools: Schemas
) -> Iterator[tuple[str, int]]:
    """Each text, and the most tokens that making a conversation of its block has added.

    Many templates take a time that grows with the square of the number of messages.
    """
    if len(messages) <= _MESSAGES_A_BLOCK:
        yield template.render(messages, tools), 0
        return
    added = len(template.encode([QUESTION, CALLING, RESULT, ANSWER, QUESTION]))
    for start in range(0, len(messages), _MESSAGES_A_BLOCK):
        block = messages[start : start + _MESSAGES_A_BLOCK]
        before = {"assistant": [QUESTION], "tool": [QUESTION, CALLING]}.get(block[0]["role"], [])
        # Templates drop the reasoning that stands before the last question.
        after = {"user": [], "tool": [ANSWER, QUESTION]}.get(block[-1]["role"], [QUESTION])
        with suppress(TemplateError):  # only its refusal of the whole prompt counts
            yield template.render([*before, *block, *after], () if start else tools), added
