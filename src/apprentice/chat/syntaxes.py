"""Readers for the ways in which model families write tool calls.

Transformers' `parse_response` gives up on a whole reply at its first fault. An agent in training
makes many, and needs one answer for each call, so the common syntaxes are read here.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from apprentice.chat.messages import ToolCall, ToolSchema

Syntax = Callable[[str, Sequence[ToolSchema]], tuple[str, list[ToolCall]]]
"""Splits a reply into the text before its calls, and the calls."""

MAX_NESTING = 32


def compact(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`<call>lookup {"name": "Anna"}`, each at the start of a line: the built-in format."""
    text, *bodies = re.split(r"(?:\A\s*|\n)<call>", reply)
    return text, [named_json(*_name_and_rest(body)) for body in bodies]


def tagged(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`<tool_call>` around JSON (Qwen 2.5 and 3, Hermes) or XML (Qwen 3.5, Nemotron, GLM)."""
    text, *bodies = re.split(r"\n?<tool_call>", reply)
    return text, [_tagged_call(body, tools) for body in bodies]


def bare_json(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`{"name": ..., "parameters": ...}` as the whole reply (Llama 3)."""
    body = reply.strip().removeprefix("<|python_tag|>")
    if not re.match(r'\{\s*"(name|type)"', body):
        return reply, []
    try:
        value = _load(body)
    except ValueError as error:
        return "", [_malformed(error)]
    if not value.keys() & {"parameters", "arguments"} and not _schema(value.get("name"), tools):
        return reply, []  # an answer that happens to be JSON
    return "", [_from_object(value)]


def bracketed(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`[TOOL_CALLS]` before a JSON list, or before `name[ARGS]{...}` (Mistral)."""
    text, *bodies = reply.split("[TOOL_CALLS]")
    calls = []
    for body in bodies:
        if not body.lstrip().startswith("["):
            name, _, arguments = body.partition("[ARGS]")
            calls.append(named_json(name.strip(), arguments))
            continue
        try:
            calls += [_from_object(item) for item in _load(body) or [None]]
        except ValueError as error:
            calls.append(_malformed(error))
    return text, calls


SYNTAXES: list[Syntax] = [compact, tagged, bare_json, bracketed]


def checked_call(name: object, arguments: object, given_id: object = "") -> ToolCall:
    if not isinstance(name, str) or not name:
        return _malformed("it names no tool")
    if not isinstance(arguments, dict):
        return _malformed("the arguments must be a JSON object", name)
    # Mistral models write their own ids, which the template must find again.
    valid_id = isinstance(given_id, str) and len(given_id) == 9 and given_id.isalnum()
    return ToolCall(name, arguments, id=str(given_id) if valid_id else "")


def _malformed(reason: object, name: str = "") -> ToolCall:
    return ToolCall(name, error=f"malformed tool call: {reason}")


def _name_and_rest(body: str) -> tuple[str, str]:
    name = re.split(r"[\s{\[(]", body.lstrip(), maxsplit=1)[0]
    return name, body.lstrip()[len(name) :]


def _load(text: str) -> Any:
    """JSON that can be rendered and stored again: not too deep, and with no lone surrogates."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    if level:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    return value


def named_json(name: str, arguments: str) -> ToolCall:
    try:
        return checked_call(name, _load(arguments) if arguments.strip() else None)
    except ValueError as error:
        return _malformed(error, name)


def _from_object(value: object) -> ToolCall:
    if not isinstance(value, dict):
        return _malformed("it must be a JSON object with a name and arguments")
    arguments = value.get("arguments", value.get("parameters"))
    return checked_call(value.get("name"), arguments, value.get("id"))


_XML_DIALECTS = [
    (r"<function=([^>\n]+)>(.*)</function>", r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    (r"([\w.-]+)(.*)", r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
]


def _tagged_call(body: str, tools: Sequence[ToolSchema]) -> ToolCall:
    body, closed, _ = body.rpartition("</tool_call>")
    if not closed:
        return _malformed("</tool_call> is missing")
    body = body.strip()
    for whole, argument in _XML_DIALECTS:
        if match := re.fullmatch(whole, body, re.DOTALL):
            return _xml_call(match[1], match[2].rstrip(), re.compile(argument, re.DOTALL), tools)
    try:
        return _from_object(_load(body))
    except ValueError as error:
        return _malformed(error)


def _xml_call(
    name: str, body: str, argument: re.Pattern[str], tools: Sequence[ToolSchema]
) -> ToolCall:
    properties = _schema(name, tools).get("parameters", {}).get("properties", {})
    arguments, position = {}, 0
    while position < len(body):
        if not (match := argument.match(body, position)):
            return _malformed("its arguments cannot be read", name)
        arguments[match[1]] = _typed(match[2], properties.get(match[1], {}))
        position = match.end()
    return checked_call(name, arguments)


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """XML writes the string "7" and the number 7 alike; only the tool's schema tells them apart."""
    types = {option.get("type") for option in schema.get("anyOf", [schema])}
    if "null" in types and text in ("null", "None"):
        return None
    if "string" in types:
        return text
    try:
        return _load(text.lower() if "boolean" in types else text)
    except ValueError:
        return text


def _schema(name: object, tools: Sequence[ToolSchema]) -> dict[str, Any]:
    return next((tool["function"] for tool in tools if tool["function"]["name"] == name), {})
