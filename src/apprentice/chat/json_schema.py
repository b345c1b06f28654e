"""What a tool's JSON schema says about a call's arguments. Nothing here fetches a URL."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from apprentice.chat.messages import Schemas, ToolSchema

if TYPE_CHECKING:
    from jsonschema import ValidationError

NAME = r"""[^\s<>{}\[\]()"'\\]++"""
"""The names of tools that every call format can carry."""


def function_of(tool: ToolSchema) -> dict[str, Any]:
    """The name, description and parameters, which templates also take without their wrapper."""
    function: dict[str, Any] = tool.get("function", tool)
    return function


def parameters_of(name: object, tools: Schemas) -> dict[str, Any] | None:
    """The schema of the named tool's arguments, or `None` if there is no such tool."""
    named = (function for function in map(function_of, tools) if function.get("name") == name)
    return next((function.get("parameters") or {} for function in named), None)


def errors(schema: dict[str, Any], arguments: dict[str, Any]) -> list[ValidationError]:
    """A part of the schema that makes no sense demands nothing: it is not the model's mistake."""
    from referencing import Registry

    # Without a registry of its own, a validator downloads whatever a `$ref` names.
    validator = _forgiving(_dialect(schema))(schema, registry=Registry())
    try:
        return list(validator.iter_errors(arguments))
    except RecursionError:  # references in a circle
        return []


def faults(schema: dict[str, Any], arguments: dict[str, Any]) -> list[str]:
    """The errors in words for the model."""
    from jsonschema.exceptions import best_match

    found = (best_match([error]) for error in errors(schema, arguments))
    return [fault_at(error.absolute_path, error.message) for error in found]


def fault_at(path: Sequence[object], message: str) -> str:
    return f"{'.'.join(map(str, path))}: {message}" if path else message


def declared_names(schema: dict[str, Any]) -> frozenset[str]:
    """The properties that a schema names anywhere. A `ValueError` says why it cannot be used."""
    return _declared_names(json.dumps(schema, allow_nan=False))


@lru_cache(maxsize=1024)  # checking a schema takes milliseconds, and each episode makes its tools
def _declared_names(text: str) -> frozenset[str]:
    from jsonschema import SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with

    schema = json.loads(text)
    dialect = _dialect(schema)
    try:
        dialect.check_schema(schema)
    except SchemaError as error:
        raise ValueError(fault_at(error.absolute_path, error.message)) from None
    specification = specification_with(dialect.META_SCHEMA["$schema"])
    root = specification.create_resource(schema)
    parts = [(root, Registry().resolver_with_root(root))]
    names: set[str] = set()
    followed: set[str] = set()
    while parts:
        part, resolver = parts.pop()
        if not isinstance(part.contents, dict):
            continue
        names.update(part.contents.get("properties", ()))
        parts += [(child, resolver.in_subresource(child)) for child in part.subresources()]
        if (reference := part.contents.get("$ref")) and reference not in followed:
            followed.add(reference)
            try:
                target = resolver.lookup(reference)
            except Unresolvable:
                raise ValueError(f"the $ref {reference!r} is not within the schema") from None
            parts.append((specification.create_resource(target.contents), target.resolver))
    return frozenset(names)


def _dialect(schema: dict[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.validator_for({"$schema": str(schema.get("$schema"))}, Draft202012Validator)


@cache
def _forgiving(dialect: Any) -> Any:
    """Clients send schemas that no one has checked, with types such as "dict" or "float"."""
    from jsonschema import validators

    def forgiving(keyword: Callable[..., Any]) -> Callable[..., Iterator[ValidationError]]:
        def check(*arguments: Any) -> Iterator[ValidationError]:
            try:
                yield from keyword(*arguments) or ()
            except RecursionError:
                raise
            except Exception:
                return

        return check

    keywords = {name: forgiving(keyword) for name, keyword in dialect.VALIDATORS.items()}
    return validators.extend(dialect, keywords)
