"""From a batch of episodes to an advantage and a weight for every action token."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from apprentice.algorithms.advantages import centered, is_flat, totals
from apprentice.algorithms.catalogue import Algorithm, Unit
from apprentice.episode import Episode, Step, finite
from apprentice.errors import UserError
from apprentice.settings import Settings


def rivals(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """The scored episodes by group. Each role's steps count as an episode of their own."""
    groups: defaultdict[tuple[int, str], list[Episode]] = defaultdict(list)
    for episode in episodes:
        if episode.outcome is not None:
            last = episode.last_action
            for role in dict.fromkeys(step.role for step in episode.steps):
                own = replace(
                    episode,
                    steps=[step for step in episode.steps if step.role == role],
                    outcome=episode.role_outcomes.get(role, episode.outcome),
                    next_value=episode.next_value if last and role == last.role else 0.0,
                )
                groups[episode.group, role].append(own)
    return list(groups.values())


def groups_with_signal(episodes: Sequence[Episode], by_outcome: bool = False) -> set[int]:
    """Those whose rewards differ, or whose outcomes do. A crash is worse than any outcome."""

    def differs(group: Sequence[Episode]) -> bool:
        if not by_outcome:
            return not is_flat(totals(group))
        return len({e.blame for e in group}) > 1 or not is_flat([e.outcome or 0.0 for e in group])

    return {group[0].group for group in rivals(episodes) if differs(group)}


def assign_credit(episodes: Sequence[Episode], algorithm: Algorithm, settings: Settings) -> None:
    """Fill in the advantages, before any whitening."""
    for group in rivals(episodes):
        credits = algorithm.advantage(group, settings)
        for episode, credit in zip(group, _each(credits, len(group), "episodes"), strict=True):
            by_step = _each(credit, len(episode.steps), "steps")
            for step, value in zip(episode.steps, by_step, strict=True):
                by_token = _each(value, len(step.action_ids), "tokens")
                step.advantages = [finite(number, "an advantage") for number in by_token]


def whiten(steps: Sequence[Step], unit: Unit) -> None:
    """Give the batch's advantages mean 0 and deviation 1, counting tokens or counting steps."""
    rows = [step.advantages[: 1 if unit == "step" else None] for step in steps]
    whitened = iter(centered([value for row in rows for value in row], scale=True, epsilon=1e-8))
    for step, row in zip(steps, rows, strict=True):
        step.advantages = [next(whitened) for _ in row] * (len(step.action_ids) // len(row))


def token_weights(episodes: Sequence[Episode], mean_over: str, settings: Settings) -> list[float]:
    """For each step, what one of its tokens counts in the loss of this optimiser step."""
    lengths = [len(step.action_ids) for episode in episodes for step in episode.steps]
    if mean_over == "replies":
        return [1 / (length * len(lengths)) for length in lengths]
    total = sum(lengths) if mean_over == "tokens" else len(episodes) * settings.max_turn_tokens
    return [1 / total for _ in lengths]


def charge_for_length(steps: Sequence[Step], settings: Settings) -> None:
    """DAPO's soft penalty: from 0, where the buffer begins, to -1 at `max_turn_tokens`."""
    buffer = settings.length_buffer * settings.max_turn_tokens
    for step in steps:
        if (excess := len(step.action_ids) - (settings.max_turn_tokens - buffer)) > 0:
            step.rewards["length"] = step.rewards.get("length", 0.0) - excess / buffer


def _each(value: Any, count: int, things: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value  # an array or a tensor
    values = list(value) if isinstance(value, Iterable) else [value] * count
    if len(values) != count:
        raise UserError(f"The advantage function gave {len(values)} values for {count} {things}.")
    return values
