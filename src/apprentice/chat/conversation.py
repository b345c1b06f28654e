"""Prompts in which the model's earlier replies keep the ids that it sampled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import NOTE, Parsed, ToolSchema, shorten
from apprentice.episode import Message
from apprentice.redaction import redacted

SHORTEST_RESULT = 64
"""In characters. Shortening a tool result further would leave nothing to read."""
_MOST_CHARACTERS_A_TOKEN = 16


class Conversation:
    """One episode's view of a chat format.

    The template alone decides the text of a prompt. That text is cut into turns at stop tokens,
    and a turn that reads exactly as one the model sampled gets the sampled ids back. A turn that
    the template or the agent rewrote is encoded afresh, and so becomes a branch of the token tree.
    """

    def __init__(self, chat: ChatFormat, secrets: Sequence[str] = ()):
        """`secrets` are taken out of what the model reads, which the run folder keeps."""
        self.chat, self.secrets = chat, secrets
        self._sampled: defaultdict[str, list[tuple[list[int], list[int]]]] = defaultdict(list)
        self._calls = 0

    def prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> list[int]:
        template = self.chat.template
        if not template.shows_results_without_calls:
            messages = _results_without_calls_as_user_turns(messages)
        ids: list[int] = []
        encoded = template.encode(messages, tools)
        for is_stop, run in groupby(encoded, key=template.stop_ids.__contains__):
            turn = list(run)
            ids += turn if is_stop else self._as_sampled(ids, turn)
        return ids

    def fit(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], limit: int
    ) -> tuple[list[Message], list[int]]:
        """The prompt, with its longest tool results shortened as far as `limit` ids demands."""
        messages = [self._without_secrets(message) for message in messages]
        shown = [_as_shown(message) for message in messages]
        lengths = {i: len(m["content"]) for i, m in enumerate(messages) if m["role"] == "tool"}
        for place, length in lengths.items():
            if length > _MOST_CHARACTERS_A_TOKEN * limit:  # it is not worth encoding
                lengths[place] = _MOST_CHARACTERS_A_TOKEN * limit
                shown[place] = _shortened(messages[place], lengths[place])
        while len(ids := self.prompt(shown, tools)) > limit and lengths:
            longest = max(lengths, key=lengths.__getitem__)
            if lengths[longest] <= SHORTEST_RESULT:
                break
            lengths[longest] = max(SHORTEST_RESULT, lengths[longest] * 2 // 3)
            shown[longest] = _shortened(messages[longest], lengths[longest])
        return shown, ids

    def read(
        self, prompt_ids: list[int], action_ids: list[int], tools: Sequence[ToolSchema] = ()
    ) -> Parsed:
        """Parse a reply, and remember its ids for later prompts."""
        template = self.chat.template
        start = len(prompt_ids)
        while start and prompt_ids[start - 1] not in template.stop_ids:
            start -= 1
        turn = prompt_ids[start:] + self.chat.body(action_ids)
        if action_ids and len(turn) > len(prompt_ids) - start:
            self._sampled[template.decode(turn)].append((prompt_ids, turn))
        parsed = self.chat.parse(prompt_ids, action_ids, tools, self._calls)
        self._calls += len(parsed.calls)
        return parsed

    def _without_secrets(self, message: Message) -> Message:
        if message["role"] == "assistant":  # it must read as it was sampled
            return message
        texts = {
            key: message[key] for key in ("content", NOTE) if isinstance(message.get(key), str)
        }
        return message | {key: redacted(text, self.secrets) for key, text in texts.items()}

    def _as_sampled(self, before: list[int], turn: list[int]) -> list[int]:
        candidates = self._sampled.get(self.chat.template.decode(turn)) if self._sampled else None
        if not candidates:
            return turn
        # Equal text can have been sampled as different ids: take the reply given at this place.
        in_place = (ids for prompt, ids in candidates if prompt[: len(before)] == before)
        return next(in_place, candidates[-1][1])


class Untokenized(Conversation):
    """For a hosted model, whose server builds the prompt and reads the reply."""

    def __init__(self, secrets: Sequence[str] = ()):
        self.secrets = secrets

    def prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> list[int]:
        return [0]  # it always fits


def _shortened(message: Message, length: int) -> Message:
    return _as_shown({**message, "content": shorten(message["content"], length)})


def _as_shown(message: Message) -> Message:
    shown = dict(message)
    if NOTE in shown:
        shown["content"] += shown.pop(NOTE)
    return shown


def _results_without_calls_as_user_turns(messages: Sequence[Message]) -> list[Message]:
    """Strict templates refuse a result unless a well-formed call stands before it."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result and not (turns and turns[-1].get("tool_calls")):
            turns.append({"role": "user", "content": "\n".join(m["content"] for m in run)})
        else:
            turns += run
    return turns
