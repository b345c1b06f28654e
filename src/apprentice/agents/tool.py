"""A plain function as a tool: its schema for the model, and checks on what the model sends."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import lru_cache
from typing import Any

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from apprentice.agents.calling import call_with_retries
from apprentice.chat.messages import ToolSchema, shorten
from apprentice.errors import InfrastructureError, UserError
from apprentice.redaction import redacted_error

MAX_RESULT_CHARS = 1_000_000
"""No more of a result is kept, even for a process reward to read."""


class Tool:
    """One operation that reports its raw result. What the result means is up to the `Env`."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        description: str | None = None,
    ):
        self.function = function
        self.name = name or getattr(function, "__name__", "")
        if not callable(function) or not self.name.replace("-", "_").isidentifier():
            raise UserError(
                f"{function!r} cannot be a tool: give a named function, "
                'or Tool(function, name="...").'
            )
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
        signature = inspect.signature(function).parameters.values()
        self._positional = [p.name for p in signature if p.kind is p.POSITIONAL_ONLY]
        arguments = tuple(
            (p.name, _annotation(p, function), _default(p), notes.get(p.name))
            for p in signature
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        )
        try:
            self._arguments, parameters = _cached_arguments_model(arguments)
        except TypeError:  # an unhashable default
            self._arguments, parameters = _arguments_model(arguments)
        self.schema: ToolSchema = {
            "type": "function",
            "function": {
                "name": self.name,
                "description": description or (docstring.description or "").strip(),
                "parameters": parameters,
            },
        }

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the function takes them. A `ValueError` tells the model what is off."""
        try:
            # A copy, since a tool that changed its arguments would rewrite the conversation.
            checked = self._arguments.model_validate(deepcopy(arguments))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError(f"bad arguments for {self.name}: {'; '.join(faults)}") from None
        fields = self._arguments.model_fields
        return {str(field.alias): getattr(checked, key) for key, field in fields.items()}

    async def run(self, arguments: dict[str, Any]) -> str:
        """The result as text. A failure is a result too, unless it is the infrastructure's."""
        named = dict(arguments)
        positional = [named.pop(name) for name in self._positional]
        try:
            return _as_text(await call_with_retries(self.function, *positional, **named))
        except InfrastructureError:
            raise
        except Exception as error:
            return redacted_error(_as_text(f"Error: {type(error).__name__}: {error}"))


ToolLike = Tool | Callable[..., Any]


def as_tool(tool: ToolLike) -> Tool:
    return tool if isinstance(tool, Tool) else Tool(tool)


def schemas(tools: Sequence[ToolLike | ToolSchema]) -> list[ToolSchema]:
    return [tool if isinstance(tool, dict) else as_tool(tool).schema for tool in tools]


def _as_text(result: object) -> str:
    if isinstance(result, bytes):
        result = result.decode(errors="replace")
    if not isinstance(result, str):
        result = json.dumps(result, ensure_ascii=False, default=str)
    # Tokenizers refuse lone surrogates.
    return shorten(result, MAX_RESULT_CHARS).encode(errors="replace").decode()


def _annotation(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    if isinstance(parameter.annotation, str):
        return inspect.signature(function, eval_str=True).parameters[parameter.name].annotation
    return parameter.annotation


def _default(parameter: inspect.Parameter) -> Any:
    return ... if parameter.default is parameter.empty else parameter.default


class _WithoutTitles(GenerateJsonSchema):
    """Titles repeat the names, and every token of a schema is in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _arguments_model(
    arguments: tuple[tuple[str, Any, Any, str | None], ...],
) -> tuple[type[BaseModel], dict[str, Any]]:
    # Aliases let an argument be called "json" or "schema", which pydantic keeps for itself.
    fields: dict[str, Any] = {
        f"argument_{name}": (annotation, Field(default, alias=name, description=note))
        for name, annotation, default, note in arguments
    }
    model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    kept = {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
    return model, {"type": "object", **kept}


# Tools are often closures, made anew for every episode.
_cached_arguments_model = lru_cache(maxsize=256)(_arguments_model)
