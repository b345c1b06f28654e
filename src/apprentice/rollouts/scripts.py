"""Speakers whose replies do not come from the model."""

from collections.abc import Generator, Iterator, Sequence
from copy import deepcopy
from itertools import chain, repeat

from apprentice.agents.arguments import parameters_of
from apprentice.agents.calling import call
from apprentice.agents.policy import Speaker, Turn
from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import ToolCall, assistant_message
from apprentice.chat.replies import demonstrated_ids
from apprentice.episode import Ending, Episode, Message, Step
from apprentice.recipe.recipe import DemonstratedReply, Recipe
from apprentice.tasks import Task


def reciting(chat: ChatFormat, replies: Sequence[DemonstratedReply]) -> Speaker:
    """Gives the replies in turn, and then the last again and again."""
    remaining = chain(replies, repeat(replies[-1]))

    async def speak(turn: Turn) -> Step:
        reply = next(remaining) if turn.uses_turn else "No notes."
        return Step(turn.prompt_ids, chat.template.encode_reply(as_message(reply), turn.tools))

    return speak


def demonstrating(recipe: Recipe, chat: ChatFormat, task: Task) -> Speaker:
    replies: Iterator[DemonstratedReply] | None = None
    secrets = recipe.secret_values()

    def next_reply(messages: list[Message]) -> DemonstratedReply:
        nonlocal replies
        assert recipe.demonstrator is not None
        try:
            if isinstance(replies, Generator):
                return replies.send(messages)  # type: ignore[no-any-return]
            if replies is None:
                wants_prompt = "messages" in parameters_of(recipe.demonstrator)
                extra = {"messages": messages} if wants_prompt else {}
                script = recipe.demonstrator(deepcopy(task.data), **extra)
                replies = iter([script] if isinstance(script, str) else script)
            return next(replies)
        except StopIteration:
            raise ValueError(
                "the demonstrator ran out of replies before the episode ended"
            ) from None

    async def speak(turn: Turn) -> Step:
        reply = await call(next_reply, turn.messages)
        if not turn.uses_turn and not isinstance(reply, str):
            raise ValueError("a summary is due here, so the demonstrator must give text")
        ids = demonstrated_ids(chat, turn.prompt_ids, as_message(reply), turn.tools, secrets)
        return Step(turn.prompt_ids, ids)

    return speak


def fault_of(episode: Episode) -> str | None:
    """Why a scripted episode should not be imitated."""
    if episode.ending in (Ending.OUT_OF_TURNS, Ending.OUT_OF_CONTEXT):
        return f"It ended {episode.ending}, before its last reply."
    if any("malformed" in step.rewards for step in episode.steps):
        results = (m["content"] for m in episode.messages if m["role"] == "tool")
        return next((r for r in results if r.startswith("Error")), "A call of its cannot be run.")
    return episode.error


def as_message(reply: object) -> Message:
    if isinstance(reply, str):
        return assistant_message(reply)
    calls = [reply] if isinstance(reply, ToolCall) else reply
    if not (isinstance(calls, list) and calls and all(isinstance(c, ToolCall) for c in calls)):
        raise TypeError(f"a demonstrated reply is text, a ToolCall or a list of them: {reply!r}")
    return assistant_message("", calls)
