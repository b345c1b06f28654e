"""The `answer` of a served task. An agent may take it early, so its use shows that it grades."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from apprentice.rewards.references import Placeholder

STAND_IN = "0"
"""A reward for a step on the way needs some reference, or the agent could not go on."""


def _telling(method: Callable[..., Any]) -> Any:
    def use(self: UnknownAnswer, *arguments: Any, **options: Any) -> Any:
        self.on_use(None)
        result = method(self, *arguments, **options)
        return self if isinstance(result, str) and not result else result

    return use


class UnknownAnswer(Placeholder):
    """An empty text that tells when it is compared or converted."""

    def __init__(self) -> None:
        self.on_use: Callable[[str | None], None] = lambda graded: None
        """A built-in grader also tells which text it grades."""

    def for_grading(self, answer: str) -> str:
        self.on_use(answer)
        return STAND_IN

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()

    __hash__ = object.__hash__  # a cache must not compare it with another episode's
    __eq__, __ne__ = _telling(str.__eq__), _telling(str.__ne__)
    __contains__, __iter__ = _telling(str.__contains__), _telling(str.__iter__)
    __str__, __format__ = _telling(str.__str__), _telling(str.__format__)
    __int__, __float__ = _telling(lambda _: int(STAND_IN)), _telling(lambda _: float(STAND_IN))
    strip, split, replace = _telling(str.strip), _telling(str.split), _telling(str.replace)
    lower, upper, casefold = _telling(str.lower), _telling(str.upper), _telling(str.casefold)
