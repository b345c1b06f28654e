"""What can be seen of a draft without knowing the answer. Every backend gives enough for these.

They are scaled to differ by about 1 between drafts, since one penalty holds for all their weights.
Their names are stored in checkpoints, so a sign whose meaning changes needs a new name.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from apprentice.advice.briefing import Recalled
from apprentice.advice.gate import REPEATS
from apprentice.core.seeds import digest
from apprentice.core.text import folded, message_text
from apprentice.episode import Message, Step

_MOST_ODDS = 12.0
_SAME_QUESTION = 0.999
_SHORT = 3
"""In words. Answers such as "no" come up often enough to have a record of their own."""


def signs_of(
    steps: Sequence[Step], messages: Sequence[Message], recalled: Recalled, is_answer: bool
) -> dict[str, float]:
    """`steps` end with the draft, which replies to `messages`."""
    draft, said = steps[-1], folded(steps[-1].text)
    results = [str(message["content"]) for message in messages if message["role"] == "tool"]
    signs = {
        "constant": 1.0,
        **_of_probabilities(steps),
        **_of_memory(said, recalled),
        REPEATS: _repeats(said, messages, recalled),
        "length": math.log1p(len(draft.action_ids)) / 2,
        "steps": math.log(len(steps)),
        "unfinished": draft.cut_off or (is_answer and (bool(draft.called) or not said)),
        "malformed": any(step.malformed for step in steps),
        "after an error": any(result.startswith("Error") for result in results[-1:]),
        "quotes a result": bool(said) and any(said in folded(result) for result in results),
        # Too short to give the words away.
        f"says {digest(said)[:3]}": len(said.split()) <= _SHORT,
    }
    return {name: round(float(value), 4) for name, value in signs.items() if value}


def _of_probabilities(steps: Sequence[Step]) -> dict[str, float]:
    own, whole = steps[-1].logprobs, [value for step in steps for value in step.logprobs]
    if not own:  # a hosted model gives none
        return {}
    return {
        "odds": (odds := _log_odds(sum(whole))),
        "high odds": max(0.0, odds - 1) / 2,
        "surprise": math.log1p(max(0.0, -sum(whole))),
        "odds of the draft": _log_odds(sum(own)) / 4,
        "odds of the weakest token": _log_odds(min(whole)) / 4,
        "mean probability": math.exp(sum(own) / len(own)),
    }


def _of_memory(said: str, recalled: Recalled) -> dict[str, float]:
    """How much of what is recalled agrees with the draft, and how much does not."""
    signs: defaultdict[str, float] = defaultdict(float)
    for entry, alike in recalled:
        shorter, longer = sorted((said, folded(entry.text)), key=len)
        agrees = bool(shorter) and f" {shorter} " in f" {longer} "
        name = f"{entry.kind} that {'agrees' if agrees else 'differs'}"
        signs[name] += 0.5
        signs[f"close {name}"] += max(0.0, alike - 0.7) * 5
    return signs


def _repeats(said: str, messages: Sequence[Message], recalled: Recalled) -> bool:
    """An encoder reads only the start of a long question, so the words are compared too."""
    same = [e for e, alike in recalled if e.kind == "answer" and alike > _SAME_QUESTION]
    given = [folded(entry.question) for entry in same if folded(entry.text) == said]
    return any(question in folded(message_text(m)) for question in given for m in messages)


def _log_odds(logprob: float) -> float:
    odds = logprob - math.log(-math.expm1(min(logprob, -1e-9)))
    return max(-_MOST_ODDS, min(_MOST_ODDS, odds))
