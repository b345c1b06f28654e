"""From messages to a prompt that fits, and from a reply back to a message."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import cast

from apprentice.chat.encoding import Encoder
from apprentice.chat.format import ChatFormat
from apprentice.chat.length import excess, size_of_news
from apprentice.chat.messages import NOTE, Parsed, Schemas, ToolSchema, shorten
from apprentice.chat.normalising import Normalizer
from apprentice.chat.parts import BadMessage
from apprentice.chat.prompts import Prompts
from apprentice.chat.reuse import shared_copy
from apprentice.chat.screen import Screen
from apprentice.chat.syntaxes import with_arguments_as_objects
from apprentice.chat.template import Template
from apprentice.episode import Message

SHORTEST_RESULT = 64
"""In characters. Shortening a tool result further would leave nothing to read."""
_MOST_CHARACTERS_A_TOKEN = 16


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    """As the model reads them."""
    tools: list[ToolSchema]
    ids: list[int]
    """Empty if they do not fit."""
    tokens: int


class Conversation:
    """One episode's view of a chat format. Work on a prompt is limited to what is new in it."""

    def __init__(self, chat: ChatFormat, screen: Screen | None = None):
        """`screen` takes secrets out of what the model reads, which the run folder keeps."""
        self.chat, self.screen = chat, screen or Screen()
        self.normalized, self.prompts = Normalizer(), Prompts()
        self._encoder, self._calls = Encoder(chat), 0
        self._fitted: tuple[list[Message], Schemas] = [], []

    def size_of_news(self, messages: list[Message], tools: Schemas) -> int:
        """In bytes, of what follows the last prompt that fitted whole."""
        return size_of_news(messages, tools, *self._fitted)

    def whole(self, messages: Sequence[Message], tools: Schemas, limit: int) -> Prompt:
        """The prompt, with nothing shortened."""
        return self._measured(*self._admitted(messages, tools), limit)

    def fit(self, messages: Sequence[Message], tools: Schemas, limit: int) -> Prompt:
        """The prompt, with its longest tool results shortened as far as `limit` ids demands."""
        given, offered = self._admitted(messages, tools)
        longest = _MOST_CHARACTERS_A_TOKEN * limit  # more is not worth encoding
        prompt = None
        if max(map(len, map(itemgetter("content"), given))) <= longest:
            prompt = self._measured(given, offered, limit)
        if prompt and prompt.ids:
            self._fitted = given, offered
            return prompt
        results = {place: m["content"] for place, m in enumerate(given) if m["role"] == "tool"}
        lengths = {place: min(len(text), longest) for place, text in results.items()}

        def after(cuts: list[tuple[int, int]]) -> Prompt:
            shown = list(given)
            for place, length in (lengths | dict(cuts)).items():
                text = results[place]
                # Saying that a result is shortened can take more room than it saves.
                shown[place] = given[place] | {"content": min(text, shorten(text, length), key=len)}
            return self._measured(shown, offered, limit)

        if (prompt := prompt or after([])).ids or not (cuts := _cuts(lengths)):
            return prompt
        if not (prompt := after(cuts)).ids:
            return prompt
        needed = bisect_left(range(len(cuts)), True, 1, key=lambda n: bool(after(cuts[:n]).ids))
        return after(cuts[:needed])

    def read(self, prompt_ids: list[int], action_ids: list[int], tools: Schemas = ()) -> Parsed:
        """Parse a reply, and remember its ids for later prompts."""
        template = self.chat.template
        start = len(prompt_ids)
        while start and prompt_ids[start - 1] not in template.stop_ids:
            start -= 1
        turn = prompt_ids[start:] + self.chat.body(action_ids)
        if action_ids and len(turn) > len(prompt_ids) - start:
            text = template.decode(turn)
            for spelling in {text, with_arguments_as_objects(text)}:
                self._encoder.remember(spelling, self.prompts.add(prompt_ids), turn)
        parsed = self.chat.parse(prompt_ids, action_ids, tools, self._calls)
        self._calls += len(parsed.calls)
        return parsed

    def _admitted(
        self, messages: Sequence[Message], tools: Schemas
    ) -> tuple[list[Message], list[ToolSchema]]:
        if not (messages := self.normalized(messages)):
            raise BadMessage("A prompt needs at least one message.")
        return self.screen.without_secrets(messages, shared_copy([*tools]))

    def _measured(self, messages: list[Message], tools: list[ToolSchema], limit: int) -> Prompt:
        shown, template = [*map(_with_note_shown, messages)], self.chat.template
        arranged, last = _arranged(template, shown), self._encoder.rendering
        news = size_of_news(arranged, tools, last.messages.items, last.tools.items)
        if tokens := excess(template, arranged, tools, limit, news):
            return Prompt(shown, tools, [], tokens)
        ids = self._encoder.encode(arranged, tools)
        return Prompt(shown, tools, ids if len(ids) <= limit else [], len(ids))


class Untokenized(Conversation):
    """For a hosted model, whose server builds the prompt and reads the reply."""

    def __init__(self, screen: Screen):
        super().__init__(cast(ChatFormat, None), screen)

    def _measured(self, messages: list[Message], tools: list[ToolSchema], limit: int) -> Prompt:
        return Prompt([*map(_with_note_shown, messages)], tools, [0], 1)  # it always fits


def _cuts(lengths: dict[int, int]) -> list[tuple[int, int]]:
    """Places with their new lengths, in order. Each takes a third off the longest result."""
    cuts = []
    for place, length in lengths.items():
        while length > SHORTEST_RESULT:
            cuts.append((-length, place, length := max(SHORTEST_RESULT, length * 2 // 3)))
    return [(place, length) for _, place, length in sorted(cuts)]


def _with_note_shown(message: Message) -> Message:
    if NOTE not in message:
        return message
    shown = dict(message)
    shown["content"] += shown.pop(NOTE)
    return shown


def _arranged(template: Template, messages: Sequence[Message]) -> list[Message]:
    """The messages in an order and in roles that the template shows."""
    turns = list(messages)
    if not template.shows_results_without_calls:
        turns = _results_without_calls_as_user_turns(turns)
    roles = [turn["role"] for turn in turns]
    if "system" in roles[1:] and not template.shows_later_system:
        turns = _with_one_system_message(turns)
    if "system" in roles and not (
        template.shows_system if "user" in roles else template.shows_system_alone
    ):
        turns = _system_as_user_turn(turns)
    return turns


def _results_without_calls_as_user_turns(messages: list[Message]) -> list[Message]:
    """Strict templates refuse a result unless a well-formed call stands before it."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result and not (turns and turns[-1].get("tool_calls")):
            turns.append({"role": "user", "content": "\n".join(m["content"] for m in run)})
        else:
            turns += run
    return turns


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    rules = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
    turns: list[Message] = [{"role": "system", "content": rules}]
    others = (message for message in messages if message["role"] != "system")
    for role, run in groupby(others, key=lambda message: message["role"]):
        if role == "user":  # strict templates refuse two in a row, which a gap may have left
            turns.append({"role": role, "content": "\n\n".join(m["content"] for m in run)})
        else:
            turns += run
    return turns


def _system_as_user_turn(messages: list[Message]) -> list[Message]:
    system, *turns = _with_one_system_message(messages)
    if turns and turns[0]["role"] == "user":
        system["content"] += f"\n\n{turns.pop(0)['content']}"
    return [system | {"role": "user"}, *turns]
