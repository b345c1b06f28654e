"""Episodes whose replies a model samples."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from apprentice.agents.policy import Speaker, Turn
from apprentice.engine.sampler import Sampler
from apprentice.episode import Episode, Step
from apprentice.seeds import seed_for
from apprentice.tasks.task import Task
from apprentice.training.player import Player


class Collector(Player, ABC):
    @abstractmethod
    async def sample(self, turn: Turn, temperature: float, seed: int) -> Step: ...

    def meanwhile(self, until: Future[Any], earlier: Sequence[Episode] = ()) -> None:
        """What the calling thread does while the episodes run."""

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
        remaining = iter(batches)

        def speaker(number: int) -> Speaker:
            async def sample(turn: Turn) -> Step:
                seed = seed_for(self.recipe.seed, key, len(episodes) + number, turn.index)
                step = await self.sample(turn, temperature, seed)
                step.version = version
                return step

            return sample

        async def play_all() -> None:
            # On a thread, since drawing and storing a batch may run the memory's encoder.
            while tasks := await asyncio.to_thread(next, remaining, ()):
                played = await self._play(tasks, attempts, speaker, on_episode)
                for episode in played:
                    episode.group += len(episodes) // attempts
                await asyncio.to_thread(on_batch, played)
                episodes.extend(played)

        self.agents.run(play_all(), lambda until: self.meanwhile(until, earlier))
        return episodes


class Rollouts(Collector):
    def __init__(self, player: Player, sampler: Sampler, max_prompt_tokens: int):
        super().__init__(player.recipe, player.chat, player.agents, max_prompt_tokens)
        self.sampler = sampler

    async def sample(
        self,
        turn: Turn,
        temperature: float,
        seed: int,
        *,
        longest: int | None = None,
        top_p: float = 1.0,
        on_token: Callable[[list[int]], None] = lambda _: None,
    ) -> Step:
        """A turn may ask for up to `longest` tokens, which by default is `max_turn_tokens`."""

        def watch(ids: list[int]) -> bool:
            if not (stops := turn.steering.stops(self.chat, ids)):
                on_token(ids)
            return stops

        prompt, usual = turn.prompt_ids + turn.opening, self.recipe.max_turn_tokens
        room = self.max_prompt_tokens + usual - len(prompt)
        limit = min(turn.steering.max_tokens or usual, longest or usual, room)
        return await asyncio.wrap_future(
            self.sampler.submit(prompt, limit, temperature, seed, top_p, watch)
        )

    def meanwhile(self, until: Future[Any], earlier: Sequence[Episode] = ()) -> None:
        self.sampler.serve(until, (s.action_ids for episode in earlier for s in episode.steps))

    def _expect(self, more_lanes: int) -> None:
        self.sampler.expect(more_lanes)
