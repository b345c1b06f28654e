"""Tool calls that an agent could stumble on, made from a tool's schema and a task's own values."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

from apprentice.chat.json_schema import function_of
from apprentice.chat.messages import ToolCall, ToolSchema
from apprentice.tasks import Task

NONSENSE = "qzxv"
_MOST_GUESSES = 32
_MOST_VALUES = 24
_LONGEST_VALUE = 80


def guessed_calls(task: Task, question: str, tools: Sequence[ToolSchema]) -> list[ToolCall]:
    """Distinct calls. Every value is tried once before values are combined."""
    words = re.findall(r"\w{3,}", question)
    values = [*_values(task.data), *sorted(words, key=str.islower), question[:200]]
    values = list(dict.fromkeys(values))[:_MOST_VALUES]
    chance, calls = random.Random(0), {}
    for number in range(4 * _MOST_GUESSES):
        turn, tool = divmod(number, len(tools))
        shown = [values[turn]] if turn < len(values) else values
        call = _call(tools[tool], shown, chance)
        calls[repr(call)] = call
    return list(calls.values())[:_MOST_GUESSES]


def idle_call(tool: ToolSchema) -> ToolCall:
    """Well formed, and of no use to any task."""
    return _call(tool, [NONSENSE], random.Random(0))


def respelt(call: ToolCall, count: int) -> list[ToolCall]:
    """The same call with spaces added to a text, which many tools ignore."""
    names = [name for name, value in call.arguments.items() if isinstance(value, str)]
    return [
        ToolCall(call.name, call.arguments | {name: call.arguments[name] + " " * spaces})
        for name in names[:1]
        for spaces in range(count)
    ]


def _values(record: dict[str, Any]) -> Iterator[str]:
    """The short texts and numbers in a task, the outermost first."""
    level = [value for name, value in record.items() if name != "id"]
    while level:
        texts = (str(value) for value in level if isinstance(value, str | int | float))
        yield from (text for text in texts if 0 < len(text) <= _LONGEST_VALUE)
        containers = ([*v, *v.values()] if isinstance(v, dict) else v for v in level)
        level = [item for v in containers if isinstance(v, list | tuple) for item in v]


def _call(tool: ToolSchema, values: Sequence[str], chance: random.Random) -> ToolCall:
    function = function_of(tool)
    parameters = function.get("parameters") or {}

    def fill(given: object, depth: int = 0) -> Any:
        if depth > 8:
            return None
        schema = _flattened(given, parameters)
        if "enum" in schema or "const" in schema:
            return chance.choice(schema.get("enum") or [schema.get("const")])
        text, kind = chance.choice(values), schema.get("type") if depth else "object"
        match next((k for k in kind if k != "null"), "null") if isinstance(kind, list) else kind:
            case "object":
                own = schema.get("properties", {})
                names = schema.get("required") or list(own)
                return {name: fill(own.get(name), depth + 1) for name in names}
            case "array":
                return [fill(schema.get("items"), depth + 1)]
            case "integer" | "number":
                is_number = re.fullmatch(r"-?\d{1,18}", text)
                number = int(text) if is_number else chance.randrange(1, 100)
                number = max(number, schema.get("minimum", number))
                return min(number, schema.get("maximum", 10**18))
            case "boolean":
                return chance.random() < 0.5
            case "null":
                return None
        return text

    return ToolCall(function["name"], fill(parameters))


def _flattened(schema: object, root: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """One schema in place of references and combinations. Of alternatives it takes the first."""
    if not isinstance(schema, dict) or depth > 8:
        return {}
    parts = [*schema.get("allOf", []), *schema.get("anyOf", [])[:1], *schema.get("oneOf", [])[:1]]
    if "$ref" in schema:
        definitions = root.get("$defs") or root.get("definitions", {})
        parts.append(definitions.get(schema["$ref"].rpartition("/")[2]))
    for part in (_flattened(part, root, depth + 1) for part in parts):
        properties = part.get("properties", {}) | schema.get("properties", {})
        required = [*schema.get("required", []), *part.get("required", [])]
        schema = part | schema | {"properties": properties, "required": required}
    return schema
