"""The decision to ask, as an episode is told it: a confidence in each draft, and a threshold."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Signs = Mapping[str, float]
"""What can be seen of a draft, by name. See `confidence/signs.py`."""

ANSWER = "(answer)"
"""No tool can have this name."""
REPEATS = "repeats an answer"
"""The draft is the expert's own answer to this very question."""
_PLACES_TOLD_APART = 4
PRIOR: Signs = {"odds": 1.0, "after an error": -3.0, "unfinished": -3.0}
"""The model's own probability, unless something went wrong. Calibration may see too few such cases
to learn from, and a model that was shown only successes is as sure as ever after one."""


def kind_of(is_first_step: bool, role: str, tool: str, earlier_drafts: int = 0) -> str:
    """Drafts of one kind share their weights, and what the expert makes of the task from there."""
    number = f"+{min(earlier_drafts, _PLACES_TOLD_APART)}" if earlier_drafts else ""
    return f"{'first' if is_first_step else 'later'}{number} {role} {tool}"


def tool_of(kind: str) -> str:
    return kind.rpartition(" ")[2]


@dataclass(frozen=True)
class Confidence:
    """The outcome that an episode can expect if it goes on from a draft without help."""

    weights: Mapping[str, Signs] = field(default_factory=dict)
    """Of a logistic regression for each kind of draft."""
    lowest: float = 0.0
    highest: float = 1.0
    repeated: float = 1.0
    """Of a draft that repeats an answer, which is as good however unlikely its words are."""

    def of(self, kind: str, signs: Signs) -> float:
        if REPEATS in signs:
            return self.repeated
        weights = self.weights.get(kind, PRIOR)
        odds = sum(value * weights.get(name, 0.0) for name, value in signs.items())
        return self.lowest + (self.highest - self.lowest) * (1 + math.tanh(odds / 2)) / 2


@dataclass(frozen=True)
class Gate:
    """By default it only measures, and never asks."""

    confidence: Confidence = field(default_factory=Confidence)
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """By kind of draft, and for kinds that calibration did not meet, by tool."""
    forced_at: int | None = None
    """The number of the one draft that goes to the expert, whatever its confidence."""
    permits: Callable[[float], bool] | None = None
    """A budget, which is told the confidence of a draft that would otherwise go."""

    def threshold(self, kind: str) -> float:
        return self.thresholds.get(kind, self.thresholds.get(tool_of(kind), -math.inf))

    def opens(self, kind: str, confidence: float, number: int, is_urgent: bool = False) -> bool:
        if self.forced_at is not None:
            return number == self.forced_at
        if confidence >= self.threshold(kind):
            return False
        return not self.permits or self.permits(-math.inf if is_urgent else confidence)
