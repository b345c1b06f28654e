"""What a task's episodes know of the memory and the expert. It is read before they start."""

import asyncio
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from apprentice.advice.experts import Advice, Declined, Expert, Question, consult
from apprentice.advice.gate import Gate
from apprentice.advice.memory import Entry
from apprentice.agents.ability import briefing_of, with_briefing
from apprentice.chat.messages import shorten
from apprentice.core.seeds import digest
from apprentice.tasks import Task

NAME = "advice"
ALIKE = " alike): "
"""In every line of a prompt that shows an entry of the memory."""
_LONGEST_NOTE = 1000

Recalled = list[tuple[Entry, float]]
"""Entries with their similarity to the question."""


@dataclass(frozen=True)
class Briefing:
    task: dict[str, Any]
    recalled: Recalled = field(default_factory=list)
    expert: Expert | None = None
    """It travels without the recipe's expert, of which each process has its own."""
    cost: float = 0.0
    is_away: bool = False
    """The expert will not answer, though all else is as usual."""
    reflects: bool = False
    bonus: float = 0.0
    """What storing this task's answer is worth to later tasks, as a reward for sampled asking."""
    gate: Gate | None = None
    """Which drafts go to the expert. Without one, they are not judged."""
    skips_drafts: bool = False
    """The expert takes every turn, and the model drafts nothing."""
    asked: dict[str, asyncio.Future[Advice]] = field(default_factory=dict, compare=False)

    async def advice(self, question: Question, number: int) -> Advice:
        """The episodes of a group that ask about the same conversation trouble the expert once.

        `number` counts an episode's own questions, since an approval holds for only one call.
        """
        assert self.expert is not None
        if (key := digest(question.messages, number * bool(question.calls))) not in self.asked:
            self.asked[key] = asyncio.ensure_future(consult(self.expert, deepcopy(question)))
        try:
            return await asyncio.shield(asking := self.asked[key])
        except Exception as error:
            # An episode that is played again after an outage must be able to ask again.
            if self.asked.get(key) is asking and not isinstance(error, Declined):
                del self.asked[key]
            raise


def varied(task: Task, **changes: Any) -> Task:
    return with_briefing(task, NAME, replace(briefing_of(task, NAME), **{"asked": {}} | changes))


def recalled_line(entry: Entry, similarity: float, quotes: bool = False) -> str:
    """After a quote, an answer has the tokens that it has as a reply. After a space it has others,
    and a small model then copies it with far less confidence."""
    if entry.kind == "lesson":
        return f"Lesson ({similarity:.0%}{ALIKE}{_line(entry.text)}"
    answer = f'"{_line(entry.text)}"' if quotes else _line(entry.text)
    return f"Earlier ({similarity:.0%}{ALIKE}{_line(entry.question)} Answer: {answer}"


def _line(text: str) -> str:
    """An entry stays on its own line, so that it cannot pose as another, or as the cost."""
    return shorten(" ".join(text.split()), _LONGEST_NOTE)
