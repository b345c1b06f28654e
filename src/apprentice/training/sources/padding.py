"""Undoing what Parquet does to conversations.

A column has one type, so every call gets the arguments of all the others, as nulls, and every
tool's schema gets their properties. The nulls stay when such a table is saved as JSON.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from apprentice.chat.messages import ToolSchema
from apprentice.chat.parts import plain_data
from apprentice.episode import Message

_MAY_BE_NULL = ("default", "const")


def without_padding(
    given: Sequence[Any], messages: list[Message], tools: list[ToolSchema]
) -> tuple[list[Message], list[ToolSchema]]:
    """`messages` are the `given` ones, normalized. A null that was meant is kept."""
    if (cleaned := _schema(tools, False)) != tools:
        cleaned = _schema(tools, True)
    pairs = [(g, m) for g, m in zip(given, messages, strict=True) if isinstance(g, Mapping)]
    # Only padding gives a user's message the field for calls.
    if any(m["role"] != "assistant" and g.get("tool_calls", ()) is None for g, m in pairs):
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in cleaned}
        for raw, message in pairs:
            raw_calls = plain_data(raw.get("tool_calls")) or []
            for raw_call, call in zip(raw_calls, message.get("tool_calls", []), strict=False):
                function, schema = call["function"], schemas.get(call["function"]["name"]) or {}
                if not isinstance((raw_call.get("function") or raw_call).get("arguments"), str):
                    function["arguments"] = _value(function["arguments"], schema, schema)
    return messages, cleaned


def _schema(value: Any, is_padded: bool, name: str = "") -> Any:
    if isinstance(value := plain_data(value), list):
        return [_schema(item, is_padded) for item in value]
    if not isinstance(value, Mapping) or (name in _MAY_BE_NULL and not is_padded):
        return value
    takes_null = any("null" in _types(option) for option in _options(value, {}))
    keeps = _MAY_BE_NULL[:1] * takes_null if is_padded else _MAY_BE_NULL
    return {
        key: _schema(item, is_padded, "" if name == "properties" else key)
        for key, item in value.items()
        if item is not None or (key in keeps and name != "properties")
    }


def _value(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    value, options = plain_data(value), _options(schema, root)
    if isinstance(value, Mapping):
        required = {name for option in options for name in option.get("required", ())}
        known = {k: v for option in options for k, v in option.get("properties", {}).items()}
        return {
            name: _value(item, known.get(name), root)
            for name, item in value.items()
            if item is not None or name in required
        }
    if isinstance(value, list):
        items = next((option["items"] for option in options if "items" in option), None)
        return [_value(item, items, root) for item in value]
    # One fraction in a column makes floats of all its whole numbers.
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and any("integer" in _types(o) for o in options) else value


def _options(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The schema and its alternatives, with references followed."""
    if not isinstance(schema, Mapping):
        return []
    alternatives = schema.get("anyOf") or schema.get("oneOf") or []
    return [
        root.get("$defs", {}).get(str(option.get("$ref")).rpartition("/")[2], option)
        for option in (schema, *alternatives)
        if isinstance(option, Mapping)
    ]


def _types(schema: Mapping[str, Any]) -> list[object]:
    return kinds if isinstance(kinds := schema.get("type"), list) else [kinds]
