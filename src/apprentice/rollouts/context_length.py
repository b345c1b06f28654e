"""Whether tasks start, and whether their first prompts fit the context."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from apprentice.agents.calling import call, episode_scope
from apprentice.agents.env import opened
from apprentice.agents.policy import too_long
from apprentice.agents.tool import schemas
from apprentice.chat.conversation import Conversation
from apprentice.chat.format import ChatFormat
from apprentice.chat.screen import Screen
from apprentice.errors import UserError
from apprentice.recipe import Recipe
from apprentice.rollouts.blame import is_outage
from apprentice.rollouts.episode import missing_field
from apprentice.tasks import Task

_OUTAGES_TO_GIVE_UP = 3


@dataclass(frozen=True)
class Context:
    """The tightest limit on a prompt and its reply, and what sets it."""

    tokens: int
    cause: str
    for_reply: int
    first_prompts: Sequence[tuple[Task, int]] = ()
    """The tasks that have been measured, with their lengths."""

    @classmethod
    def of(cls, recipe: Recipe, model_limit: int | None) -> Context:
        context = cls(model_limit or 2**31, "the model", recipe.max_turn_tokens)
        return context.within(recipe.max_context_tokens or context.tokens, "max_context_tokens")

    def within(self, tokens: int, cause: str) -> Context:
        return replace(self, tokens=tokens, cause=cause) if tokens < self.tokens else self

    @property
    def for_prompt(self) -> int:
        return self.tokens - self.for_reply

    @property
    def misfits(self) -> list[tuple[Task, int]]:
        return [(task, tokens) for task, tokens in self.first_prompts if tokens > self.for_prompt]

    def check(self) -> None:
        limit = f"The context is {self.tokens} tokens, set by {self.cause}."
        if self.for_prompt <= 0:
            raise UserError(
                f"max_turn_tokens={self.for_reply} leaves no room for a prompt. {limit}"
            )
        if misfits := self.misfits:
            task, tokens = misfits[0]
            names = ", ".join(repr(other.id) for other, _ in misfits[1:6])
            others = f" Nor do {len(misfits) - 1} other tasks, such as {names}." if names else ""
            raise UserError(
                f"Task {task.id!r} does not fit: {too_long(tokens, self.for_prompt)}."
                f"{others} {limit}"
            )


async def first_prompt_lengths(
    recipe: Recipe, chat: ChatFormat, tasks: Sequence[Task], limit: int
) -> list[tuple[Task, int]]:
    """A prompt that is far too long is not encoded, and its length is a lower bound."""
    if recipe.env is None:  # an agent's prompts cannot be known without running it
        return []
    conversation, lengths, outages = Conversation(chat, Screen(recipe.secret_values())), [], 0
    for task in {id(task): task for task in tasks}.values():
        try:
            with episode_scope(recipe.tool_timeout):
                async with (
                    asyncio.timeout(recipe.episode_timeout),
                    opened(recipe.env, deepcopy(task.data)) as env,
                ):
                    prompt = conversation.whole(await call(env.reset), schemas(env.tools), limit)
        except Exception as error:
            if not is_outage(error):
                cause = f"{type(error).__name__}: {error}\n{missing_field(error, task)}".strip()
                raise UserError(f"Task {task.id!r} cannot start. {cause}") from error
            # Not a fault in the task. Its episodes will be counted, and shown, as unscored.
            if (outages := outages + 1) == _OUTAGES_TO_GIVE_UP:
                break
            continue
        lengths.append((task, prompt.tokens))
    return lengths
