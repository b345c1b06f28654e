"""Rollout workers as Ray actors. Each plays whole groups, with its own sampler and cache."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError

from apprentice.advice.advisor import Briefed, varied
from apprentice.advice.experts import Expert, chosen_expert
from apprentice.cluster.shipping import Shipped, cause_of, share_cores
from apprentice.episode import Blame, Ending, Episode
from apprentice.errors import UserError, first_line
from apprentice.rollouts.player import Player
from apprentice.training.rig import apart
from apprentice.training.rollouts import Collector, Job

log = logging.getLogger(__name__)

_DEATHS = (RayActorError, OutOfMemoryError)
_SECONDS_TO_START = 1800
_MOST_CALLS = 100_000
"""Ray's own limit on an actor's calls must not queue new weights behind episodes."""


class _Worker:
    def start(self, shipped: Shipped, among: int) -> int:
        """Returns the longest prompt that it can take."""
        share_cores(among)
        self._stack = ExitStack()
        player, context = self._stack.enter_context(shipped.opened(among))
        self._rollouts: Any = apart(player, context)
        self._expert = chosen_expert(player.recipe.expert) if player.recipe.expert else None
        return int(self._rollouts.max_prompt_tokens)

    async def adopt(self, weights: Any, version: int) -> None:
        await asyncio.to_thread(self._rollouts.adopt, weights, version)

    async def play(self, job: Job) -> tuple[list[Episode], int]:
        work = self._rollouts.play(_with_expert(job, self._expert))
        future = self._rollouts.agents.submit(work)
        return await asyncio.wrap_future(future), self._rollouts.tokens_computed

    async def close(self) -> None:
        await asyncio.to_thread(self._stack.close)


@dataclass(eq=False)
class _Slot:
    place: dict[str, Any]
    actor: Any
    started: Any
    weights: object = None
    adopting: asyncio.Lock = field(default_factory=asyncio.Lock)
    groups: int = 0
    tokens: int = 0

    @property
    def is_ready(self) -> bool:
        return bool(self.started.done())


class RayRollouts(Collector):
    def __init__(self, player: Player, shipped: Shipped, places: Sequence[dict[str, Any]]):
        self._shipped, self._count = shipped, len(places)
        self._latest: tuple[Any, int] | None = None
        self._slots = [self._started(place) for place in places]
        self._tokens, self._retrying = 0, asyncio.Lock()
        try:
            room = min(slot.started.result() for slot in self._slots)
        except RayError as error:
            self.close()
            if isinstance(error, _DEATHS):
                raise UserError(
                    f"A rollout worker died as it started: {first_line(error)}"
                ) from None
            raise cause_of(error) from None
        super().__init__(player.recipe, player.chat, player.agents, room)

    @property
    def tokens_computed(self) -> int:
        return self._tokens

    def adopt(self, weights: Any, version: int) -> None:
        self._latest = ray.put(weights), version

        async def offer(slot: _Slot) -> None:
            try:
                await self._caught_up(slot)
            except _DEATHS:
                self._replace(slot)

        async def offer_to_all() -> None:
            # One that is still starting takes them before its first group.
            await asyncio.gather(*(offer(slot) for slot in self._slots if slot.is_ready))

        self.agents.run(offer_to_all())

    async def play(self, job: Job, on_episode: Callable[[], None] = lambda: None) -> list[Episode]:
        async def group(number: int) -> list[Episode]:
            first = job.first_number + number * job.attempts
            episodes = await self._group(
                replace(job, tasks=[job.tasks[number]], first_number=first)
            )
            for episode in episodes:
                episode.group = number
                on_episode()
            return episodes

        groups = await asyncio.gather(*map(group, range(len(job.tasks))))
        return [episode for episodes in groups for episode in episodes]

    def close(self) -> None:
        """Environments get a moment to close."""
        closing = [slot.actor.close.remote() for slot in self._slots]
        ray.wait(closing, num_returns=len(closing), timeout=12)
        for slot in self._slots:
            ray.kill(slot.actor)

    async def _group(self, job: Job) -> list[Episode]:
        with suppress(*_DEATHS):
            return await self._attempt(job)
        try:
            # One at a time, so that a task that kills its worker takes no other with it again.
            async with self._retrying:
                return await self._attempt(job)
        except _DEATHS as death:
            error = f"Its rollout worker died twice: {first_line(death)}"
        return [
            Episode(job.tasks[0].id, ending=Ending.ERROR, error=error, blame=Blame.OUTAGE)
            for _ in range(job.attempts)
        ]

    async def _attempt(self, job: Job) -> list[Episode]:
        slot = min(self._slots, key=lambda slot: (not slot.is_ready, slot.groups))
        slot.groups += 1
        try:
            await asyncio.wait_for(
                asyncio.shield(asyncio.wrap_future(slot.started)), _SECONDS_TO_START
            )
            await self._caught_up(slot)
            episodes, tokens = await slot.actor.play.remote(_with_expert(job, None))
        except _DEATHS:
            self._replace(slot)
            raise
        except RayError as error:
            raise cause_of(error) from None
        except TimeoutError:
            raise UserError(
                "A rollout worker died, and the cluster has no room for another."
            ) from None
        finally:
            slot.groups -= 1
        self._tokens += max(0, tokens - slot.tokens)
        slot.tokens = max(tokens, slot.tokens)
        return list(episodes)

    async def _caught_up(self, slot: _Slot) -> None:
        async with slot.adopting:
            if (latest := self._latest) and slot.weights is not latest:
                await slot.actor.adopt.remote(*latest)
                slot.weights = latest

    def _replace(self, dead: _Slot) -> None:
        if dead in self._slots:
            log.warning("A rollout worker died. It is replaced, and its episodes are run again.")
            ray.kill(dead.actor)
            self._slots[self._slots.index(dead)] = self._started(dead.place)

    def _started(self, place: dict[str, Any]) -> _Slot:
        worker_class: Any = ray.remote(_Worker)
        actor = worker_class.options(**place, max_concurrency=_MOST_CALLS).remote()
        return _Slot(place, actor, actor.start.remote(self._shipped, self._count).future())


def _with_expert(job: Job, expert: Expert | None) -> Job:
    """A briefing travels without its expert, of which each worker has its own."""
    tasks = [
        varied(task, expert=expert) if isinstance(task, Briefed) else task for task in job.tasks
    ]
    return replace(job, tasks=tasks)
