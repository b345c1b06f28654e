"""Many episodes at once, whoever gives the replies."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from apprentice.agents.policy import Speaker
from apprentice.chat.format import ChatFormat
from apprentice.episode import Episode
from apprentice.recipe import Recipe
from apprentice.rollouts.agent_loop import AgentLoop
from apprentice.rollouts.episode import run_episode, score_group, settle
from apprentice.tasks.task import Task


class Player:
    def __init__(
        self, recipe: Recipe, chat: ChatFormat | None, agents: AgentLoop, max_prompt_tokens: int
    ):
        """A hosted model has no `chat` format."""
        self.recipe, self._chat, self.agents = recipe, chat, agents
        self.max_prompt_tokens = max_prompt_tokens
        self._room = asyncio.Semaphore(recipe.episodes_at_once)  # batches may overlap

    @property
    def chat(self) -> ChatFormat:
        assert self._chat is not None
        return self._chat

    def script(
        self,
        tasks: Sequence[Task],
        speaker: Callable[[int], Speaker],
        on_episode: Callable[[], None] = lambda: None,
        attempts: int = 1,
    ) -> list[Episode]:
        """`attempts` episodes of each task, with replies that do not come from the model."""
        episodes = self.agents.run(self._play(tasks, attempts, speaker, on_episode))
        settle(episodes, self.recipe)
        return episodes

    def _expect(self, more_lanes: int) -> None:
        """Hears how many more episodes run side by side, or with a negative number, fewer."""

    async def _play(
        self,
        tasks: Sequence[Task],
        attempts: int,
        speaker: Callable[[int], Speaker],
        on_episode: Callable[[], None],
    ) -> list[Episode]:
        total = len(tasks) * attempts
        numbers = iter(range(total))
        done: dict[int, Episode] = {}

        async def lane() -> None:
            try:
                for number in numbers:
                    group, task = number // attempts, tasks[number // attempts]
                    async with self._room:
                        done[number] = await run_episode(
                            self.recipe, self._chat, self.max_prompt_tokens, task, speaker(number)
                        )
                    done[number].group = group
                    members = range(group * attempts, (group + 1) * attempts)
                    if all(member in done for member in members):
                        await score_group(self.recipe, task, [done[member] for member in members])
                    on_episode()
            finally:
                self._expect(-1)

        lanes = min(total, self.recipe.episodes_at_once)
        self._expect(lanes)
        await asyncio.gather(*(lane() for _ in range(lanes)))
        return [done[number] for number in range(total)]
