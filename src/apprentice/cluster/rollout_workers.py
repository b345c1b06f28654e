"""Rollout workers as Ray actors. Each plays whole groups, with its own sampler and cache."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from apprentice.cluster.shipping import DEATHS, Shipped, cause_of, share_cores
from apprentice.episode import Blame, Ending, Episode
from apprentice.errors import UserError, first_line
from apprentice.rollouts.agent_loop import AgentLoop
from apprentice.rollouts.player import Job, NoModel, Player

log = logging.getLogger(__name__)

_SECONDS_TO_START = 1800
_MOST_CALLS = 100_000
"""Ray's own limit on an actor's calls must not queue new weights behind episodes."""


class _Worker:
    def start(self, shipped: Shipped, among: int) -> int:
        """Returns the most tokens that it can take in a prompt and its reply."""
        share_cores(among)
        self._stack = ExitStack()
        player = self._stack.enter_context(shipped.opened(among))
        self._player = replace(player, backend=shipped.build.backend(player))
        return self._player.context.tokens

    async def adopt(self, weights: Any, version: int) -> None:
        await asyncio.to_thread(self._player.backend.adopt, weights, version)

    async def play(self, job: Job) -> tuple[list[Episode], int]:
        future = self._player.agents.submit(self._player.play(job))
        return await asyncio.wrap_future(future), self._player.backend.tokens_computed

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


class RayPlayer(Player):
    """It hands each group to a worker."""

    backend: RolloutWorkers

    async def play(self, job: Job, on_episode: Callable[[], None] = lambda: None) -> list[Episode]:
        async def group(number: int) -> list[Episode]:
            first = job.first_number + number * job.attempts
            own = replace(job, tasks=[job.tasks[number]], first_number=first)
            for episode in (episodes := await self.backend.play_group(own)):
                episode.group = number
                on_episode()
            return episodes

        groups = await asyncio.gather(*map(group, range(len(job.tasks))))
        return [episode for episodes in groups for episode in episodes]


class RolloutWorkers(NoModel):
    def __init__(self, agents: AgentLoop, shipped: Shipped, places: Sequence[dict[str, Any]]):
        self.agents, self._shipped, self._count = agents, shipped, len(places)
        self._latest: tuple[Any, int] | None = None
        self._slots = [self._started(place) for place in places]
        self._retrying = asyncio.Lock()
        try:
            self.context = min(slot.started.result() for slot in self._slots), "the sampler"
        except RayError as error:
            self._stop()
            if isinstance(error, DEATHS):
                raise UserError(
                    f"A rollout worker died as it started: {first_line(error)}"
                ) from None
            raise cause_of(error) from None

    def adopt(self, weights: Any, version: int) -> None:
        self._latest = ray.put(weights), version

        async def offer(slot: _Slot) -> None:
            try:
                await self._caught_up(slot)
            except DEATHS:
                self._replace(slot)

        async def offer_to_all() -> None:
            # One that is still starting takes them before its first group.
            await asyncio.gather(*(offer(slot) for slot in self._slots if slot.is_ready))

        self.agents.run(offer_to_all())

    async def close(self) -> None:
        await asyncio.to_thread(self._stop)

    def _stop(self) -> None:
        """Environments get a moment to close."""
        closing = [slot.actor.close.remote() for slot in self._slots]
        ray.wait(closing, num_returns=len(closing), timeout=12)
        for slot in self._slots:
            ray.kill(slot.actor)

    async def play_group(self, job: Job) -> list[Episode]:
        with suppress(*DEATHS):
            return await self._attempt(job)
        try:
            # One at a time, so that a task that kills its worker takes no other with it again.
            async with self._retrying:
                return await self._attempt(job)
        except DEATHS as death:
            error = f"Its rollout worker died twice: {first_line(death)}"
        return [
            Episode(job.tasks[0].id, ending=Ending.ERROR, error=error, blame=Blame.OUTAGE)
            for _ in range(job.attempts)
        ]

    async def _attempt(self, job: Job) -> list[Episode]:
        slot = min(self._slots, key=lambda slot: (not slot.is_ready, slot.groups))
        slot.groups += 1
        try:
            started = asyncio.shield(asyncio.wrap_future(slot.started))
            await asyncio.wait_for(started, _SECONDS_TO_START)
            await self._caught_up(slot)
            episodes, tokens = await slot.actor.play.remote(job)
        except DEATHS:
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
        self.tokens_computed += max(0, tokens - slot.tokens)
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
