"""Questions that wait for a person. It runs on the agents' loop."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable

from apprentice.advice.experts import Advice, Question
from apprentice.chat.messages import ToolSchema
from apprentice.errors import InfrastructureError
from apprentice.seeds import digest
from apprentice.server.journal import Asking, Journal
from apprentice.server.web import ApiError


class Inbox:
    def __init__(self, journal: Journal):
        self.journal = journal
        self.held: Counter[int] = Counter()
        """For each question, the running episodes that have asked it."""
        self.changed = asyncio.Event()
        """There may be answers that no running episode will learn from."""
        self._answers: dict[int, asyncio.Future[Advice | None]] = {}

    async def wait_for(self, number: int) -> Advice:
        if not (advice := self.journal.advice(number)):
            future = self._answers.setdefault(number, asyncio.Future())
            advice = await asyncio.shield(future)
        if not advice:
            raise InfrastructureError("the expert declined to answer")
        return advice

    async def settle(self, number: int, advice: Advice | None) -> None:
        """Answer a question, or with no advice dismiss it."""
        if not (self.journal.answer(number, advice) if advice else self.journal.dismiss(number)):
            raise ApiError(404, "This question is no longer open.")
        if future := self._answers.pop(number, None):
            future.set_result(advice)
        self.changed.set()


class InboxExpert:
    """One episode's expert."""

    is_person = True

    def __init__(self, inbox: Inbox):
        self.inbox = inbox
        self.tools: list[ToolSchema] = []
        self._numbers: list[int] = []
        self._is_over = False

    def __call__(self, question: Question) -> Awaitable[Advice]:
        return self._ask(Asking(dict(question.task), question.messages, self.tools))

    def release(self, learned: bool) -> None:
        """The episode is over. Its questions stay in the inbox until they are answered."""
        for number in self._numbers:
            if learned:
                self.inbox.journal.mark(number, delivered=True)
        self.inbox.held -= Counter(self._numbers)
        self._is_over = True
        if self._numbers:
            self.inbox.changed.set()

    async def _ask(self, asking: Asking) -> Advice:
        number = self.inbox.journal.ask(digest(asking.task, asking.messages), asking)
        if not self._is_over:
            self._numbers.append(number)
            self.inbox.held[number] += 1
        return await self.inbox.wait_for(number)
