"""Who gets the credit. Each function takes the scored attempts at one task.

It returns, for each episode, a number, a number for each step, or a list for each step with a
number for each action token.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from statistics import fmean, stdev

from apprentice.episode import Episode
from apprentice.settings import Settings

Group = Sequence[Episode]
Credit = float | Sequence[float] | Sequence[Sequence[float]]


def is_flat(values: Sequence[float]) -> bool:
    # In float32, 0.1 + 0.6 is not quite 0.7, and Adam would blow that up into a full step.
    return max(values) - min(values) <= 1e-6 * max(1.0, abs(values[0]))


def centered(values: Sequence[float], *, scale: bool, epsilon: float = 1e-6) -> list[float]:
    """Each value less the mean, and with `scale`, over the standard deviation."""
    if is_flat(values):
        return [0.0] * len(values)
    mean, spread = fmean(values), stdev(values) + epsilon if scale else 1.0
    return [(value - mean) / spread for value in values]


def totals(group: Group) -> list[float]:
    return [episode.reward or 0.0 for episode in group]


def grpo(group: Group, settings: Settings) -> list[float]:
    return centered(totals(group), scale=settings.scales_groups)


def group_baseline(group: Group, settings: Settings) -> list[float]:
    return centered(totals(group), scale=False)


def rloo(group: Group, settings: Settings) -> list[float]:
    """The reward less the mean of the others, which is the centred reward times G / (G - 1)."""
    size = len(group)
    return [value * size / max(1, size - 1) for value in group_baseline(group, settings)]


def gigpo(group: Group, settings: Settings) -> list[list[float]]:
    """GRPO, plus each step's standing among the steps that faced the same state."""
    standings = grpo(group, settings)
    advantages = [[value] * len(e.steps) for e, value in zip(group, standings, strict=True)]
    visits: defaultdict[str, list[tuple[int, int, float]]] = defaultdict(list)
    for e, episode in enumerate(group):
        for s, value in enumerate(gae(step_rewards(episode), None, settings.gamma, 1.0)):
            visits[episode.steps[s].state].append((e, s, value))
    for rivals in visits.values() if len(group) > 1 else ():
        standings = centered([value for _, _, value in rivals], scale=settings.scales_groups)
        for (e, s, _), standing in zip(rivals, standings, strict=True):
            advantages[e][s] += standing
    return advantages


def reward_to_go(group: Group, settings: Settings) -> list[list[list[float]]]:
    return [_by_step(e, gae(token_rewards(e), None, settings.gamma, 1.0)) for e in group]


def token_gae(group: Group, settings: Settings) -> list[list[list[float]]]:
    """The recursion runs over sampled tokens alone, so a tool's output uses up no discount."""

    def of(episode: Episode) -> list[float]:
        values = [value for step in episode.steps for value in step.values]
        rewards = token_rewards(episode)
        return gae(rewards, values, settings.gamma, settings.gae_lambda, episode.next_value)

    return [_by_step(episode, of(episode)) for episode in group]


def step_gae(group: Group, settings: Settings) -> list[list[float]]:
    """A step's value is read at its last prompt token, before any of its reply."""

    def of(episode: Episode) -> list[float]:
        values = [step.values[0] for step in episode.steps]
        rewards = step_rewards(episode)
        return gae(rewards, values, settings.gamma, settings.gae_lambda, episode.next_value)

    return [of(episode) for episode in group]


def gae(
    rewards: Sequence[float],
    values: Sequence[float] | None,
    gamma: float,
    lam: float,
    next_value: float = 0.0,
) -> list[float]:
    """With no values and `lam` 1, this is the discounted reward from each position on."""
    advantages, later = [], 0.0
    for reward, value in zip(rewards[::-1], (values or [0.0] * len(rewards))[::-1], strict=True):
        later = reward + gamma * next_value - value + gamma * lam * later
        advantages.append(later)
        next_value = value
    return advantages[::-1]


def step_rewards(episode: Episode) -> list[float]:
    """The outcome comes with the last step."""
    rewards = [step.reward for step in episode.steps]
    rewards[-1] += episode.outcome or 0.0
    return rewards


def token_rewards(episode: Episode) -> list[float]:
    """A step's reward comes with its last token, apart from what belongs to single tokens."""
    rewards: list[float] = []
    for step, reward in zip(episode.steps, step_rewards(episode), strict=True):
        rewards += step.token_rewards or [0.0] * len(step.action_ids)
        rewards[-1] += reward - sum(step.token_rewards)
    return rewards


def _by_step(episode: Episode, values: list[float]) -> list[list[float]]:
    remaining = iter(values)
    return [list(islice(remaining, len(step.action_ids))) for step in episode.steps]
