"""What of a long conversation the model is shown. On the token tree, each rewrite is a branch."""

from __future__ import annotations

from itertools import chain, pairwise
from typing import Protocol

from apprentice.chat.messages import NOTE
from apprentice.episode import Message

SUMMARY_REQUEST = "Summarize what you have learned so far that the task needs. Call no tool."


class Summarizer(Protocol):
    """What summarizing needs of the policy."""

    def fits(self, messages: list[Message]) -> bool:
        """Whether they fit the context with nothing shortened."""

    async def ask(self, messages: list[Message]) -> str:
        """The text of a step that the environment does not see, or "" if it is of no use."""


class Append:
    """Everything that the environment gives. One object serves one episode."""

    def __init__(self, turns: int = 1):
        self.turns = turns

    async def view(
        self, opening: int, messages: list[Message], summarizer: Summarizer | None
    ) -> list[Message]:
        """The prompt, given the environment's messages, of which `opening` state the task."""
        return messages


class Window(Append):
    """The task and the last few turns."""

    async def view(
        self, opening: int, messages: list[Message], summarizer: Summarizer | None
    ) -> list[Message]:
        task, turns = _split(opening, messages)
        return [*task, *chain.from_iterable(turns[-self.turns :])]


class Summarize(Append):
    """When the turns are too many or too long, the policy's summary replaces all but the last."""

    def __init__(self, turns: int):
        super().__init__(turns)
        self._summary = ""
        self._covered: list[list[Message]] = []

    async def view(
        self, opening: int, messages: list[Message], summarizer: Summarizer | None
    ) -> list[Message]:
        task, turns = _split(opening, messages)
        if turns[: len(self._covered)] != self._covered:  # the environment rewrote its history
            self._covered = []
        request = self._request(task, turns, summarizer) if summarizer else None
        if summarizer and request and (summary := await summarizer.ask(request)):
            self._summary, self._covered = summary, turns[:-1]
        return self._shown(task, turns)

    def _request(
        self, task: list[Message], turns: list[list[Message]], summarizer: Summarizer
    ) -> list[Message] | None:
        """The prompt that asks for a summary, if one is due."""
        if (uncovered := len(turns) - len(self._covered)) < 2:
            return None
        request = _with_note(self._shown(task, turns), SUMMARY_REQUEST)
        if summarizer.fits(request):
            return request if uncovered > self.turns else None
        # The last turn stays in the prompt, so the summary can do without it.
        return _with_note(self._shown(task, turns[:-1]), SUMMARY_REQUEST)

    def _shown(self, task: list[Message], turns: list[list[Message]]) -> list[Message]:
        if self._covered:
            task = _with_note(task, f"Your notes so far: {self._summary}")
        return [*task, *chain.from_iterable(turns[len(self._covered) :])]


STRATEGIES = {"append": Append, "window": Window, "summarize": Summarize}


def _split(opening: int, messages: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """A turn is a reply with what came back, so a call is never parted from its result."""
    starts = [i for i, m in enumerate(messages) if i >= opening and m["role"] == "assistant"]
    bounds = [*starts, len(messages)]
    return messages[: bounds[0]], [messages[start:end] for start, end in pairwise(bounds)]


def _with_note(messages: list[Message], note: str) -> list[Message]:
    # Added to the last message, since many templates refuse two user turns in a row.
    return [*messages[:-1], {**messages[-1], NOTE: f"{messages[-1].get(NOTE, '')}\n\n{note}"}]
