"""Episodes whose replies a model samples."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from apprentice.advice.advisor import Briefed, varied
from apprentice.agents import calling
from apprentice.agents.policy import Speaker, Turn
from apprentice.core.seeds import seed_for
from apprentice.engine.sampling.sampler import Sampler
from apprentice.episode import Blame, Episode, Step
from apprentice.rollouts.episode import settle
from apprentice.rollouts.player import Player
from apprentice.runs import checkpoints
from apprentice.tasks.task import Task


@dataclass(frozen=True)
class Job:
    """`attempts` episodes of each task. With the `key`, an episode's number seeds it."""

    tasks: Sequence[Task]
    attempts: int
    temperature: float
    key: object
    first_number: int = 0


class Collector(Player, ABC):
    @property
    def tokens_computed(self) -> int:
        return 0

    @abstractmethod
    async def play(
        self, job: Job, on_episode: Callable[[], None] = lambda: None
    ) -> list[Episode]: ...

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
        replays: bool = False,
    ) -> list[Episode]:
        """`attempts` scored episodes of each task, in order. `key` seeds their randomness.

        A batch is drawn only when the one before has ended. They all share one cache.
        `earlier` episodes only make sampling faster. With `replays`, those that an outage took
        are played again.
        """
        episodes: list[Episode] = []
        remaining = iter(batches)

        async def play_all() -> None:
            # On a thread, since drawing and storing a batch may run the memory's encoder.
            while tasks := await asyncio.to_thread(next, remaining, ()):
                job = Job(tasks, attempts, temperature, key, len(episodes))
                played = await self.play(job, on_episode)
                if replays:
                    await self._replay(job, played)
                for episode in played:
                    for step in episode.steps:
                        step.version = version
                    episode.group += len(episodes) // attempts
                await asyncio.to_thread(on_batch, played)
                episodes.extend(played)

        self.agents.run(play_all(), lambda until: self.meanwhile(until, earlier))
        settle(episodes, self.recipe)
        return episodes

    async def _replay(self, job: Job, played: list[Episode]) -> None:
        """Each as a new episode, with the random numbers that it had."""

        async def again(number: int) -> None:
            task, group = job.tasks[number // job.attempts], played[number].group
            task = varied(task) if isinstance(task, Briefed) else task
            one = replace(job, tasks=[task], attempts=1, first_number=job.first_number + number)
            (played[number],) = await self.play(one)
            played[number].group = group

        for delay in calling.RETRY_DELAYS:
            if lost := [n for n, episode in enumerate(played) if episode.blame is Blame.OUTAGE]:
                await asyncio.sleep(delay)
                await asyncio.gather(*map(again, lost))


class LocalCollector(Collector):
    """Its episodes run in this process, wherever their replies come from."""

    @abstractmethod
    async def sample(self, turn: Turn, temperature: float, seed: int) -> Step: ...

    async def play(self, job: Job, on_episode: Callable[[], None] = lambda: None) -> list[Episode]:
        def speaker(number: int) -> Speaker:
            key = (self.recipe.seed, job.key, job.first_number + number)
            return lambda turn: self.sample(turn, job.temperature, seed_for(*key, turn.index))

        return await self._play(job.tasks, job.attempts, speaker, on_episode)


class Rollouts(LocalCollector):
    def __init__(self, player: Player, sampler: Sampler, max_prompt_tokens: int):
        super().__init__(player.recipe, player.chat, player.agents, max_prompt_tokens)
        self.sampler = sampler

    @property
    def tokens_computed(self) -> int:
        return self.sampler.tokens_computed

    def load(self, checkpoint: Path) -> dict[str, Any]:
        return checkpoints.load(checkpoint, self.sampler.model)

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
            self.sampler.submit(prompt, limit, temperature, seed, top_p, watch, turn.role)
        )

    def meanwhile(self, until: Future[Any], earlier: Sequence[Episode] = ()) -> None:
        self.sampler.serve(until, (s.action_ids for episode in earlier for s in episode.steps))

    def _expect(self, more_lanes: int) -> None:
        self.sampler.expect(more_lanes)
