"""How a setting is declared: a field of a group, with its marks and a docstring for the manual."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from pydantic import BaseModel, ConfigDict


class Mark(Flag):
    FREE = auto()  # may change on a resume: it says how far or by what means a run goes
    FIXED = auto()  # evaluation and serving must keep the value that training had
    EVALUATED = auto()  # read by evaluation
    SERVED = auto()  # read by serving
    PLAYED = EVALUATED | SERVED
    PATH = auto()
    MODEL = auto()  # a Hub id or a folder
    SOURCE = auto()  # records, or where to read them
    CODE = auto()


@dataclass(frozen=True)
class Idle:
    """When a setting has no effect. Changing it then brings a caution, or is refused."""

    reason: str
    when: Callable[[Any], object]  # is given the recipe
    refused: bool = False


class Group(BaseModel):
    """One feature's settings. It inherits those that it checks. Its docstring is `Title. Text`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def declared[T](settings: type[Group], kind: type[T]) -> list[tuple[str, T]]:
    """Each `Mark`, or each `Idle`, with the name of its setting."""
    fields = settings.model_fields.items()
    return [(name, it) for name, field in fields for it in field.metadata if isinstance(it, kind)]


def marked(settings: type[Group], marks: Mark) -> tuple[str, ...]:
    """The settings that have any of these marks."""
    return tuple(name for name, own in declared(settings, Mark) if own & marks)
