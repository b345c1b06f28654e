"""What held-out tasks showed of the agent and its expert, and what follows from it at any cost.

The agent asks when k < e - cost + w. Its confidence is k, and the expert's mean outcome is e. An
answer that is stored serves `reuse` later tasks as well, which share its cost. So its worth to them
is w = cost * reuse / (1 + reuse).
"""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Literal, NamedTuple, Self

from pydantic import TypeAdapter

from apprentice.advice.gate import ANSWER, Confidence, Gate, tool_of
from apprentice.core.files import atomically, explaining_damage

FILE = "calibration.json"
"""In a checkpoint."""

FEWEST_TRIALS = 30
"""Fewer cannot show that a trivial policy is the better one."""

Way = Literal["when unsure", "always", "never"]


class Trial(NamedTuple):
    """A task that the agent worked to its end without asking."""

    drafts: list[tuple[str, float]]
    """The kind of each, and the confidence in it."""
    outcome: float
    outcome_without_memory: float

    def asks_at(self, gate: Gate) -> str | None:
        return next((kind for kind, sure in self.drafts if sure < gate.threshold(kind)), None)


class Prospect(NamedTuple):
    score: float
    advice_rate: float


@dataclass(frozen=True)
class Calibration:
    """By default the confidence is the model's own probability, and the expert is always right."""

    update: int = -1
    conditions: str = ""
    """A digest of the settings that it holds for."""
    confidence: Confidence = field(default_factory=Confidence)
    expert: float = 1.0
    expert_from: Mapping[str, float] = field(default_factory=dict)
    """The expert's mean outcome when they take over at each kind of draft."""
    reuse: float = 0.0
    trials: Sequence[Trial] = ()

    @classmethod
    def read(cls, checkpoint: Path) -> Self | None:
        if not (file := checkpoint / FILE).exists():
            return None
        with explaining_damage(file):
            return TypeAdapter(cls).validate_json(file.read_bytes())

    def write(self, checkpoint: Path) -> None:
        with atomically(checkpoint / FILE) as partial:
            partial.write_bytes(TypeAdapter(type(self)).dump_json(self))

    def with_perfect_expert(self) -> Self:
        """They still cannot undo the harm that was done before they took over."""
        better = self.confidence.highest - self.expert
        by_kind = {kind: outcome + better for kind, outcome in self.expert_from.items()}
        return replace(self, expert=self.confidence.highest, expert_from=by_kind)

    def worth(self, cost: float) -> float:
        return cost * self.reuse / (1 + self.reuse)

    def bar(self, cost: float) -> float:
        """The expected outcome below which asking pays."""
        return self.expert - cost + self.worth(cost)

    def choose(self, cost: float, ask_before: Collection[str] = ()) -> tuple[Way, Gate]:
        """Asking when unsure, unless a trivial policy did at least as well on the trials."""
        unsure = self._when_unsure(cost, ask_before)
        if len(self.trials) < FEWEST_TRIALS:
            return "when unsure", unsure
        # These tools are asked about in any case.
        named = {key: bar for key, bar in unsure.thresholds.items() if tool_of(key) in ask_before}
        at_the_end = dict.fromkeys([ANSWER, *ask_before], certain := self.confidence.highest)
        at_once = dict.fromkeys([*at_the_end, *self.confidence.weights], certain)
        always = [Gate(self.confidence, bars) for bars in (at_the_end, at_once)]
        options: list[tuple[float, Way, Gate]] = [
            (self.never_asking(self.trials), "never", Gate(self.confidence, named)),
            *((self.prospect(gate, cost, self.trials).score, "always", gate) for gate in always),
            (
                self.prospect(unsure, cost, self.trials).score - self._unearned(unsure),
                "when unsure",
                unsure,
            ),
        ]
        _, way, gate = max(options, key=lambda option: round(option[0], 9))
        return way, gate

    def prospect(self, gate: Gate, cost: float, trials: Sequence[Trial]) -> Prospect:
        """What a gate would have made of these trials, if the expert did as well as usual."""
        asked = [trial.asks_at(gate) is not None for trial in trials]
        return Prospect(fmean(self._scores(gate, cost, trials)), fmean(asked))

    def _unearned(self, gate: Gate) -> float:
        """The trials' memory was told of every mistake, and this gate asks about only some."""
        mistakes = [max(0.0, self.expert - trial.outcome) for trial in self.trials]
        passed = [trial.asks_at(gate) is None for trial in self.trials]
        gain = fmean(t.outcome - t.outcome_without_memory for t in self.trials)
        return max(0.0, gain) * fmean(passed, mistakes) if any(mistakes) else 0.0

    def _scores(self, gate: Gate, cost: float, trials: Sequence[Trial]) -> list[float]:
        return [
            self._expert_from(kind) - cost if (kind := trial.asks_at(gate)) else trial.outcome
            for trial in trials
        ]

    @staticmethod
    def never_asking(trials: Sequence[Trial]) -> float:
        return fmean(trial.outcome_without_memory for trial in trials)

    def _expert_from(self, kind: str) -> float:
        return self.expert_from.get(kind, self.expert)

    def _when_unsure(self, cost: float, ask_before: Collection[str]) -> Gate:
        """It asks at answers and not at calls, unless the trials clearly did better otherwise.

        After a harmless call the agent knows more and can still ask. After one whose harm the
        expert cannot undo, it is too late.
        """
        net = cost - self.worth(cost)
        bars = {
            key: self._expert_from(key) - net
            for key in (ANSWER, *ask_before, *self.confidence.weights)
        }
        usual = {key: bar for key, bar in bars.items() if tool_of(key) in (ANSWER, *ask_before)}
        gate = Gate(self.confidence, usual)

        def switched(kind: str) -> Gate:
            bar = bars[kind] if gate.threshold(kind) == -math.inf else -math.inf
            return Gate(self.confidence, {**gate.thresholds, kind: bar})

        def gain(other: Gate) -> float:
            old, new = (self._scores(one, net, self.trials) for one in (gate, other))
            return round(at_least(list(map(operator.sub, new, old)), errors=2), 9)

        free = [kind for kind in self.confidence.weights if tool_of(kind) not in ask_before]
        while free and self.trials and gain(best := max(map(switched, free), key=gain)) > 0:
            gate = best
        return gate


def at_least(values: Sequence[float], errors: float) -> float:
    """Their mean, less so many standard errors."""
    return fmean(values) - errors * pstdev(values) / math.sqrt(len(values))
