"""Calls whose arguments stand between tags, with no quoting and no types.

Two things cannot be written in this style, because other arguments read the same:
- a string that holds the tags that end an argument together with those that follow it, or the tags
  that open a call and its first argument, unless they are part of a whole call;
- a string that spells a value of another type, such as "7", where the schema allows both.
"""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from apprentice.chat import json_schema, json_text
from apprentice.chat.messages import Schemas, ToolCall


def _tags(head: str, key: str, close: str, tail: str) -> re.Pattern[str]:
    """Finds what stands before a call's first value, between two values, and after the last."""
    return re.compile(rf"(?:<tool_call>\s*+{head}|{close})\s*+(?:{key}|{tail}</tool_call>)")


_QWEN_KEY = r"<parameter=(?P<key>[^>\n]++)>"
_QWEN = _tags(r"<function=(?P<name>[^>\n]++)>", _QWEN_KEY, "</parameter>", r"</function>\s*+")
_GLM_KEY = r"<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>"
_GLM = _tags(rf"(?P<name>{json_schema.NAME})", _GLM_KEY, "</arg_value>", "")


@dataclass
class XmlCall:
    padding: str
    """What the template puts on both sides of a value."""
    tags: list[re.Match[str]] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.tags[-1].end()

    def name_and_arguments(self, tools: Schemas) -> tuple[str, dict[str, Any]]:
        name, texts = self.tags[0]["name"], {}
        for before, after in pairwise(self.tags):
            padded = before.string[before.end() : after.start()]
            texts[before["key"]] = padded.removeprefix(self.padding).removesuffix(self.padding)
        return name, _typed(texts, json_schema.parameters_of(name, tools) or {})


def xml_calls(reply: str) -> dict[int, XmlCall]:
    """Every whole call, by where it starts. One may stand within another's argument."""
    found = {}
    for dialect, padding in ((_QWEN, "\n"), (_GLM, "")):
        unfinished: list[XmlCall] = []
        for tag in dialect.finditer(reply):
            if tag["name"]:
                unfinished.append(XmlCall(padding))
            if unfinished:
                unfinished[-1].tags.append(tag)
                if not tag["key"]:
                    call = unfinished.pop()
                    found[call.tags[0].start()] = call
    return found


def retyped(call: ToolCall, tools: Schemas) -> ToolCall:
    """For a call that Transformers has read, which follows no `$ref` and no Python literal."""
    schema = json_schema.parameters_of(call.name, tools) or {}
    texts = {name: value for name, value in call.arguments.items() if isinstance(value, str)}
    if not texts or not (misfits := _misfits(schema, call.arguments)):
        return call
    wrong = {name: text for name, text in texts.items() if misfits[name]}
    return replace(call, arguments=call.arguments | _typed(wrong, schema))


def _typed(texts: dict[str, str], schema: dict[str, Any]) -> dict[str, Any]:
    """The string "7" and the number 7 are written alike, so each is tried against the schema."""
    values = {name: _spelt(text) for name, text in texts.items()}
    if values == texts:
        return texts
    as_text, as_value = _misfits(schema, texts), _misfits(schema, values)
    for name, text in texts.items():
        is_tied_text = as_text[name] == as_value[name] and isinstance(values[name], str)
        if as_text[name] < as_value[name] or is_tied_text:
            values[name] = text
    return values


def _spelt(text: str) -> Any:
    """Templates write values as JSON, or as Python prints them: `True`, `None`, `['a']`."""
    with suppress(ValueError):
        return json_text.load(text)
    if re.match(r"\s*+(?:[\[{]|(?:True|False|None)\s*+\Z)", text):
        not_literal = suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError)
        with not_literal, warnings.catch_warnings(action="ignore"):
            return json_text.storable(ast.literal_eval(text.strip()))
    return text


def _misfits(schema: dict[str, Any], arguments: dict[str, Any]) -> defaultdict[str, int]:
    """For each argument: 0 if it is valid, or else 1 and the number of types that it is not of."""
    misfits: defaultdict[str, int] = defaultdict(int)
    for error in _with_causes(json_schema.errors(schema, arguments)):
        if path := error.absolute_path:
            is_of_another_type = error.validator == "type" and len(path) == 1
            misfits[path[0]] = max(misfits[path[0]], 1) + is_of_another_type
    return misfits


def _with_causes(errors: Sequence[Any]) -> Iterator[Any]:
    for error in errors:
        yield error
        yield from _with_causes(error.context)
