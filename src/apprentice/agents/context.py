"""What of a long conversation the model is shown. On the token tree, each rewrite is a branch."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain, pairwise

from apprentice.agents.policy import Policy, Tools
from apprentice.chat.messages import NOTE
from apprentice.episode import Message

SUMMARY_REQUEST = "Summarize what you have learned so far that the task needs. Call no tool."

Turns = list[list[Message]]
"""A turn is a reply with what came back, so a call is never parted from its result."""


@dataclass(frozen=True)
class Aside:
    """The policy, as a strategy uses it between two turns."""

    policy: Policy
    tools: Tools
    state: Hashable | None

    def fits(self, messages: list[Message]) -> bool:
        """Whether they fit the context with nothing shortened, which a note never is."""
        whole = [m | {"content": "", NOTE: m["content"] + m.get(NOTE, "")} for m in messages]
        return bool(self.policy.prompt_ids(whole, self.tools))

    async def ask(self, messages: list[Message]) -> str:
        """The text of a step that the environment does not see, or "" if it is of no use."""
        if not self.policy.prompt_ids(messages, self.tools):
            return ""
        state = None if self.state is None else ("aside", self.state)
        reply = await self.policy.act(messages, tools=self.tools, state=state, uses_turn=False)
        return "" if reply.cut_off or reply.calls else reply.text.strip()


class Append:
    """Everything that the environment gives. One object serves one episode."""

    def __init__(self, turns: int = 1):
        self.turns = turns

    async def view(self, task: list[Message], turns: Turns, aside: Aside | None) -> list[Message]:
        return [*chain(task, *turns)]


class Window(Append):
    """The task and the last few turns."""

    async def view(self, task: list[Message], turns: Turns, aside: Aside | None) -> list[Message]:
        return [*chain(task, *turns[-self.turns :])]


class Summarize(Append):
    """When the turns are too many or too long, the policy's summary replaces all but the last."""

    def __init__(self, turns: int):
        super().__init__(turns)
        self._summary = ""
        self._covered: Turns = []

    async def view(self, task: list[Message], turns: Turns, aside: Aside | None) -> list[Message]:
        if turns[: len(self._covered)] != self._covered:  # the environment rewrote its history
            self._covered = []
        request = aside and self._request(task, turns, aside)
        if aside and request and (summary := await aside.ask(request)):
            self._summary, self._covered = summary, turns[:-1]
        return self._shown(task, turns)

    def _request(self, task: list[Message], turns: Turns, aside: Aside) -> list[Message] | None:
        """The prompt that asks for a summary, if one is due."""
        if (uncovered := len(turns) - len(self._covered)) < 2:
            return None
        request = _with_note(self._shown(task, turns), SUMMARY_REQUEST)
        if aside.fits(request):
            return request if uncovered > self.turns else None
        # The last turn stays in the prompt, so the summary can do without it.
        return _with_note(self._shown(task, turns[:-1]), SUMMARY_REQUEST)

    def _shown(self, task: list[Message], turns: Turns) -> list[Message]:
        if self._covered:
            task = _with_note(task, f"Your notes so far: {self._summary}")
        return [*chain(task, *turns[len(self._covered) :])]


STRATEGIES = {"append": Append, "window": Window, "summarize": Summarize}


def in_turns(messages: list[Message], opening: int) -> tuple[list[Message], Turns]:
    """The task, which the first `opening` messages state, and the turns after it."""
    starts = [i for i, m in enumerate(messages) if i >= opening and m["role"] == "assistant"]
    bounds = [*starts, len(messages)]
    return messages[: bounds[0]], [messages[start:end] for start, end in pairwise(bounds)]


def _with_note(messages: list[Message], note: str) -> list[Message]:
    # Added to the last message, since many templates refuse two user turns in a row.
    return [*messages[:-1], {**messages[-1], NOTE: f"{messages[-1].get(NOTE, '')}\n\n{note}"}]
