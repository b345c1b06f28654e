"""Rewards for tasks without labels: a group's commonest answer stands in for the reference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from apprentice.episode import Ending, Episode
from apprentice.rewards.matching import normalize


def majority_vote(
    task: object, episodes: Sequence[Episode], answer_of: Callable[[str], str] = normalize
) -> list[float | None]:
    """A `score_group`. A lone episode, as in evaluation, keeps the outcome that it has.

    An answer wins with more votes than any other, and at least two. Empty ones, and episodes that
    did not finish, have no vote, or agreeing to say nothing would pay.
    """
    if len(episodes) == 1:
        return [episodes[0].outcome]
    answers = [
        answer_of(last.text) if (last := e.last_action) and e.ending is Ending.FINISHED else ""
        for e in episodes
    ]
    (winner, votes), (_, runner_up), *_ = [
        *Counter(filter(None, answers)).most_common(2),
        ("", 1),
        ("", 1),
    ]
    return [float(answer == winner and votes > runner_up) for answer in answers]
