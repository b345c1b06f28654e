"""Which checkpoint did best on the validation tasks."""

from collections.abc import Mapping, Sequence
from math import fsum

MOST_MISSING = 0.05
"""Two policies are compared only if at most this share of the tasks lacks a score on a side."""

Outcomes = Sequence[float | None]


def best_of(validations: Mapping[int, Outcomes]) -> int | None:
    """Of equals the latest. None if too many scores are missing for any comparison."""
    whole = [update for update, own in sorted(validations.items()) if _lead(own, own) is not None]
    if len(whole) < min(2, len(validations)) or not whole:
        return None
    best, *others = whole
    for update in others:
        if (lead := _lead(validations[update], validations[best])) is not None and lead >= 0:
            best = update
    return best


def _lead(one: Outcomes, other: Outcomes) -> float | None:
    leads = [a - b for a, b in zip(one, other, strict=True) if a is not None and b is not None]
    return fsum(leads) if len(one) - len(leads) <= MOST_MISSING * len(one) else None
