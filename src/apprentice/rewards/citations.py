"""Citations such as [1], checked against what an episode really retrieved."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_CITATION = re.compile(r"\[(\d{1,6}(?:, ?\d{1,6})*)\]")


@dataclass(frozen=True)
class Cited:
    answer: str
    """The reply without its citations."""
    invented: int
    """How many name a passage that was never shown."""
    support: float
    """F1 of the citations against the evidence, so that citing everything does not pay."""


def read_citations(reply: str, supports: Sequence[bool], needed: int) -> Cited:
    """`supports` says of each passage shown, from [1] on, whether it is among the `needed`."""
    numbers = {int(n) for group in _CITATION.findall(reply) for n in group.split(",")}
    real = [number for number in numbers if 1 <= number <= len(supports)]
    good = sum(supports[number - 1] for number in real)
    support = 2 * good / (len(numbers) + needed) if good else 0.0
    return Cited(_CITATION.sub("", reply).strip(), len(numbers) - len(real), min(1.0, support))
