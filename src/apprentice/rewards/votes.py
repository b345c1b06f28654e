"""Rewards for tasks without labels: a group's commonest answer stands in for the reference."""

from collections.abc import Callable, Sequence

from apprentice.episode import Ending, Episode
from apprentice.rewards.matching import Answer


def majority_vote(
    task: object, episodes: Sequence[Episode], answer_of: Callable[[str], str] | None = None
) -> list[float | None]:
    """A `score_group`. A lone episode, as in evaluation, keeps the outcome that it has.

    An answer wins with more votes than any other, and at least two. Empty ones, and episodes that
    did not finish, have no vote, or agreeing to say nothing would pay. Answers agree as in
    `exact_match`, or if `answer_of` gives the same for them.
    """
    if len(episodes) == 1:
        return [episodes[0].outcome]
    texts = {
        number: last.text
        for number, episode in enumerate(episodes)
        if (last := episode.last_action) and episode.ending is Ending.FINISHED
    }
    if answer_of:
        keys = {number: answer_of(text) for number, text in texts.items()}
        camps = [{n for n in keys if keys[n] == key} for key in keys.values() if key]
    else:
        answers = {number: Answer(text) for number, text in texts.items()}
        camps = [{n for n in answers if answers[n].matches(own)} for own in answers.values()]
    winners = max(camps, key=len, default=set())
    runner_up = max([1, *(len(camp) for camp in camps if not camp <= winners)])
    has_won = len(winners) > runner_up
    return [float(has_won and number in winners) for number in range(len(episodes))]
