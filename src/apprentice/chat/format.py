"""How one model is spoken to: its template, and the reader that fits it."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from apprentice.chat.messages import Parsed, Schemas, ToolCall, assistant_message, call_id
from apprentice.chat.rendering import Renderer
from apprentice.chat.syntaxes import SYNTAXES, Syntax, checked_call, compact
from apprentice.chat.template import ANSWER, CALL, CALLING, QUESTION, TOOL, Template
from apprentice.chat.xml_calls import retyped
from apprentice.episode import Message
from apprentice.errors import UserError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)


class ChatFormat:
    def __init__(self, template: Template, syntax: Syntax | None):
        """With no `syntax`, Transformers reads replies by the tokenizer's response template."""
        self.template, self.syntax = template, syntax

    @classmethod
    def of(
        cls,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Iterable[int] = (),
        thinking: bool | None = None,
    ) -> ChatFormat:
        """The model's own tool format if we can read back what it writes, or else ours."""
        try:
            template = Template.of(tokenizer, stop_ids, thinking)
        except TemplateError as error:
            raise UserError(f"The model's chat template fails: {first_line(error)}") from None
        if template.shows_tools:
            declared = [None] if getattr(tokenizer, "response_template", None) else []
            for syntax in [*SYNTAXES, *declared]:
                if (chat := cls(template, syntax))._reads_its_own_calls():
                    return chat
            log.warning(
                "The tokenizer has no response_template for its tool calls, "
                "so the built-in tool format is used."
            )
        chat = cls(template.with_compact_tools(), compact)
        if not chat._reads_its_own_calls():
            raise UserError(
                "Replies in this model's chat format cannot be read. "
                "Save its tokenizer with a response_template, or with another chat_template."
            )
        return chat

    @cached_property
    def renderer(self) -> Renderer | None:
        return Renderer.of(self.template)

    def body(self, action_ids: list[int]) -> list[int]:
        """A reply without its stop token."""
        stopped = action_ids and action_ids[-1] in self.template.stop_ids
        return action_ids[:-1] if stopped else action_ids

    def parse(
        self, prompt_ids: list[int], action_ids: list[int], tools: Schemas = (), first_call: int = 0
    ) -> Parsed:
        raw = self.template.decode(self.body(action_ids))
        thought, spoken = self._split_reasoning(prompt_ids, raw)
        extra: Message = {}
        if self.syntax is None:
            text, calls, extra = self._parse_by_response_template(prompt_ids, action_ids, tools)
            thought, spoken = "", raw
        else:
            text, calls = self.syntax(spoken, tools) if tools else (spoken, [])
            if "</think>" in thought and self.template.shows_reasoning:
                reasoning = thought.partition("</think>")[0].lstrip().removeprefix("<think>")
                thought, extra = "", {"reasoning_content": reasoning.strip("\n")}
        calls = [replace(c, id=c.id or call_id(first_call + n)) for n, c in enumerate(calls)]
        if any(call.error for call in calls):
            # No template can render a broken call, and the model should see what it wrote.
            return Parsed(text, calls, assistant_message(thought + spoken) | extra)
        return Parsed(text, calls, assistant_message(thought + text, calls) | extra)

    def _split_reasoning(self, prompt_ids: list[int], raw: str) -> tuple[str, str]:
        opened = self.template.opens_reasoning(prompt_ids)
        if not opened and not raw.lstrip().startswith("<think>"):
            return "", raw
        spoken = raw.partition("</think>")[2].lstrip()
        return raw[: len(raw) - len(spoken)], spoken

    def _parse_by_response_template(
        self, prompt_ids: list[int], action_ids: list[int], tools: Schemas
    ) -> tuple[str, list[ToolCall], Message]:
        tokenizer: Any = self.template.tokenizer
        try:
            message = tokenizer.parse_response(action_ids, prefix=prompt_ids, tools=list(tools))
        except (ValueError, TypeError, KeyError, RecursionError):
            return "", [ToolCall("", error="malformed tool call")], {}
        given = (call.get("function") for call in message.get("tool_calls") or [])
        functions = (function if isinstance(function, dict) else {} for function in given)
        calls = [retyped(checked_call(f.get("name"), f.get("arguments")), tools) for f in functions]
        extra = {key: message[key] for key in ("reasoning_content", "thinking") if key in message}
        return message.get("content") or "", calls, extra

    def _reads_its_own_calls(self) -> bool:
        prompt = self.template.encode([QUESTION], [TOOL])
        replies = (self.template.encode_reply(message, [TOOL]) for message in (CALLING, ANSWER))
        call, answer = (self.parse(prompt, ids, [TOOL]) for ids in replies)
        return call.calls == [CALL] and answer.text.strip() == ANSWER["content"]
