"""Episodes whose replies the model samples."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence

from apprentice.agents.policy import Speaker, Turn
from apprentice.engine.sampler import Sampler
from apprentice.episode import Episode, Step
from apprentice.seeds import seed_for
from apprentice.tasks.task import Task
from apprentice.training.player import Player


class Rollouts(Player):
    def __init__(self, player: Player, sampler: Sampler, max_prompt_tokens: int):
        super().__init__(player.recipe, player.chat, player.agents, max_prompt_tokens)
        self.sampler = sampler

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
                limit = self.recipe.max_turn_tokens
                step = await asyncio.wrap_future(
                    self.sampler.submit(turn.prompt_ids, limit, temperature, seed)
                )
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

        replies = (step.action_ids for episode in earlier for step in episode.steps)
        self.agents.run(play_all(), lambda until: self.sampler.serve(until, replies))
        return episodes

    def _expect(self, more_lanes: int) -> None:
        self.sampler.expect(more_lanes)
