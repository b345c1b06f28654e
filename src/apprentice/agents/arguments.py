"""What a tool takes, read from its function's signature or from a JSON schema."""

import inspect
import json
import sys
from annotationlib import Format
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import Placeholder, lru_cache, partial
from inspect import Parameter
from types import MethodType, SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from apprentice.chat import json_schema
from apprentice.errors import first_line

# Lets an argument be called "json" or "schema", which pydantic keeps for itself.
_PREFIX = "argument_"


def parameters_of(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    """Its annotations may name types that only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


class Signature:
    """A function's parameters, apart from those that a `functools.partial` has bound."""

    def __init__(self, function: Callable[..., Any]):
        partials = []
        while isinstance(function := inspect.unwrap(function, stop=_has_own_signature), partial):
            partials.append(function)
            function = function.func
        self.innermost = function
        parameters = list(parameters_of(function).values())
        self.bound: set[str] = set()
        for layer in reversed(partials):
            if any(value is Placeholder for value in layer.args):
                raise ValueError("a Placeholder cannot be filled; bind the other arguments by name")
            filled = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][: len(layer.args)]
            self.bound |= {*filled, *layer.keywords}
            parameters = [p for p in parameters if p.name not in self.bound]
        kinds = {parameter.kind: parameter for parameter in parameters}
        variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self.more_positions, self.more_names = map(kinds.get, variadic)
        self.named = {p.name: p for p in parameters if p.kind not in variadic}

    def annotation(self, parameter: Parameter) -> Any:
        """Each is evaluated alone: the types of the result and of bound values need not exist."""
        if parameter.annotation is parameter.empty:
            return Any
        module = sys.modules.get(self.innermost.__module__)
        code = self.innermost if inspect.isroutine(self.innermost) else self.innermost.__call__
        names = getattr(inspect.unwrap(code), "__globals__", getattr(module, "__dict__", {}))
        alone = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            return get_type_hints(alone, names, include_extras=True)["it"]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise ValueError(f"the type of {parameter.name} cannot be read: {error}") from error


def _has_own_signature(function: object) -> bool:
    return isinstance(function, partial | MethodType) or hasattr(function, "__signature__")


class SchemaArguments:
    """Arguments that jsonschema checks, and that reach the function as they were written."""

    def __init__(self, signature: Signature, schema: Mapping[str, Any]):
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise ValueError('parameters must be a JSON schema with "type": "object"')
        try:
            self.schema: dict[str, Any] = json.loads(json.dumps(dict(schema)))
            declared = json_schema.declared_names(self.schema)
        except (ValueError, TypeError) as error:
            raise ValueError(f"parameters is not a usable JSON schema: {error}") from None
        self._signature = signature
        # A schema lets through names that it does not mention, which must not reach these.
        self._kept_back = signature.bound | (signature.named.keys() - declared)
        if unknown := self._unknown(self.schema.get("properties", {})):
            raise ValueError(f"the schema has {unknown[0]!r}, which the function does not take")
        for name, parameter in signature.named.items():
            if parameter.default is parameter.empty and name not in declared:
                raise ValueError(f"the function needs {name!r}, which the schema does not have")

    def read(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The arguments as the function takes them, and their faults."""
        faults = json_schema.faults(self.schema, arguments)
        faults = faults or list(map(_not_permitted, self._unknown(arguments)))
        filled = dict(arguments)
        for name, parameter in self._signature.named.items():
            if name not in arguments and isinstance(own := parameter.default, FieldInfo):
                if own.is_required():
                    return {}, faults or [f"{name}: Field required"]
                filled[name] = own.get_default(call_default_factory=True, validated_data=filled)
        return filled, faults

    def _unknown(self, names: Mapping[str, Any]) -> list[str]:
        takes_any, named = self._signature.more_names, self._signature.named
        return [n for n in names if n in self._kept_back or not (takes_any or n in named)]


class TypedArguments:
    """Arguments that pydantic checks and converts. `notes` are the docstring's words on each."""

    def __init__(self, signature: Signature, notes: Mapping[str, str | None]):
        more = signature.more_names
        if signature.more_positions:
            raise ValueError(
                f"a model names its arguments, so it cannot fill *{signature.more_positions.name}. "
                "Take a list, or give parameters=SCHEMA"
            )
        if more and more.annotation is more.empty and not signature.named:
            raise ValueError(
                f"**{more.name} does not tell a model what to send. "
                "Name the parameters, or give parameters=SCHEMA"
            )
        named = signature.named.items()
        fields = tuple((n, signature.annotation(p), p.default, notes.get(n)) for n, p in named)
        plan = _Plan(fields, more and signature.annotation(more))
        try:
            self._model, self.schema = (_cached_model if plan.key else _model)(plan)
        except PydanticUserError as error:
            raise ValueError(
                "a model cannot write one of its arguments as JSON. Bind that one with "
                f"functools.partial. Pydantic says: {first_line(error).partition('. Set `')[0]}"
            ) from error
        self._taken = signature.bound | signature.named.keys()

    def read(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The arguments as the function takes them, and their faults."""
        try:
            # As JSON, which has no other way to write a strict model's date or tuple.
            checked = self._model.model_validate_json(json.dumps(arguments, default=str))
        except ValidationError as error:
            return {}, [json_schema.fault_at(e["loc"], e["msg"]) for e in error.errors()]
        more = checked.model_extra or {}
        named = {_unprefixed(key): getattr(checked, key) for key in self._model.model_fields}
        return named | more, [_not_permitted(name) for name in more if name in self._taken]


def _not_permitted(name: str) -> str:
    return f"{name}: Extra inputs are not permitted"  # as pydantic puts it


def _unprefixed(name: str) -> str:
    return name.removeprefix(_PREFIX)


@dataclass(unsafe_hash=True)
class _Plan:
    """All that decides a model of arguments. Equal plans give the same model and schema."""

    fields: tuple[tuple[str, Any, Any, str | None], ...] = field(compare=False)
    type_of_more: Any = field(compare=False)
    key: Hashable = None
    """`None` if a default can change, as a list can, so that the model must not be shared."""

    def __post_init__(self) -> None:
        with suppress(TypeError):
            self.key = _key((self.fields, self.type_of_more))


def _key(value: Any) -> Any:
    """Python's own equality has 1 equal to True, and `int | str` to `str | int`."""
    if isinstance(value, FieldInfo):
        parts = value.asdict()
        return repr(parts["metadata"]), _key((parts["annotation"], *parts["attributes"].values()))
    if origin := get_origin(value):
        return origin, *map(_key, get_args(value))
    if type(value) is tuple:
        return tuple, *map(_key, value)
    hash(value)  # before the repr of what may be a large table
    return type(value), value, repr(value)


class _WithoutTitles(GenerateJsonSchema):
    """Titles repeat the names, and every token of a schema is in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _model(plan: _Plan) -> tuple[type[BaseModel], dict[str, Any]]:
    fields: dict[str, Any] = {}
    for name, annotation, default, note in plan.fields:
        is_annotated = get_origin(annotation) is Annotated
        kind, *details = get_args(annotation) if is_annotated else [annotation]
        note = note or next((text for text in details if isinstance(text, str)), None)
        # The note stands first, so that a description in the function's own `Field` replaces it.
        described = Annotated[kind, Field(description=note), *details]  # type: ignore[valid-type]
        is_required = default is Parameter.empty or default is ...
        fields[_PREFIX + name] = described if is_required else (described, default)
    if takes_more := plan.type_of_more is not None:
        fields["__pydantic_extra__"] = dict[str, plan.type_of_more]  # type: ignore[name-defined]
    config = ConfigDict(extra="allow" if takes_more else "forbid", alias_generator=_unprefixed)
    model = create_model("Arguments", __config__=config, **fields)
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    keys = ("properties", "required", "additionalProperties", "$defs")
    kept = {key: schema[key] for key in keys if isinstance(schema.get(key), dict | list)}
    return model, {"type": "object"} | kept


# Tools are often closures, made anew for every episode.
_cached_model = lru_cache(maxsize=256)(_model)
