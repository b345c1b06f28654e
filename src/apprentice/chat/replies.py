"""A demonstrated reply as ids, which must read back as what was demonstrated."""

import json
import unicodedata
from collections.abc import Sequence

from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import Schemas, ToolSchema, tool_schema
from apprentice.chat.normalising import REASONING_FIELDS
from apprentice.chat.parts import BadMessage
from apprentice.core.redaction import name_of, redacted
from apprentice.episode import Message

_OPEN, _CLOSE = "<think>", "</think>"


def demonstrated_ids(
    chat: ChatFormat, prompt_ids: list[int], reply: Message, tools: Schemas, secrets: Sequence[str]
) -> list[int]:
    """The ids that say `reply` after this prompt. It is refused if there are none."""
    template, whole = chat.template, json.dumps(reply, ensure_ascii=False, default=str)
    for secret in (secret for secret in secrets if redacted(whole, [secret]) != whole):
        raise BadMessage(f"a reply holds the value of {name_of(secret)}, which would be learned")
    is_opened = template.opens_reasoning(prompt_ids)
    reasoning, spoken = _split(reply, is_opened)
    if reasoning and template.decode(prompt_ids[-12:]).rstrip().endswith(_CLOSE):
        raise BadMessage("a reply has reasoning, but thinking is off. Set thinking=true")

    def fault(ids: list[int]) -> str | None:
        if _canonical(reasoning) not in _canonical(template.decode(ids)):
            return "its reasoning would be lost"
        return _difference(chat, prompt_ids, ids, spoken, tools)

    if template.shows_reasoning and spoken != reply:  # from the field, it writes its own markers
        reply = spoken | {"reasoning_content": reasoning}
    ids = template.encode_reply(reply, tools)
    if reasoning and not template.shows_reasoning and fault(ids):
        # Some templates, such as DeepSeek-R1's, render history only, and that without reasoning.
        # If the prompt opens it, the reply's own ids begin by closing it.
        thought = f"{reasoning}\n" if is_opened else f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n"
        ids = template.encode_text(thought) + template.encode_reply(spoken, tools)
    if cause := fault(ids):
        raise BadMessage(f"a reply cannot be written in this model's chat format, since {cause}")
    return ids


def _split(reply: Message, is_opened: bool) -> tuple[str, Message]:
    """Its reasoning, from a field or from the start of its content, and the rest of it."""
    spoken = {key: value for key, value in reply.items() if key not in REASONING_FIELDS}
    thoughts = [str(reply[field]) for field in REASONING_FIELDS if reply.get(field)][:1]
    thought, closed, rest = reply["content"].lstrip().partition(_CLOSE)
    if closed and (is_opened or thought.startswith(_OPEN)):
        thoughts.append(thought.removeprefix(_OPEN))
        spoken["content"] = rest.lstrip()
    return "\n".join(thoughts).strip(), spoken


def _difference(
    chat: ChatFormat, prompt_ids: list[int], ids: list[int], spoken: Message, tools: Schemas
) -> str | None:
    wanted = [call["function"] for call in spoken.get("tool_calls", [])]
    if any(token in chat.template.stop_ids for token in ids[:-1]):
        return "it spells the token that ends a reply"
    read = chat.parse(prompt_ids, ids, tools or [*map(_stand_in, wanted)])
    if read.calls and not wanted:
        return "its text would be read as a tool call. Give the call as a call"
    if error := next((call.error for call in read.calls if call.error), None):
        return f"it would be read as a {error}"
    calls = [{"name": call.name, "arguments": call.arguments} for call in read.calls]
    if _as_json(calls) != _as_json(wanted):
        return f"its calls {wanted!r:.200} would be read as {calls!r:.200}"
    if _canonical(read.text) != _canonical(spoken["content"]):
        return f"its text {spoken['content']!r:.80} would be read as {read.text!r:.80}"
    return None


def _stand_in(function: Message) -> ToolSchema:
    """Calls are read only where tools are on offer, and a system prompt may be all the offer."""
    texts = (name for name, value in function["arguments"].items() if isinstance(value, str))
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in texts}}
    return tool_schema(function["name"], "", parameters)


def _canonical(text: str) -> str:
    """Templates trim a text, and tokenizers compose its accents."""
    return unicodedata.normalize("NFKC", text).strip()


def _as_json(value: object) -> object:
    return json.loads(unicodedata.normalize("NFC", json.dumps(value, ensure_ascii=False)))
