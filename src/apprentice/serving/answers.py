"""Which of an agent's replies is its answer. An agent returns a score, and so never says."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from apprentice.agents.policy import Reply
from apprentice.episode import REFLECTION, Ending, Episode, Step

CANNOT_ANSWER = "I am sorry, but I cannot answer that."

_REVIEWER = re.compile(
    r"(critique|review|verify|check|grade|evaluate"
    r"|(.*[\W_])?(critic|judge|reviewer|verifier|checker|grader|evaluator))[\W_]?\d*",
    re.IGNORECASE,
)
_JUDGING = frozenset("correct incorrect right wrong agree lgtm good".split())
_VERDICT = _JUDGING | set("yes no ok okay not i it s that this the answer is looks seems".split())


@dataclass(frozen=True)
class _Watched(Reply):
    on_read: Callable[[], None] = field(kw_only=True, compare=False, repr=False)

    def __getattribute__(self, name: str) -> Any:
        if name == "text":
            self.on_read()
        return super().__getattribute__(name)


class Replies:
    """An episode's replies. The answer is the one in use when grading begins, unless it reviews."""

    def __init__(self) -> None:
        self.all: list[Reply] = []
        self.graded: Reply | None = None
        """The last one that a built-in grader was handed, which leaves nothing to guess."""
        self._reviews: set[int] = set()
        self._used: list[int] = []

    def add(self, reply: Reply, request: str) -> Reply:
        """`request` is the message that it replies to. The agent must get the returned copy."""
        number, said = len(self.all), _words(reply.text)
        is_verdict = said and said <= _VERDICT and _JUDGING & (said | _words(request))
        # After a draft that is itself a yes or a no, another one revises it.
        follows_work = self.all and not _words(self.all[-1].text) <= _VERDICT
        is_review = _REVIEWER.fullmatch(reply.step.role) or (is_verdict and follows_work)
        if is_review and not reply.calls:
            self._reviews.add(number)
        self.all.append(reply)
        self._used.append(number)
        return _Watched(**vars(reply), on_read=lambda: self._used.append(number))

    def saying(self, text: str) -> Reply | None:
        return next((r for r in reversed(self.all) if r.text.strip() == text.strip()), None)

    def answer(self) -> Reply | None:
        """Nothing, if the agent was still calling tools."""
        if not self.all or self.all[-1].calls:
            return None
        if self.graded:
            return self.graded
        used = (n for n in reversed(self._used) if n not in self._reviews)
        return next((self.all[n] for n in used if not self.all[n].calls), self.all[-1])


def fewest_attempts(episodes: Iterable[Episode]) -> int:
    """How many replies that could be its answer the agent has always made, such as 2 to revise."""

    def is_attempt(step: Step) -> bool:
        is_aside = step.role == REFLECTION or _REVIEWER.fullmatch(step.role)
        return not (is_aside or step.called or _words(step.text) <= _VERDICT)

    whole = (e for e in episodes if e.ending in (Ending.FINISHED, Ending.CUT_OFF) and not e.error)
    return min((sum(map(is_attempt, episode.steps)) for episode in whole), default=0)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
