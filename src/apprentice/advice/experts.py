"""Who answers when the agent asks."""

import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from apprentice.agents.calling import call, call_with_retries
from apprentice.agents.policy import Reply, Tools
from apprentice.agents.tool import with_errors
from apprentice.chat.messages import ToolCall, assistant_message
from apprentice.core.text import message_text, plain_text
from apprentice.episode import Message, Step
from apprentice.errors import InfrastructureError
from apprentice.helper_models import HostedModel
from apprentice.models.openai_client import PREFIX


@dataclass(frozen=True)
class Question:
    task: dict[str, Any]
    messages: list[Message]
    """The conversation that the agent was asked to reply to."""
    draft: str = ""
    """What the agent would reply, with its calls written out. To answer with it approves it."""
    confidence: float | None = None
    """The outcome that the agent expects of its draft."""
    calls: Sequence[ToolCall] = ()
    """Those of the draft. They have not been run."""


@dataclass(frozen=True)
class Advice:
    answer: str
    """It becomes the agent's reply, word for word."""
    explanation: str = ""
    """What the agent draws its lesson from."""
    share: bool = False
    """Whether a served agent may give it to other callers too."""
    calls: Sequence[ToolCall] = ()
    """Tool calls for the agent to make, as part of the reply."""

    @property
    def text(self) -> str:
        return message_text(assistant_message(self.answer, self.calls))

    def as_reply(self, step: Step, tools: Tools, number: int) -> Reply:
        """`number` tells the ids of its calls from those of the episode's other advice."""
        calls = [replace(c, id=f"e{number:05d}{n:03d}") for n, c in enumerate(self.calls)]
        message = assistant_message(self.answer, calls)
        return Reply(self.answer, with_errors(calls, tools), message, step)


class Declined(Exception):
    """The expert has seen the question and gives no answer. The agent goes on alone."""


Expert = Callable[[Question], str | ToolCall | Advice | Awaitable[str | ToolCall | Advice]]


def from_dataset(question: Question) -> Advice:
    answer = question.task["answer"]
    if isinstance(answer, list | tuple) and answer:  # several, that are each right
        answer = answer[0]
    if answer is None:
        raise ValueError("the task's answer is missing (None)")
    return Advice(str(answer), str(question.task.get("explanation") or ""))


_one_question_at_a_time = threading.Lock()


def at_terminal(question: Question) -> str:
    with _one_question_at_a_time:
        turns = (f"{m['role']}: {message_text(m)}" for m in question.messages)
        lines, request = ["\nThe agent asks for advice.", *turns], "Your answer: "
        if question.draft:
            lines.append(f"Its draft, with a confidence of {question.confidence:.2f}:")
            lines.append(question.draft)
            request = "Your answer, or + to approve the draft: "
        print(plain_text("\n".join(lines)), file=sys.stderr)
        answer = ""
        while not answer.strip():
            print(request, end="", file=sys.stderr, flush=True)
            if not (answer := sys.stdin.readline()):
                raise InfrastructureError("nobody is at the terminal: its input has ended")
        return question.draft if question.draft and answer.strip() == "+" else answer


class OpenAIExpert:
    """A model behind an OpenAI-compatible API. It reads the conversation, and has no tools."""

    def __init__(self, model: str, base_url: str | None = None, api_key: str | None = None):
        self.model, self._hosted = model, HostedModel(model, base_url, api_key)

    def __call__(self, question: Question) -> str:
        # Servers refuse calls to tools that a request does not declare, so these go as text.
        roles = ("user" if m["role"] == "tool" else m["role"] for m in question.messages)
        turns = zip(roles, map(message_text, question.messages), strict=True)
        return self._hosted.say([{"role": role, "content": text} for role, text in turns])


def chosen_expert(setting: str | Expert) -> Expert:
    if not isinstance(setting, str):
        return setting
    named: dict[str, Expert] = {"dataset": from_dataset, "terminal": at_terminal}
    return named.get(setting) or OpenAIExpert(setting.removeprefix(PREFIX))


async def consult(expert: Expert, question: Question) -> Advice:
    # A person takes their time and one question after another, so only the episode's limit holds.
    is_person = expert is at_terminal or getattr(expert, "is_person", False)
    given = await (call if is_person else call_with_retries)(expert, question)
    if isinstance(given, ToolCall):
        given = Advice("", calls=[given])
    advice = given if isinstance(given, Advice) else Advice(given)
    if not (isinstance(advice.answer, str) and (advice.answer.strip() or advice.calls)):
        raise InfrastructureError(f"the expert must answer with text, and gave {advice.answer!r}")
    if question.calls and advice.answer.strip() == question.draft.strip():
        advice = replace(advice, answer="", calls=question.calls)
    explanation = _as_text(str(advice.explanation or ""))
    return replace(advice, answer=_as_text(advice.answer), explanation=explanation)


def _as_text(text: str) -> str:
    return text.strip().encode(errors="replace").decode()  # SQLite refuses lone surrogates
