"""Testing a model's code so that it cannot fake the result.

The sandbox gets only each test's call. The expected value stays outside, and is compared with
the plain data that comes back. Exiting early, or an object that equals everything, passes nothing.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from apprentice.tools import Sandbox

_HARNESS = """
import contextlib, io
def plain(value):
    if isinstance(value, dict):
        return {{plain(key): plain(item) for key, item in value.items()}}
    kinds = (kind for kind in (list, tuple, set) if isinstance(value, kind))
    return next((kind(map(plain, value)) for kind in kinds), value)
names = {{"__name__": "solution"}}
with contextlib.redirect_stdout(io.StringIO()):
    exec(compile({code!r}, "code", "exec"), names)
for call in {calls!r}:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            result = repr(plain(eval(call, names)))
    except Exception as error:
        result = f"{{type(error).__name__}}: {{error}}"
    print(ascii(result))
"""
_UNREADABLE = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)


@dataclass(frozen=True)
class Case:
    call: str
    expected: object

    @classmethod
    def parse(cls, test: str) -> Case:
        """From `assert CALL == LITERAL`. Any other test raises a `ValueError`."""
        try:
            match ast.parse(test.strip()).body:
                case [ast.Assert(ast.Compare(call, [ast.Eq()], [expected]))]:
                    return cls(ast.unparse(call), ast.literal_eval(expected))
        except _UNREADABLE:
            pass
        raise ValueError(f"a test must be `assert CALL == LITERAL`, not {test!r:.80}")


def code_in(reply: str) -> str:
    """The first fenced block, of which one fence may be missing, or else the whole reply."""
    before, fence, rest = reply.partition("```")
    if not fence or ("```" not in rest and re.search(r"^def ", before, re.MULTILINE)):
        return before
    return re.sub(r"\A(\w* *\n|python )", "", rest.partition("```")[0])


def failures(sandbox: Sandbox, code: str, tests: Sequence[str]) -> list[str]:
    """What went wrong, in words for the model, for each test that did not pass."""
    cases = [Case.parse(test) for test in tests]
    room = sum(4 * len(ascii(case.expected)) for case in cases)
    ran = sandbox.run(_HARNESS.format(code=code, calls=[case.call for case in cases]), room)
    lines = [*ran.output.splitlines(), *[""] * len(cases)]
    faults = []
    for case, line in zip(cases, lines, strict=False):
        shown = ran.error or "nothing"
        try:
            shown = ast.literal_eval(line)
            if ast.literal_eval(shown) == case.expected:
                continue
        except _UNREADABLE:
            pass
        faults.append(f"{case.call} gave {shown!s:.200}, not {case.expected!r}")
    return faults
