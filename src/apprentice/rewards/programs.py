"""Testing a model's code so that it cannot fake the result.

The sandbox gets only each test's call. The expected value stays outside, and is compared with
the plain data that comes back. Exiting early, or an object that equals everything, passes nothing.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import TYPE_CHECKING

from apprentice.errors import BrokenReference
from apprentice.rewards.references import references

if TYPE_CHECKING:
    from apprentice.tools import Sandbox

_HARNESS = files(__package__).joinpath("harness.py").read_text(encoding="utf-8")
_UNREADABLE = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
_ROOM_FOR_A_MESSAGE = 2500


@dataclass(frozen=True)
class Case:
    call: str
    expected: object

    @classmethod
    def parse(cls, test: str) -> Case:
        """From `assert CALL == LITERAL`. Any other test raises a `ValueError`."""
        with suppress(*_UNREADABLE):
            match ast.parse(test.strip()).body:
                case [ast.Assert(ast.Compare(call, [ast.Eq()], [expected]))]:
                    return cls(ast.unparse(call), ast.literal_eval(expected))
        raise BrokenReference(f"a test must be `assert CALL == LITERAL`, not {test!r:.80}")


def failures(sandbox: Sandbox, code: str, tests: Sequence[str]) -> list[str]:
    """What went wrong, in words for the model, for each test that did not pass."""
    cases = [Case.parse(test) for test in references(tests)]
    room = sum(4 * len(ascii(case.expected)) + _ROOM_FOR_A_MESSAGE for case in cases)
    ran = sandbox.run(f"{_HARNESS}\nreport({code!r}, {[case.call for case in cases]!r})", room)
    lines = [*ran.output.splitlines(), *[""] * len(cases)]
    faults = []
    for case, line in zip(cases, lines, strict=False):
        shown = (ran.error or "nothing").rpartition("\n")[2]
        with suppress(*_UNREADABLE):
            shown, literal = ast.literal_eval(line)
            if ast.literal_eval(literal) == case.expected:
                continue
        faults.append(f"{case.call} gave {shown!s:.200}, not {case.expected!r}")
    return faults
