"""Who gets the credit. Each function compares the attempts of one group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, stdev

from apprentice.episode import Episode

StepAdvantages = list[list[float]]
"""For each episode, one number for each of its steps."""


def centered(values: Sequence[float], *, scale: bool) -> list[float]:
    """Each value less the mean, and with `scale`, over the standard deviation."""
    # 0.1 + 0.2 is not quite 0.3, and Adam would blow that rounding up into a full step.
    if max(values) - min(values) <= 1e-12 * max(1.0, abs(values[0])):
        return [0.0] * len(values)
    mean, spread = fmean(values), stdev(values) + 1e-6 if scale else 1.0
    return [(value - mean) / spread for value in values]


def returns(episode: Episode, gamma: float) -> list[float]:
    """The discounted reward from each step on. The outcome comes with the last step."""
    assert episode.outcome is not None
    later, result = episode.outcome, []
    for step in reversed(episode.steps):
        result.append(step.reward + later)
        later = gamma * result[-1]
    return result[::-1]


def grpo(group: Sequence[Episode], *, scale: bool = True) -> StepAdvantages:
    """Every step gets its episode's standing, so process rewards lose their timing."""
    standings = centered([episode.reward or 0.0 for episode in group], scale=scale)
    return [[value] * len(e.steps) for e, value in zip(group, standings, strict=True)]


def gigpo(group: Sequence[Episode], gamma: float = 1.0, *, scale: bool = True) -> StepAdvantages:
    """GRPO, plus each step's standing among the steps that faced the same state."""
    advantages = grpo(group, scale=scale)
    visits: defaultdict[str, list[tuple[int, int, float]]] = defaultdict(list)
    for e, episode in enumerate(group):
        for s, value in enumerate(returns(episode, gamma)):
            visits[episode.steps[s].state].append((e, s, value))
    for rivals in visits.values() if len(group) > 1 else ():
        standings = centered([value for _, _, value in rivals], scale=scale)
        for (e, s, _), standing in zip(rivals, standings, strict=True):
            advantages[e][s] += standing
    return advantages


def assign_credit(
    episodes: Sequence[Episode], estimator: Callable[[Sequence[Episode]], StepAdvantages]
) -> None:
    """Fill in every step's advantages. Each role is compared with the same role only."""
    groups: defaultdict[tuple[int, str], list[Episode]] = defaultdict(list)
    for episode in episodes:
        for step in episode.steps:
            step.advantages = [0.0] * len(step.action_ids)
        if episode.outcome is not None:
            for role in dict.fromkeys(step.role for step in episode.steps):
                steps = [step for step in episode.steps if step.role == role]
                outcome = episode.role_outcomes.get(role, episode.outcome)
                groups[episode.group, role].append(replace(episode, steps=steps, outcome=outcome))
    for group in groups.values():
        for episode, advantages in zip(group, estimator(group), strict=True):
            for step, advantage in zip(episode.steps, advantages, strict=True):
                step.advantages = [advantage] * len(step.action_ids)
