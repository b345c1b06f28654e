"""Whether tasks start, and whether their first prompts fit the context."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from math import inf

from apprentice.agents.calling import call, episode_scope
from apprentice.agents.deadlines import Deadline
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

log = logging.getLogger(__name__)

SECONDS_TO_MEASURE = 5.0
"""Before training. A task that then turns out not to start, or not to fit, is only unscored."""
_OUTAGES_TO_GIVE_UP = 3
_UNCHECKED = (
    "To save time, only %d of %d tasks were checked before starting: the largest of each kind. "
    "If another cannot start or does not fit, it will be unscored. `apprentice check` checks more."
)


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
    recipe: Recipe, chat: ChatFormat, tasks: Sequence[Task], limit: int, seconds: float = inf
) -> list[tuple[Task, int]]:
    """A prompt that is far too long is not encoded, and its length is a lower bound.

    As many environments are open at once as in training. After `seconds`, no more are opened.
    """
    if recipe.env is None:  # an agent's prompts cannot be known without running it
        return []
    conversation = Conversation(chat, Screen(recipe.secret_values()))
    tasks = [*{id(task): task for task in tasks}.values()]
    waiting, deadline = deque(_likeliest_to_fail_first(tasks)), time.monotonic() + seconds
    lengths: dict[int, int] = {}
    faults: dict[int, Exception] = {}
    outages = []

    async def lane(place: int) -> None:
        while True:
            try:
                lengths[place] = await _length(recipe, conversation, tasks[place], limit)
            except Exception as error:
                # An outage is no fault in the task. Its episodes will be shown as unscored.
                if is_outage(error):
                    outages.append(place)
                else:
                    faults[place] = error
            is_over = faults or len(outages) >= _OUTAGES_TO_GIVE_UP
            if is_over or not waiting or time.monotonic() > deadline:
                return
            place = waiting.popleft()

    lanes = min(len(tasks), recipe.episodes_at_once)
    await asyncio.gather(*(lane(waiting.popleft()) for _ in range(lanes)))
    if faults:
        task, error = tasks[min(faults)], faults[min(faults)]
        cause = f"{type(error).__name__}: {error}\n{missing_field(error, task)}".strip()
        raise UserError(f"Task {task.id!r} cannot start. {cause}") from error
    if waiting and len(outages) < _OUTAGES_TO_GIVE_UP:
        log.warning(_UNCHECKED, len(tasks) - len(waiting), len(tasks))
    return [(tasks[place], lengths[place]) for place in sorted(lengths)]


async def _length(recipe: Recipe, conversation: Conversation, task: Task, limit: int) -> int:
    assert recipe.env is not None
    with episode_scope(recipe.tool_timeout):
        async with Deadline(recipe.episode_timeout), opened(recipe.env, deepcopy(task.data)) as env:
            return conversation.whole(await call(env.reset), schemas(env.tools), limit).tokens


def _likeliest_to_fail_first(tasks: Sequence[Task]) -> list[int]:
    """Their places: the largest of each shape, which is its fields and their types, and so on."""
    shapes = defaultdict(list)
    for place in sorted(range(len(tasks)), key=lambda place: -len(repr(tasks[place].data))):
        shapes[frozenset((name, type(v)) for name, v in tasks[place].data.items())].append(place)
    ranked = (pair for own in shapes.values() for pair in enumerate(own))
    return [place for _, place in sorted(ranked, key=lambda pair: pair[0])]
