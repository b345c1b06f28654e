"""A chat template, and what rendering sample conversations shows about it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from typing import TYPE_CHECKING, Any, cast

from jinja2 import TemplateError

from apprentice.chat.messages import Schemas, ToolCall, assistant_message, call_id, tool_schema
from apprentice.episode import Message, shared_length
from apprentice.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

QUESTION: Message = {"role": "user", "content": "sample question"}
SYSTEM: Message = {"role": "system", "content": "sample system"}
ANSWER: Message = {"role": "assistant", "content": "sample answer"}
CALL = ToolCall("sample_tool", {"text": "a b", "count": 7}, id=call_id(0))
CALLING, RESULT = assistant_message("", [CALL]), CALL.result("sample result")
_PROPERTIES = {
    "text": {"type": "string", "description": "text"},
    "count": {"type": "integer", "description": "count"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [*_PROPERTIES]}
TOOL = tool_schema(CALL.name, "sample description", _PARAMETERS)


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8").rstrip()


def _with_flag(name: str, value: bool, source: str) -> str:
    # Written into the template, so that an export renders the same prompts with no arguments.
    return f"{{%- set {name} = {str(value).lower()} -%}}{{{{- '' }}}}{source}"


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str, stop_ids: Iterable[int]):
        self.tokenizer, self.source = tokenizer, source
        self.stop_ids = frozenset(stop_ids) | self._end_of_turn()
        if not self.stop_ids:
            raise UserError("The model has no end-of-sequence token, so its replies cannot end.")

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int], thinking: bool | None
    ) -> Template:
        if tokenizer.chat_template:
            source = tokenizer.get_chat_template(tools=[TOOL])
        else:
            source = _source("plain_turns.jinja")
        if thinking is not None:
            if "enable_thinking" not in source:
                raise UserError("thinking is set, but the model's template has no such switch.")
            source = _with_flag("enable_thinking", thinking, source)
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return cls(tokenizer, source, [*stop_ids, *eos])

    def with_compact_tools(self) -> Template:
        has_system_role = self._shows(SYSTEM["content"], [SYSTEM, QUESTION])
        source = _source("compact_tools.jinja") + "{{- '' }}" + self.source
        source = _with_flag("has_system_role", has_system_role, source)
        return Template(self.tokenizer, source, self.stop_ids)

    def encode(
        self, messages: Sequence[Message], tools: Schemas = (), *, prompt: bool = True
    ) -> list[int]:
        """Control tokens that the messages spell out are encoded as the text that they are."""
        ids = self._apply(messages, tools, prompt, sanitize_control_tokens=True, return_dict=False)
        return cast(list[int], ids)

    def render(self, messages: Sequence[Message], tools: Schemas = ()) -> str:
        """A prompt's text, for measuring. In it, control tokens cannot be told from text."""
        return cast(str, self._apply(messages, tools, True, tokenize=False))

    def encode_text(self, text: str) -> list[int]:
        return cast(list[int], self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return cast(str, self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def opens_reasoning(self, prompt_ids: list[int]) -> bool:
        return self.decode(prompt_ids[-12:]).rstrip().endswith("<think>")

    def encode_reply(self, message: Message, tools: Schemas = ()) -> list[int]:
        """The ids that a model would sample to say `message`, up to its stop token."""
        with suppress(TemplateError, TypeError):  # a template may need them to show a call
            if tools and self._after_question(message, tools) == self._after_question(message, ()):
                tools = ()  # they would take far longer to encode than the reply
        prompt = self.encode([QUESTION], tools)
        whole = self.encode([QUESTION, message], tools, prompt=False)
        shared = shared_length(prompt, whole)
        ids = whole[shared:]
        # A token can straddle the boundary, such as "\n\n" after a prompt that ends in "\n".
        written, first = self.decode(prompt[shared:]), self.decode(ids[:1])
        if written and first.startswith(written):
            ids[:1] = self.encode_text(first[len(written) :])
        if self.opens_reasoning(prompt) and "</think>" not in self.decode(ids):
            ids[:0] = self.encode_text("</think>\n\n")
        for position, token in enumerate(ids):
            if token in self.stop_ids:
                return ids[: position + 1]
        # Some templates end a reply with the token that opens the next turn.
        following = RESULT if message.get("tool_calls") else QUESTION
        later = self.encode([QUESTION, message, following], tools)[shared:]
        return [*ids, next((t for t in later if t in self.stop_ids), min(self.stop_ids))]

    @cached_property
    def shows_tools(self) -> bool:
        texts = (TOOL["function"]["description"], CALL.arguments["text"], RESULT["content"])
        return all(self._shows(text, [QUESTION, CALLING, RESULT], [TOOL]) for text in texts)

    @cached_property
    def shows_reasoning(self) -> bool:
        reply = {**ANSWER, "reasoning_content": "sample reasoning"}
        return self._shows("sample reasoning", [QUESTION, reply], prompt=False)

    @cached_property
    def shows_results_without_calls(self) -> bool:
        messages = [QUESTION, ANSWER, RESULT, ANSWER, QUESTION]
        return self._shows(RESULT["content"], messages, [TOOL])

    @cached_property
    def shows_system(self) -> bool:
        return self._shows_every([SYSTEM, QUESTION])

    @cached_property
    def shows_system_alone(self) -> bool:
        return self._shows_every([SYSTEM])

    @cached_property
    def shows_later_system(self) -> bool:
        second, third = (SYSTEM | {"content": f"{n} rule"} for n in ("second", "third"))
        return self._shows_every([SYSTEM, second, QUESTION, ANSWER, third, QUESTION])

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.tokenizer.get_vocab()))

    def _apply(
        self, messages: Sequence[Message], tools: Schemas, prompt: bool, **options: Any
    ) -> object:
        return self.tokenizer.apply_chat_template(
            list(messages),
            tools=cast(Any, list(tools) or None),
            chat_template=self.source,
            add_generation_prompt=prompt,
            **options,
        )

    def _after_question(self, reply: Message, tools: Schemas) -> list[str]:
        """The text that follows the question: in its prompt, and with the reply."""
        prompt = self.render([QUESTION], tools)
        whole = cast(str, self._apply([QUESTION, reply], tools, False, tokenize=False))
        return [text.split(QUESTION["content"], 1)[-1] for text in (prompt, whole)]

    def _shows_every(self, messages: Sequence[Message]) -> bool:
        return all(self._shows(m["content"], messages, t) for m in messages for t in ([], [TOOL]))

    def _shows(
        self, text: str, messages: Sequence[Message], tools: Schemas = (), prompt: bool = True
    ) -> bool:
        try:
            shown = self.decode(self.encode(messages, tools, prompt=prompt))
        except (TemplateError, TypeError):
            return False
        return self.decode(self.encode_text(text)) in shown

    def _end_of_turn(self) -> set[int]:
        """The control token after a reply, which the tokenizer does not always call EOS."""
        text = self.decode(self.encode([QUESTION, ANSWER, QUESTION]))
        after = text.partition(ANSWER["content"])[2].lstrip()
        added = self.tokenizer.added_tokens_decoder
        return {n for n in added if added[n].content.strip() and after.startswith(added[n].content)}
