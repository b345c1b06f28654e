"""Several aims at once, under constraints that no gain can buy off."""

import math
from collections.abc import Mapping

from apprentice.episode import Score


def constrained(objectives: Mapping[str, float], constraints: Mapping[str, bool]) -> Score:
    """0 unless every constraint holds, and then the product of the objectives, each from 0 to 1.

    A sum would let the easiest objective stand in for the rest. Every part is also a metric.
    """
    product = math.prod(min(1.0, max(0.0, value)) for value in objectives.values())
    return Score(float(all(constraints.values())) * product, {**objectives, **constraints})
