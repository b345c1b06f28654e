"""Many episodes at once.

Agents run on an event loop in a thread of their own, and the calling thread runs the model. So a
slow tool stalls nobody, a notebook's loop is left alone, and Ctrl-C reaches the caller.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from apprentice.advice.policy import charge_for_advice
from apprentice.agents.policy import Speaker, Turn
from apprentice.chat.format import ChatFormat
from apprentice.engine.sampler import Sampler
from apprentice.episode import Episode, Step
from apprentice.recipe import Recipe
from apprentice.seeds import seed_for
from apprentice.tasks.task import Task
from apprentice.training.episodes import run_episode, score_group

T = TypeVar("T")

_CLEAN_UP_SECONDS = 10.0


class AgentLoop:
    """One loop for a whole run, since users' async clients are tied to the loop that made them."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def run(
        self,
        work: Coroutine[Any, Any, T],
        meanwhile: Callable[[Future[T]], None] = lambda until: None,
    ) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        meanwhile(future)
        return future.result()

    def close(self) -> None:
        """Cancel what still runs, and give environments a moment to close."""

        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        wait([asyncio.run_coroutine_threadsafe(cancel_all(), self.loop)], _CLEAN_UP_SECONDS)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(1)
        with suppress(RuntimeError):  # an agent still blocks it
            self.loop.close()


class Rollouts:
    def __init__(
        self,
        recipe: Recipe,
        chat: ChatFormat,
        sampler: Sampler,
        agents: AgentLoop,
        max_prompt_tokens: int,
    ):
        self.recipe, self.chat, self.sampler, self.agents = recipe, chat, sampler, agents
        self.max_prompt_tokens = max_prompt_tokens

    def collect(
        self,
        batches: Iterable[Sequence[Task]],
        *,
        key: object,
        attempts: int,
        temperature: float,
        version: int,
        earlier: Sequence[Episode] = (),
        on_episode: Callable[[], None] = lambda: None,
        on_batch: Callable[[list[Episode]], None] = lambda _: None,
    ) -> list[Episode]:
        """`attempts` scored episodes of each task, in order. `key` seeds their randomness.

        A batch is drawn only when the one before has ended. They all share one cache.
        `earlier` episodes only make sampling faster.
        """
        episodes: list[Episode] = []

        def speaker(number: int) -> Speaker:
            async def sample(turn: Turn) -> Step:
                seed = seed_for(self.recipe.seed, key, len(episodes) + number, turn.index)
                limit = self.recipe.max_turn_tokens
                step = await asyncio.wrap_future(
                    self.sampler.submit(turn.prompt_ids, limit, temperature, seed)
                )
                step.version = version
                return step

            return sample

        async def play_all() -> None:
            for tasks in batches:
                played = await self._play(tasks, attempts, speaker, on_episode)
                for episode in played:
                    episode.group += len(episodes) // attempts
                on_batch(played)
                episodes.extend(played)

        replies = (step.action_ids for episode in earlier for step in episode.steps)
        self.agents.run(play_all(), lambda until: self.sampler.serve(until, replies))
        return episodes

    def script(
        self,
        tasks: Sequence[Task],
        speaker: Callable[[int], Speaker],
        on_episode: Callable[[], None] = lambda: None,
    ) -> list[Episode]:
        """One episode of each task, with replies that do not come from the model."""
        return self.agents.run(self._play(tasks, 1, speaker, on_episode))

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
                    done[number] = await run_episode(
                        self.recipe, self.chat, self.max_prompt_tokens, task, speaker(number)
                    )
                    done[number].group = group
                    members = range(group * attempts, (group + 1) * attempts)
                    if all(member in done for member in members):
                        await score_group(self.recipe, task, [done[member] for member in members])
                    on_episode()
            finally:
                self.sampler.expect(-1)

        lanes = min(total, self.recipe.max_concurrent_episodes)
        self.sampler.expect(lanes)
        await asyncio.gather(*(lane() for _ in range(lanes)))
        if self.recipe.expert:
            for episode in done.values():
                charge_for_advice(episode)
        return [done[number] for number in range(total)]
