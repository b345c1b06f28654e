"""Reading demonstrated conversations, as people and their tools write them."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from apprentice.chat.messages import NOTE, ToolSchema
from apprentice.chat.normalising import normalized
from apprentice.chat.parts import plain_data
from apprentice.core.values import is_empty
from apprentice.episode import Message
from apprentice.tasks.records import Row
from apprentice.tasks.sources import read_records
from apprentice.training.sources.padding import without_padding

_MARKS = ("weight", "label", "score")
_WORDS = dict.fromkeys(("true", "yes", "good"), 1.0) | dict.fromkeys(("false", "no", "bad"), 0.0)


def records(sources: list[Any]) -> Iterator[tuple[str, Any]]:
    """Each with the name that it goes by in a message."""
    for place, source in enumerate(sources, 1):
        if isinstance(source, str):
            for number, record in enumerate(read_records(source), 1):
                yield f"{source}, conversation {number}", record
        else:
            yield f"Demonstration {place}", source


def read(record: Mapping[str, Any]) -> tuple[list[Message], list[ToolSchema], dict[int, float]]:
    """Its messages, its tools, and by its place the weight of each reply that is not marked bad."""
    if not (share := _weight(record)):
        return [], [], {}
    messages, tools = _conversation(Row(record))
    weights = {n: share * _weight(m) for n, m in enumerate(messages) if m["role"] == "assistant"}
    if not weights:
        raise ValueError("it has no assistant message")
    return messages, tools, {place: weight for place, weight in weights.items() if weight}


def _conversation(record: Mapping[str, Any]) -> tuple[list[Message], list[ToolSchema]]:
    given = _list(record, "messages") or _list(record, "conversations")  # ShareGPT's name
    if not given:
        raise ValueError(f"it lacks 'messages'. Its fields are: {', '.join(map(str, record))}")
    if not is_empty(system := record.get("system")):
        given = [{"role": "system", "content": system}, *given]
    tools = [*map(_tool, _list(record, "tools") or _list(record, "functions"))]
    messages, tools = without_padding(given, normalized(given), tools)
    # In a file, a field of that name is somebody's remark, and no part of the prompt.
    return [{key: m[key] for key in m if key != NOTE} for m in messages], tools


def _list(record: Mapping[str, Any], name: str) -> list[Any]:
    """A list of objects. The list, or each object, may be JSON text, as in a spreadsheet."""

    def loaded(value: object) -> object:
        try:
            return json.loads(value) if isinstance(value, str) else plain_data(value)
        except json.JSONDecodeError as error:
            raise ValueError(f"its {name} are text that is not JSON ({error.msg})") from None

    items = None if is_empty(record.get(name)) else loaded(record[name])
    if not isinstance(items, list | tuple | None):
        raise ValueError(f"its {name} must be a list, not {items!r:.60}")
    return [*map(loaded, items or [])]


def _tool(given: Any) -> ToolSchema:
    if not isinstance(given, Mapping) or not (given.get("function") or given).get("name"):
        raise ValueError(f"a tool must be a JSON object with a name, not {given!r:.60}")
    function = {
        "parameters" if key == "input_schema" else key: value  # Anthropic's name
        for key, value in (given.get("function") or given).items()
        if key != "type"
    }
    if isinstance(function.get("parameters"), str):
        function["parameters"] = json.loads(function["parameters"])
    return {**(given if given.get("function") else {"type": "function"}), "function": function}


def _weight(marked: Mapping[str, Any]) -> float:
    """The product of a record's or a message's marks, of which one at or below 0 means bad."""
    fields = ((str(name).lower(), value) for name, value in marked.items() if not is_empty(value))
    return math.prod(max(0.0, _mark(name, value)) for name, value in fields if name in _MARKS)


def _mark(name: str, value: object) -> float:
    text = str(value).strip().lower()
    try:
        number = _WORDS[text] if text in _WORDS else float(text)
    except ValueError:
        number = math.nan
    # On a scale from 1 to 5, the worst examples would count in full.
    if not math.isfinite(number) or (number > 1 and name != "weight"):
        expected = "a number" if name == "weight" else "true, false or a number from 0 to 1"
        raise ValueError(
            f"its {name} must be {expected}, not {value!r:.40}. "
            "If that field does not say how good the example is, rename it"
        )
    return number
