"""Why a score is low, where the way that its episodes ended can tell."""

from collections import Counter
from collections.abc import Iterator, Sequence

from apprentice.episode import Ending, Episode

_WORTH_SAYING = 0.25
_ENDINGS = {
    Ending.CUT_OFF: "were cut off in their last reply. Raise max_turn_tokens",
    Ending.OUT_OF_TURNS: "ran out of turns. Raise max_turns, or demonstrate when to answer",
    Ending.OUT_OF_CONTEXT: "ran out of context. Raise max_context_tokens, or set context=window",
    Ending.TIMEOUT: "ran out of time. Raise episode_timeout or tool_timeout",
}


_SAID_NOTHING = (
    "had a reply cut off before it said anything, as while it reasons. "
    "Raise max_turn_tokens, or set thinking=false"
)


def explanation(episodes: Sequence[Episode]) -> str:
    return " ".join(_causes(episodes)) or _why_zero(episodes)


def _causes(episodes: Sequence[Episode]) -> Iterator[str]:
    unpaid = [episode for episode in episodes if (episode.outcome or 0) <= 0]
    causes = Counter(_ENDINGS[e.ending] for e in unpaid if e.ending in _ENDINGS)
    for episode in unpaid:
        steps = episode.actions
        if any(step.cut_off and not (step.text.strip() or step.called) for step in steps):
            causes[_SAID_NOTHING] += 1
        if any(step.malformed or "malformed" in step.rewards for step in steps):
            causes["made a call that could not be run. Add a demonstrator"] += 1
        if episode.error_type and episode.ending is Ending.ERROR:
            causes[f"ended with {episode.error_type}"] += 1
    for cause, count in causes.most_common():
        if count >= _WORTH_SAYING * len(episodes):
            yield f"{count} of {len(episodes)} episodes {cause}."


def _why_zero(episodes: Sequence[Episode]) -> str:
    answered = [e for e in episodes if e.outcome == 0 and e.last_action and not e.error]
    if len(answered) < len(episodes) or not (answered and (last := answered[0].last_action)):
        return ""
    return (
        f"Every episode was graded 0. The last reply to task {answered[0].task_id!r} was "
        f"{last.text.strip()!r:.80}. `apprentice check` shows whether a right answer is paid."
    )
