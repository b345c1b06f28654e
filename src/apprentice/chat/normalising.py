"""Messages from tasks, demonstrations and HTTP, in the one layout that chat templates take."""

import json
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from apprentice.chat.parts import BadMessage, as_content, parts_of, plain_data
from apprentice.chat.reuse import equal_start, snapshot
from apprentice.episode import Message

_NAMES = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "ai", "model", "bot"),
    "tool": ("function", "observation", "ipython"),
}
_ROLES = {name: role for role, others in _NAMES.items() for name in (role, *others)}

_ROLE_FIELDS = ("role", "from", "type")  # OpenAI, ShareGPT, LangChain
_CONTENT_FIELDS = ("content", "value", "parts", "refusal")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_UNSHOWN_FIELDS = "image images audio video videos files attachments invalid_tool_calls".split()


def normalized(messages: Iterable[Any]) -> list[Message]:
    """A new message for each, with one of four roles, text as content, and arguments as objects.

    Whatever cannot be put so is refused, since a template would drop it without a word.
    """
    return _extended([], {}, _listed(messages))


class Normalizer:
    """`normalized` for a conversation that grows. A message as it was gets the result that it got.

    Results share nothing with what was given. Unless they are `lent`, nobody may change them.
    """

    def __init__(self, lent: bool = False):
        self._is_lent, self._last = lent, _Normalized([], [], [], {})

    def __call__(self, messages: Iterable[Any]) -> list[Message]:
        last = self._last
        if messages is last.results:
            return last.results
        given = _listed(messages)
        kept = equal_start(last.given, given)
        kept = min(kept, equal_start(last.lent, last.results)) if self._is_lent else kept
        results = last.results[:kept]
        called = dict(last.called if kept == len(last.results) else _names_called(results))
        _extended(results, called, given[kept:])
        results[kept:] = (m if _is_plain(m) else deepcopy(m) for m in results[kept:])
        lent = [*last.lent[:kept], *map(snapshot, results[kept:])] if self._is_lent else []
        now = [*last.given[:kept], *map(snapshot, given[kept:])]
        self._last = _Normalized(now, results, lent, called)
        return [*results] if self._is_lent else results


class _Normalized(NamedTuple):
    given: list[object]
    results: list[Message]
    lent: list[object]
    called: dict[object, str]


def _listed(messages: Iterable[Any]) -> list[Any]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise BadMessage(f"A prompt is a list of messages, not {messages!r:.60}.")
    return [*messages]


def _names_called(messages: Iterable[Message]) -> dict[object, str]:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return {str(call["id"]): call["function"]["name"] for call in calls if "id" in call}


def _extended(result: list[Message], called: dict[object, str], more: list[Any]) -> list[Message]:
    for number, given in enumerate(more, len(result) + 1):
        try:
            message = dict(given) if _is_plain(given) else _message(given, called)
            message["content"].encode()
        except BadMessage as error:
            raise BadMessage(f"Message {number} cannot be shown: {error}.") from None
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise BadMessage(f"Message {number} holds half of a character, {half!a}.") from None
        result.append(message)
    return result


def _is_plain(given: object) -> bool:
    """Most messages are, and a request may hold a hundred thousand."""
    if type(given) is not dict or len(given) != 2:
        return False
    return type(given.get("content")) is str and given.get("role") in tuple(_NAMES)


def _message(given: Any, called: dict[object, str]) -> Message:
    """`called` has the names of the calls so far, by id, since OpenAI's results have none."""
    if isinstance(given, tuple) and len(given) == 2:
        given = {"role": given[0], "content": given[1]}
    fields = _fields(given, "a message")
    name = _take(fields, _ROLE_FIELDS)
    if not (role := _ROLES.get(str(name).strip().lower())):
        cause = f"{name!r:.40} is not a role" if name else "it has no role"
        raise BadMessage(f"{cause}. The roles are {', '.join(_NAMES)}")
    for field in filter(fields.__contains__, _UNSHOWN_FIELDS):
        if plain_data(fields[field]):
            raise BadMessage(f"only text is supported, and it has the field {field!r}")
    content, calls = _take(fields, _CONTENT_FIELDS), _calls(fields)
    if calls and role != "assistant":
        raise BadMessage(f"it has tool calls, but its role is {role}")
    if content is None and not (calls or any(map(fields.get, REASONING_FIELDS))):
        raise BadMessage("it has no content")
    parts = [] if content is None else parts_of(content, is_result=role == "tool")
    text = as_content(parts, is_reply=role == "assistant")
    called.update(_names_called([{"tool_calls": calls}]))
    if tool := called.get(str(fields.get("tool_call_id"))):
        fields.setdefault("name", tool)
    return {"role": role, "content": text, **fields, **({"tool_calls": calls} if calls else {})}


def _calls(fields: dict[str, Any]) -> list[dict[str, Any]]:
    calls = plain_data(fields.pop("tool_calls", []))
    if not isinstance(calls, list | tuple):
        raise BadMessage(f"its tool_calls must be a list, not {calls!r:.60}")
    single = fields.pop("function_call", None)  # OpenAI's older layout
    return [_call(call) for call in (*calls, *([single] if single else []))]


def _call(given: object) -> dict[str, Any]:
    call = _fields(given, "a tool call")
    if "function" not in call:
        call = {"function": call} | {key: call[key] for key in call.keys() & {"id"}}
    function = _fields(call["function"], "a tool call's function")
    if not isinstance(name := function.get("name"), str):
        raise BadMessage("a tool call names no tool")
    arguments = _take(function, ("arguments", "args", "parameters", "input")) or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else plain_data(arguments)
    except (ValueError, RecursionError):
        raise BadMessage(f"the arguments of {name!r:.60} are not valid JSON") from None
    if not isinstance(arguments, Mapping):
        raise BadMessage(f"the arguments of {name!r:.60} must be a JSON object")
    return {"type": "function", **call, "function": {"name": name, "arguments": dict(arguments)}}


def _fields(given: object, what: str) -> dict[str, Any]:
    if not isinstance(given := plain_data(given), Mapping):
        raise BadMessage(f"{what} must be a JSON object, not {given!r:.60}")
    return {key: value for key, value in given.items() if value is not None}


def _take(fields: dict[str, Any], names: Iterable[str]) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)
