"""What `failures` runs in the sandbox, as source. It can use only the standard library."""

import os
import sys
from collections import UserList, UserString
from collections.abc import Mapping, Set
from contextlib import suppress
from types import ModuleType
from typing import Any

FILE = "/tmp/solution.py"


def literal(value: Any) -> str:
    """The literal that a standard value equals. No object's `__eq__` or `__repr__` is believed."""
    if value is None or value is ...:
        return "None" if value is None else "..."
    if isinstance(value, int):
        return hex(value)  # which has no limit on its digits
    if isinstance(value, float | complex):
        return repr(complex(value) if value.imag else value.real).replace("inf", "1e999")
    if isinstance(value, str):
        return str.__repr__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return repr(bytes(value))
    if isinstance(value, UserList | UserString):
        return literal(value.data)
    if type(value).__module__ in ("fractions", "decimal"):
        for plain in (int, float):
            with suppress(OverflowError):
                if plain(value) == value:
                    return literal(plain(value))
    if isinstance(value, Mapping):
        return "{" + "".join(f"{literal(k)}:{literal(v)}," for k, v in value.items()) + "}"
    for kind, form in ((list, "[%s]"), (tuple, "(%s)"), (Set, "{%s}")):
        if isinstance(value, kind):
            items = "".join(f"{literal(item)}," for item in value)
            return form % items if items or kind is not Set else "set()"
    raise TypeError("it equals no literal")


def described(error: BaseException) -> str:
    from traceback import extract_tb  # slow to import, and needed only after a failure

    own = [frame for frame in extract_tb(error.__traceback__) if frame.filename == FILE]
    place = f" (line {own[-1].lineno}: {own[-1].line})" if own else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place


def result(call: str, names: dict[str, Any]) -> tuple[str, str]:
    """For the model to read, and as a literal, which is empty if there is none."""
    try:
        value = eval(call, names)
    except BaseException as error:
        return described(error), ""
    written = shown = ""
    with suppress(Exception):
        written = literal(value)
    with suppress(Exception):
        shown = repr(value)
    return shown or f"a {type(value).__name__}", written


def report(code: str, calls: list[str]) -> None:
    """Import the code as a module, and print one line for each call."""
    with open(os.dup(1), "w", buffering=1) as out:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what the code prints is no result
        with open(FILE, "w", errors="replace") as file:
            file.write(code)
        module = sys.modules["solution"] = ModuleType("solution")
        module.__file__, failure = FILE, None
        try:
            exec(compile(code, FILE, "exec"), vars(module))
        except BaseException as error:
            failure = described(error), ""
        for call in calls:
            shown, written = failure or result(call, vars(module))
            print(ascii((shown[:200], written)), file=out)
