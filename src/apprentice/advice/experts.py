"""Who answers when the agent asks."""

import sys
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from apprentice.agents.calling import call, call_with_retries
from apprentice.core.text import message_text, plain_text
from apprentice.episode import Message
from apprentice.errors import InfrastructureError
from apprentice.helper_models import HostedModel
from apprentice.models.openai_client import PREFIX


@dataclass(frozen=True)
class Question:
    task: dict[str, Any]
    messages: list[Message]
    """The conversation that the agent was asked to reply to."""


@dataclass(frozen=True)
class Advice:
    answer: str
    """It becomes the agent's reply, word for word."""
    explanation: str = ""
    """What the agent draws its lesson from."""
    share: bool = False
    """Whether a served agent may give it to other callers too."""


class Declined(Exception):
    """The expert has seen the question and gives no answer. The agent goes on alone."""


Expert = Callable[[Question], str | Advice | Awaitable[str | Advice]]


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
        print(plain_text("\n".join(["\nThe agent asks for advice.", *turns])), file=sys.stderr)
        answer = ""
        while not answer.strip():
            print("Your answer: ", end="", file=sys.stderr, flush=True)
            if not (answer := sys.stdin.readline()):
                raise InfrastructureError("nobody is at the terminal: its input has ended")
        return answer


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
    advice = given if isinstance(given, Advice) else Advice(given)
    if not (isinstance(advice.answer, str) and advice.answer.strip()):
        raise InfrastructureError(f"the expert must answer with text, and gave {advice.answer!r}")
    explanation = _as_text(str(advice.explanation or ""))
    return Advice(_as_text(advice.answer), explanation, advice.share)


def _as_text(text: str) -> str:
    return text.strip().encode(errors="replace").decode()  # SQLite refuses lone surrogates
