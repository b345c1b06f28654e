"""Readers for the ways in which model families write tool calls.

Transformers' `parse_response` gives up on a whole reply at its first fault. An agent in training
makes many, and needs one answer for each call, so the common syntaxes are read here. A call is
read to its end before the next is looked for, so a marker within an argument stays text.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from apprentice.chat import json_text
from apprentice.chat.json_schema import NAME, parameters_of
from apprentice.chat.messages import Schemas, ToolCall
from apprentice.chat.xml_calls import xml_calls

Split = tuple[str, list[ToolCall]]
"""A reply's text before its calls, and the calls. Text after a call is left out."""
Syntax = Callable[[str, Schemas], Split]

_Read = tuple[list[ToolCall], int]
"""The calls that follow one marker, and where to look for the next marker."""

_CALL_AS_OBJECT = r'\{\s*+"(?:name|type|parameters|arguments)"'
_NAME_BEFORE_ARGUMENTS = re.compile(rf"\s*+({NAME})?\s*+(?:\[ARGS\]\s*+)?")
_MORE_JSON = re.compile(r'\s*+(?:[}\]]|[,;]?\s*+\{|,\s*+")')
_TAG = re.compile("</?tool_call>")


def compact(reply: str, tools: Schemas) -> Split:
    """`<call>lookup {"name": "Anna"}`, each at the start of a line: the built-in format."""
    return _split(reply, r"(?:\A\s*+|\n|(?<=\}) *+)<call>", _name_and_json)


def tagged(reply: str, tools: Schemas) -> Split:
    """`<tool_call>` around JSON (Qwen 2.5 and 3, Hermes) or XML (Qwen 3.5, Nemotron, GLM)."""
    in_xml = xml_calls(reply)

    def read(reply: str, start: int) -> _Read:
        if call := in_xml.get(start - len("<tool_call>")):
            return [checked_call(*call.name_and_arguments(tools))], call.end
        calls, end = _objects(reply, start)
        if not (tag := _TAG.search(reply, end)) or tag[0] != "</tool_call>":
            return [_malformed("</tool_call> is missing")], end
        if end == start and not reply[start : tag.start()].lstrip().startswith(("{", "[")):
            return [_malformed("its arguments cannot be read")], end
        return calls, tag.end()

    return _split(reply, r"\n?<tool_call>", read)


def bare_json(reply: str, tools: Schemas) -> Split:
    """`{"name": ..., "parameters": ...}` at the start of the reply (Llama 3)."""
    body = reply.strip().removeprefix("<|python_tag|>").lstrip()
    if not re.match(_CALL_AS_OBJECT, body):
        return reply, []
    try:
        value, end = json_text.load_at(body, 0)
    except ValueError as error:
        return "", [_malformed(error)]
    has_arguments = "name" in value and value.keys() & {"parameters", "arguments"}
    if not has_arguments and parameters_of(value.get("name"), tools) is None:
        return reply, []  # an answer that happens to be JSON
    if re.search(_CALL_AS_OBJECT, body[end:]):  # these templates cannot show a second
        return "", [_malformed("a reply may make one call at most")]
    return "", _objects(body, 0)[0]


def bracketed(reply: str, tools: Schemas) -> Split:
    """`[TOOL_CALLS]` before a JSON list, or before `name[ARGS]{...}` (Mistral)."""
    opens_json = re.compile(r"\s*+[\[{]")

    def read(reply: str, start: int) -> _Read:
        return (_objects if opens_json.match(reply, start) else _name_and_json)(reply, start)

    return _split(reply, r"\[TOOL_CALLS\]", read)


SYNTAXES: list[Syntax] = [compact, tagged, bare_json, bracketed]


def checked_call(name: object, arguments: object, given_id: object = "") -> ToolCall:
    """`arguments` is an object or, as in OpenAI's layout, a string that holds one."""
    if not isinstance(name, str) or not name:
        return _malformed("it names no tool")
    try:
        if isinstance(arguments, str):
            arguments = json_text.load(arguments or "{}")
        arguments = json_text.storable(arguments)
    except ValueError as error:
        return _malformed(error, name)
    if not isinstance(arguments, dict):
        return _malformed("the arguments must be a JSON object", name)
    # Mistral models write their own ids, which the template must find again.
    valid_id = isinstance(given_id, str) and len(given_id) == 9 and given_id.isalnum()
    return ToolCall(name, arguments, id=str(given_id) if valid_id else "")


def named_json(name: str, arguments: str) -> ToolCall:
    try:
        return checked_call(name, json_text.load(arguments) if arguments.strip() else None)
    except ValueError as error:
        return _malformed(error, name)


def with_arguments_as_objects(reply: str) -> str:
    """A reply whose arguments are JSON strings, as the template writes its calls again."""

    def as_object(match: re.Match[str]) -> str:
        call = named_json("any", match[0])
        return match[0] if call.error else json.dumps(call.arguments, ensure_ascii=False)

    return re.sub(rf'(?<="arguments": ){json_text.STRING}', as_object, reply)


def _split(reply: str, marker: str, read: Callable[[str, int], _Read]) -> Split:
    pattern, calls = re.compile(marker), []
    found = pattern.search(reply)
    text = reply[: found.start()] if found else reply
    while found:
        more, end = read(reply, found.end())
        calls += more
        found = pattern.search(reply, end)
    return text, calls


def _name_and_json(reply: str, start: int) -> _Read:
    named = _NAME_BEFORE_ARGUMENTS.match(reply, start)
    assert named is not None
    if not reply.startswith(("{", '"'), named.end()):
        return [checked_call(named[1], None)], start
    try:
        arguments, end = _whole_value(reply, named.end())
    except ValueError as error:
        return [_malformed(error, named[1] or "")], start
    return [checked_call(named[1], arguments)], end


def _objects(reply: str, start: int) -> _Read:
    """One object with a name and arguments, or a list of them."""
    try:
        value, end = _whole_value(reply, start)
    except ValueError as error:
        return [_malformed(error)], start
    items = value if value and isinstance(value, list) else [value]
    return [_from_object(item) for item in items], end


def _whole_value(reply: str, start: int) -> tuple[Any, int]:
    """A sentence may follow it. More JSON may not, or part of the call would be lost."""
    value, end = json_text.load_at(reply, start)
    if _MORE_JSON.match(reply, end):
        raise ValueError(json_text.INVALID)
    return value, end


def _from_object(value: object) -> ToolCall:
    if not isinstance(value, dict):
        return _malformed("it must be a JSON object with a name and arguments")
    arguments = value.get("arguments", value.get("parameters"))
    return checked_call(value.get("name"), arguments, value.get("id"))


def _malformed(reason: object, name: str = "") -> ToolCall:
    return ToolCall(name, error=f"malformed tool call: {reason}")
