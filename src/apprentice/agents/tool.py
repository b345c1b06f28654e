"""A function as a tool: its schema for the model, and checks on what the model sends."""

import inspect
import re
from annotationlib import Format, get_annotations
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import docstring_parser

from apprentice.agents.arguments import SchemaArguments, Signature, TypedArguments
from apprentice.agents.calling import call_once, call_with_retries
from apprentice.agents.results import as_text
from apprentice.chat import json_schema
from apprentice.chat.messages import ToolCall, ToolSchema, tool_schema
from apprentice.core.redaction import redacted_error
from apprentice.errors import InfrastructureError, StopRun, UserError

_parse_docstring = lru_cache(maxsize=256)(docstring_parser.parse)


def read_only[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a function or method as free of side effects, in every `Tool` that is made of it."""
    function.read_only = True  # type: ignore[attr-defined]
    return function


class Tool:
    """One operation that reports its raw result. What the result means is up to the `Env`.

    Args:
        function: What a `functools.partial` has bound, the model neither sees nor sets.
        parameters: A JSON schema of the arguments, in place of the function's signature.
        idempotent: Whether it is safe to run again after an `InfrastructureError`. By default
            only read-only tools are.
        read_only: Whether it changes nothing, so that an expert need never approve a call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        description: str | None = None,
        *,
        parameters: Mapping[str, Any] | None = None,
        idempotent: bool | None = None,
        read_only: bool = False,
    ):
        self.function, self.name = function, _name(function, name)
        self.read_only = read_only or _own(function, "read_only") is True
        self.idempotent = self.read_only if idempotent is None else idempotent
        docstring = _parse_docstring(inspect.getdoc(_owner(function, "__doc__")) or "")
        notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
        try:
            signature = Signature(function)
            self._arguments = (
                TypedArguments(signature, notes)
                if parameters is None
                else SchemaArguments(signature, parameters)
            )
        except ValueError as error:
            raise UserError(f"{self.name} cannot be a tool: {str(error).rstrip('.')}.") from error
        self._positional = [p for p in signature.named.values() if p.kind is p.POSITIONAL_ONLY]
        description = description or (docstring.description or "").strip()
        self.schema = tool_schema(self.name, description, self._arguments.schema)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the function takes them. A `ValueError` tells the model what is off."""
        # A copy, since a tool that changed its arguments would rewrite the conversation.
        checked, faults = self._arguments.read(deepcopy(arguments))
        _refuse(self.name, faults)
        return checked

    async def run(self, arguments: dict[str, Any]) -> str:
        """The result as text. A failure is a result too, unless it is the infrastructure's."""
        named = dict(arguments)
        positional = [named.pop(p.name, p.default) for p in self._positional]
        call = call_with_retries if self.idempotent else call_once
        try:
            result = await call(self.function, *positional, **named)
            if isinstance(result, str):
                return as_text(result)
            # Reading a generator or a cursor runs the user's code, which needs its own thread.
            return str(await call_once(as_text, result))
        except (InfrastructureError, StopRun):
            raise
        except Exception as error:
            return redacted_error(as_text(f"Error: {type(error).__name__}: {error}"))


ToolLike = Tool | Callable[..., Any]


def as_tool(tool: ToolLike) -> Tool:
    return tool if isinstance(tool, Tool) else Tool(tool)


class Toolbox:
    """An episode's tools. A function that is offered at every step is made into a tool once."""

    def __init__(self) -> None:
        self._made = lru_cache(maxsize=256)(lambda function, *_: Tool(function))

    def of(self, tools: Sequence[ToolLike | ToolSchema]) -> list[Tool | ToolSchema]:
        return [tool if isinstance(tool, dict | Tool) else self._of(tool) for tool in tools]

    def _of(self, function: Callable[..., Any]) -> Tool:
        # A method can wrap what is no function, as `functools.cache` makes it do.
        if inspect.isfunction(own := getattr(function, "__func__", function)):
            inner = inspect.unwrap(own)
            types = get_annotations(own, format=Format.FORWARDREF)
            named = (getattr(inner, "__kwdefaults__", None) or {}, types, vars(own))
            parts = (own.__name__, own.__doc__, getattr(inner, "__defaults__", None))
            key = (*parts, *(pair for fields in named for pair in fields.items()))
            with suppress(TypeError):  # a default that can change, as a list can
                hash(key)
                return self._made(function, key, repr(key))  # 1 equals True, but is shown otherwise
        return Tool(function)


def schemas(tools: Sequence[ToolLike | ToolSchema]) -> list[ToolSchema]:
    return [tool if isinstance(tool, dict) else as_tool(tool).schema for tool in tools]


def checked_arguments(call: ToolCall, tools: Mapping[str, Tool | ToolSchema]) -> dict[str, Any]:
    """The arguments as the called tool takes them. A `ValueError` tells the model what is off."""
    if call.error:
        raise ValueError(call.error)
    if call.name not in tools:
        raise ValueError(f"no tool {call.name!r}; the tools are {', '.join(tools)}")
    if isinstance(tool := tools[call.name], Tool):
        return tool.check(call.arguments)
    schema = json_schema.parameters_of(call.name, [tool]) or {}
    _refuse(call.name, json_schema.faults(schema, call.arguments))
    return call.arguments


def with_errors(calls: list[ToolCall], tools: Sequence[ToolLike | ToolSchema]) -> list[ToolCall]:
    """The calls as written, with `error` set on each that names no tool or has bad arguments."""
    if not calls:
        return []
    made = [tool if isinstance(tool, dict) else as_tool(tool) for tool in tools]
    names = (json_schema.function_of(schema)["name"] for schema in schemas(made))
    by_name = dict(zip(names, made, strict=True))
    judged = list(calls)
    for number, call in enumerate(calls):
        try:
            checked_arguments(call, by_name)
        except ValueError as error:
            judged[number] = replace(call, error=str(error))
    return judged


def _refuse(name: str, faults: list[str]) -> None:
    if faults:
        raise ValueError(f"bad arguments for {name}: {'; '.join(faults)}")


def _name(function: object, given: str | None) -> str:
    if isinstance(function, Mapping):
        raise UserError(
            "A schema has no function to run. Give it one: "
            'Tool(function, name="...", description="...", parameters=SCHEMA).'
        )
    name = given or _own(function, "__name__")
    if not callable(function) or name in (None, "<lambda>"):
        # Not its repr, which for a partial shows the bound values.
        raise UserError(
            f"This {type(function).__name__} cannot be a tool: give a named function, "
            'or Tool(function, name="...").'
        )
    if not (isinstance(name, str) and re.fullmatch(json_schema.NAME, name)):
        raise UserError(
            f"{name!r} cannot be a tool's name: a call could not be read back if the name held "
            "a space, a bracket, a quote or a backslash."
        )
    return name


def _owner(function: object, attribute: str) -> object:
    """A partial if the attribute was set on it, and otherwise the function within it."""
    while isinstance(function, partial) and attribute not in vars(function):
        function = function.func
    return function


def _own(function: object, attribute: str) -> Any:
    return getattr(_owner(function, attribute), attribute, None)
