"""The right answers that graders are given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from apprentice.core.values import is_missing
from apprentice.errors import BrokenReference

Reference = str | float | Iterable[Any]
"""The right answer, or several that are each right. verl's files may put them under `target`."""

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))


class Placeholder(str, ABC):
    """Stands where the right answer is not known, as for a served question."""

    @abstractmethod
    def for_grading(self, answer: str) -> str:
        """What to compare the answer with."""


def references(reference: object, answer: str = "") -> list[str]:
    """Each right answer as text. Of several, a blank one is an alias that was left unfilled."""
    texts = [t.for_grading(answer) if isinstance(t, Placeholder) else t for t in _texts(reference)]
    texts = [text for text in texts if text.translate(_INVISIBLE).strip()]
    if not texts:
        raise BrokenReference(f"the reference answer is empty ({reference!r:.60})")
    return texts


def _texts(reference: object) -> list[str]:
    if isinstance(reference, Placeholder):
        return [reference]
    if isinstance(reference, Mapping):
        if "target" not in reference:
            raise BrokenReference(f"a reference is text, a number or a list, not {reference!r:.60}")
        return _texts(reference["target"])
    if isinstance(reference, bytes):
        return [reference.decode()]
    if isinstance(reference, Iterable) and not isinstance(reference, str):
        return [text for option in reference for text in _texts(option)]
    if is_missing(reference):
        raise BrokenReference(f"the reference answer is missing ({reference!r})")
    if isinstance(reference, float) and not reference.is_integer():
        # A sum such as 0.1 + 0.2 is also 0.3, from which only rounding parts it.
        short = f"{reference:.10g}"
        if 0 < abs(float(short) - reference) <= 2 * math.ulp(reference):
            return [str(reference), short]
    return [str(reference)]
