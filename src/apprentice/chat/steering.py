"""What a caller may demand of a reply, in ways that leave training exact.

A stop string only ends the sampling. A forced call's first tokens become part of the prompt, so
every token that is trained was still drawn from the model's own distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from apprentice.chat.format import ChatFormat
from apprentice.chat.json_schema import parameters_of
from apprentice.chat.messages import Schemas, ToolCall, assistant_message
from apprentice.episode import shared_length

_LONGEST_CALL_MARKER = 16


@dataclass(frozen=True)
class Steering:
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    must_call: Sequence[str] = ()
    """The reply calls a tool: the one that is named, or with several names, any."""
    checks_calls: bool = True
    """An HTTP client checks them itself, and a pattern in its schema could stall other callers."""

    def opening(self, chat: ChatFormat, tools: Schemas) -> list[int]:
        """The ids that every reply of the demanded kind begins with."""
        if not self.must_call:
            return []
        calls = [ToolCall("alpha"), ToolCall("zeta")]
        if len(self.must_call) == 1:
            (name,) = self.must_call
            other = {"zeta": 1} if (parameters_of(name, tools) or {}).get("required") else {}
            calls = [ToolCall(name, {"alpha": 1}), ToolCall(name, other)]
        one, two = (chat.template.encode_reply(assistant_message("", [c]), tools) for c in calls)
        return one[: shared_length(one, two)]

    def stops(self, chat: ChatFormat, ids: list[int]) -> bool:
        """Whether the last token completed a stop string."""
        if not self.stop:
            return False
        tail = chat.template.decode(ids[-max(len(stop.encode()) for stop in self.stop) - 1 :])
        return any(stop in tail for stop in self.stop)

    def before_stop(self, chat: ChatFormat, ids: list[int]) -> list[int]:
        """The reply up to its first stop string, in the sampled ids as far as they reach."""
        decode = chat.template.decode
        text = decode(chat.body(ids)) if self.stop else ""
        if not (places := [text.index(stop) for stop in self.stop if stop in text]):
            return ids
        text = text[: min(places)]
        while not text.startswith(decode(ids)):
            ids = ids[:-1]
        rest = text[len(decode(ids)) :]
        return [*ids, *chat.template.encode_text(rest)]

    def settled_text(
        self, chat: ChatFormat, prompt_ids: list[int], ids: list[int], tools: Schemas
    ) -> str:
        """The start of an unfinished reply's content that no later token can change."""
        raw = chat.template.decode(ids)
        opened = "<think>".startswith(raw.lstrip()[:7]) or chat.template.opens_reasoning(prompt_ids)
        if chat.syntax is None or self.must_call or (opened and "</think>" not in raw):
            return ""
        parsed = chat.parse(prompt_ids, ids, tools)
        held = max([_LONGEST_CALL_MARKER * bool(tools), *map(len, self.stop)])
        content: str = "" if parsed.calls else parsed.message["content"].rstrip("\ufffd")
        return content[: max(0, len(content) - held)]
