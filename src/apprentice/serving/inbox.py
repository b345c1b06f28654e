"""Questions that wait for a person. It runs on the agents' loop."""

import asyncio
from collections import Counter
from dataclasses import replace

from apprentice.advice.experts import Advice, Declined, Question
from apprentice.core.seeds import digest
from apprentice.server.web import ApiError
from apprentice.serving.journal import Asking, Journal

_CLOSED = "This question is no longer open."


class Inbox:
    def __init__(self, journal: Journal):
        self.journal = journal
        self.held: Counter[int] = Counter()
        """For each question, the running episodes that have asked it."""
        self.changed = asyncio.Event()
        """There may be answers that no running episode will learn from."""
        self._answers: dict[int, asyncio.Future[Advice | None]] = {}
        self._declining: dict[int, asyncio.TimerHandle] = {}

    async def wait_for(self, number: int) -> Advice:
        if not (advice := self.journal.advice(number)):
            future = self._answers.setdefault(number, asyncio.Future())
            advice = await asyncio.shield(future)
        if not advice:
            raise Declined
        return advice

    def question(self, number: int) -> Asking:
        for _, _, asking in self.journal.open_questions(number):
            return asking
        raise ApiError(404, _CLOSED)

    def answer(self, number: int, advice: Advice) -> None:
        self.journal.answer(number, advice)
        self._tell(number, advice)

    async def decline(self, number: int, undo_seconds: float) -> None:
        """Its caller goes on waiting for `undo_seconds`, in case it is reopened."""
        if not self.journal.decline(number, True):
            raise ApiError(404, _CLOSED)
        loop = asyncio.get_running_loop()
        self._declining[number] = loop.call_later(undo_seconds, self._tell, number, None)

    async def reopen(self, number: int) -> None:
        if not self.journal.decline(number, False):
            raise ApiError(404, "This question has not been declined.")
        if timer := self._declining.pop(number, None):
            timer.cancel()

    def _tell(self, number: int, advice: Advice | None) -> None:
        self._declining.pop(number, None)
        if future := self._answers.pop(number, None):
            future.set_result(advice)
        self.changed.set()


class InboxExpert:
    """One episode's expert."""

    is_person = True

    def __init__(self, inbox: Inbox, about: Asking):
        self.inbox = inbox
        self.about = about
        """What a card shows besides the task and the conversation."""
        self._numbers: list[int] = []
        self._answered: list[int] = []
        self._is_over = False

    def release(self, learned: bool) -> None:
        """The episode is over. Its questions stay in the inbox until they are answered."""
        for number in self._answered if learned else ():
            self.inbox.journal.mark(number, delivered=True)
        self.inbox.held -= Counter(self._numbers)
        self._is_over = True
        if self._numbers:
            self.inbox.changed.set()

    async def __call__(self, question: Question) -> Advice:
        asking = replace(self.about, task=dict(question.task), messages=question.messages)
        acts = bool(question.calls)
        asking = replace(asking, draft=question.draft, confidence=question.confidence, acts=acts)
        # An approval holds only for the calls that the expert saw, and for making them once.
        key = digest(asking.task, asking.messages, *[question.draft] * acts)
        number = self.inbox.journal.ask(key, asking, self.inbox.held if acts else ())
        if not self._is_over:
            self._numbers.append(number)
            self.inbox.held[number] += 1
        advice = await self.inbox.wait_for(number)
        self._answered.append(number)
        if acts and advice.answer.strip() == question.draft.strip():
            self.inbox.journal.mark(number, delivered=True)
        return advice
