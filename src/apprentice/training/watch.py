"""Signs, during training, that a run is learning the wrong thing or nothing.

Each is reported once. All follow from the recorded metrics, so a resumed run says the same.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance
from typing import Any

from rich.console import Console

from apprentice.agents.ability import Ability, Sign
from apprentice.core.text import plain
from apprentice.episode import Ending, Episode
from apprentice.evaluation.transcripts import show_episode
from apprentice.recipe import Recipe

Row = dict[str, Any]

WINDOW = 4
"""The last updates are compared with as many first ones, or with as many of the best."""
_SOLVED = 0.9


@dataclass(frozen=True)
class Change:
    first: list[float]
    last: list[float]

    @property
    def before(self) -> float:
        return fmean(self.first or [0.0])

    @property
    def after(self) -> float:
        return fmean(self.last or [0.0])

    @property
    def rise(self) -> float:
        return self.after - self.before

    @property
    def error(self) -> float:
        if min(len(self.first), len(self.last)) < 2:
            return math.inf
        return math.sqrt(sum(variance(part) / len(part) for part in (self.first, self.last)))

    def moved(self, by: float, errors: float = 3.0) -> bool:
        """By at least this much in that direction, and by more than so many standard errors."""
        return self.rise * math.copysign(1, by) > max(abs(by), errors * self.error)

    def __str__(self) -> str:
        return f"from {self.before:.2g} to {self.after:.2g}"


class Watch:
    def __init__(self, recipe: Recipe, abilities: Sequence[Ability] = ()):
        self._abilities = abilities
        self.compares_groups = recipe.group_size > 1 and not recipe.chosen_algorithm.critic
        self._first: list[Row] = []
        self._last: deque[Row] = deque(maxlen=WINDOW)
        self._best: list[Row] = []
        self._said: set[str] = set()

    def recall(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._add(row)
            self._said |= {finding["kind"] for finding in row.get("findings", [])}

    def see(self, row: Row, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
        """New findings, each with the places of its examples among the update's episodes."""
        self._add(row)
        scored = [place for place, episode in enumerate(episodes) if episode.outcome is not None]
        findings = []
        for kind, message, rank in self._signs() if len(self._last) == WINDOW else ():
            if kind not in self._said:
                self._said.add(kind)
                places = sorted(scored, key=lambda place: -rank(episodes[place]))[:2]
                findings.append({"kind": kind, "message": message, "episodes": places})
        return findings

    def _add(self, row: Row) -> None:
        if row["outcome"] is None:
            return
        earned = sum(value for value in row["rewards"].values() if value > 0)
        self._last.append(row := row.get("metrics", {}) | row | {"earned": earned})
        self._first += [row] * (len(self._first) < WINDOW)
        outcome = Change(_column(self._best, "outcome"), _column(self._last, "outcome"))
        if len(self._best) < WINDOW or outcome.after > outcome.before:
            self._best = list(self._last)

    def _change(self, name: str, since: Sequence[Row] = ()) -> Change:
        return Change(_column(since or self._first, name), _column(self._last, name))

    def _signs(self) -> Iterator[Sign]:
        yield from self._hacking()
        outcome = self._change("outcome")
        if not (outcome.after >= _SOLVED or outcome.moved(0.1, errors=1)):
            yield from self._stagnation(f"The outcome is {outcome.after:.2g}.")
        for ability in self._abilities:
            yield from ability.signs(self._change)
        if (cut_off := self._change("cut_off")).moved(0.15):
            message = (
                f"The share of replies that are cut off rose {cut_off}. Raise max_turn_tokens, "
                "or see whether length is paid."
            )
            yield "cut_offs", message, lambda e: sum(step.cut_off for step in e.steps)
        # An update that trains nothing has no gap.
        gap = self._change("logprob_gap")
        first, last = (median([g for g in gaps if g] or [0.0]) for gaps in (gap.first, gap.last))
        if last > 3 * first + 0.01 and first:
            message = (
                f"The gap between the sampler's log-probs and the learner's grew from {first:.2g} "
                f"to {last:.2g}, so updates are no longer on-policy. Try dtype=float32, or a "
                "lower learning_rate."
            )
            yield "logprob_gap", message, lambda e: sum(len(step.action_ids) for step in e.steps)

    def _hacking(self) -> Iterator[Sign]:
        outcome, earned = self._change("outcome"), self._change("earned")
        # Outcomes are noisy and often follow later, so one that merely lags is no sign yet.
        is_behind = outcome.rise <= 0 and outcome.rise + 3 * outcome.error < earned.rise / 2
        drifts = earned.moved(0.1) and is_behind and outcome.after < min(_SOLVED, earned.after)
        if not drifts:
            outcome, earned = (self._change(name, self._best) for name in ("outcome", "earned"))
            fell = outcome.moved(-0.1) and outcome.after < outcome.before / 2
            drifts = fell and earned.after >= max(0.05, 0.8 * earned.before)
        if drifts:
            rewards, endings = self._last[-1]["rewards"], self._last[-1]["endings"]
            stalled = endings.get(Ending.OUT_OF_TURNS, 0) / sum(endings.values())
            how = f" {stalled:.0%} of episodes run out of turns." if stalled >= 0.25 else ""
            message = (
                f"The agent is earning reward without solving the task: process rewards went "
                f"{earned}, most of all {max(rewards, key=rewards.get, default='')!r}, while the "
                f"outcome went {outcome}.{how} `apprentice check` shows what the recipe pays for."
            )
            yield "reward_hacking", message, lambda e: (e.reward or 0.0) - 3 * (e.outcome or 0.0)

    def _stagnation(self, state: str) -> Iterator[Sign]:
        """In a run that has learned its task, all of these are normal."""
        signal = self._change("signal")
        if self.compares_groups and signal.last and signal.after < 0.1:
            message = (
                f"In {1 - signal.after:.0%} of recent groups every episode earned the same, which "
                f"teaches nothing. {state} Add a demonstrator, easier tasks or a process reward, "
                "or raise temperature."
            )
            yield "no_signal", message, lambda e: -e.group
        entropy = self._change("entropy")
        if entropy.moved(-0.8 * entropy.before or -math.inf):
            message = (
                f"Entropy collapsed {entropy} nats a token, so the agent has stopped exploring. "
                f"{state} Lower learning_rate, or set entropy_weight."
            )
            yield "entropy_collapse", message, lambda e: -e.group
        tools = self._change("tool_use")
        if tools.moved(-max(0.15, 0.7 * tools.before)):
            message = (
                f"Tool use is dying out: the share of episodes with a call went {tools}. {state} "
                "Calls may be costing more than they earn."
            )
            yield "tool_use_dying", message, lambda e: not e.uses_tools


def show_finding(console: Console, finding: Row, episodes: Sequence[Episode]) -> None:
    console.print(plain(f"\nWatch: {finding['message']}", "bold yellow"), soft_wrap=True)
    for place in finding["episodes"]:
        show_episode(console, "Example", episodes[place])


def _column(rows: Iterable[Row], name: str) -> list[float]:
    return [row[name] for row in rows if row.get(name) is not None]
