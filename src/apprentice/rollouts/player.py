"""Many episodes at once, whoever gives the replies."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Self

from apprentice.agents import calling
from apprentice.agents.ability import Ability
from apprentice.agents.policy import LimitReached, PromptTooLong, Speaker, Turn
from apprentice.chat.format import ChatFormat
from apprentice.core.seeds import digest, seed_for
from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Blame, Ending, Episode, Step
from apprentice.errors import UserError
from apprentice.models.backend import Backend
from apprentice.models.services import PromptOverflow
from apprentice.recipe import Recipe
from apprentice.rollouts.agent_loop import AgentLoop
from apprentice.rollouts.blame import charge_for_failures, count_failures
from apprentice.rollouts.context_length import Context, first_prompt_lengths
from apprentice.rollouts.episode import run_episode, score_group
from apprentice.tasks.task import Task

_SECONDS_TO_CLOSE = 30


@dataclass(frozen=True)
class Job:
    """`attempts` episodes of each task. With the `key`, an episode's number seeds it."""

    tasks: Sequence[Task]
    attempts: int
    temperature: float
    key: object
    first_number: int = 0


class NoModel(Backend):
    """For a player whose replies are all scripted, or sampled elsewhere."""

    async def sample(self, prompt: Turn, params: SamplingParams) -> Step:
        raise RuntimeError("this player has no model")


@dataclass
class Player:
    recipe: Recipe
    format: ChatFormat | None
    """A hosted model has none."""
    agents: AgentLoop
    context: Context
    abilities: Sequence[Ability] = ()
    backend: Backend = field(default_factory=NoModel)
    room: asyncio.Semaphore | None = None
    """The limit on episodes at once. Batches may overlap, so a player's copies share it."""
    known: dict[str, Step] | None = None
    """The likeliest reply to each prompt that has been met, while the weights stay as they are."""

    def __post_init__(self) -> None:
        self.context = self.context.within(*self.backend.context)
        self._room = self.room = self.room or asyncio.Semaphore(self.recipe.episodes_at_once)

    @property
    def chat(self) -> ChatFormat:
        assert self.format is not None
        return self.format

    def remembering(self) -> Self:
        """A copy for playing the same tasks in several ways, with the same weights."""
        return replace(self, known={}) if self.format and self.known is None else self

    def measure(self, tasks: Sequence[Task], seconds: float = inf) -> None:
        """Build these tasks' first prompts, so that the context can say whether they fit."""
        limit = self.context.for_prompt
        lengths = first_prompt_lengths(self.recipe, self.chat, tasks, limit, seconds)
        self.context = replace(self.context, first_prompts=self.agents.run(lengths))

    def close(self) -> None:
        with suppress(UserError):  # the loop is blocked, which has been reported
            wait([self.agents.submit(self.backend.close())], _SECONDS_TO_CLOSE)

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
            # On a thread, since an ability may work hard to brief a batch, or to learn from it.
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

        def work(until: Future[Any]) -> None:
            self.backend.work(until, (s.action_ids for episode in earlier for s in episode.steps))

        self.agents.run(play_all(), work)
        return self.settle(episodes)

    def script(
        self,
        tasks: Sequence[Task],
        speaker: Callable[[int], Speaker],
        on_episode: Callable[[], None] = lambda: None,
        attempts: int = 1,
    ) -> list[Episode]:
        """`attempts` episodes of each task, with replies that do not come from the model."""
        return self.settle(self.agents.run(self._in_lanes(tasks, attempts, speaker, on_episode)))

    def settle(self, episodes: list[Episode]) -> list[Episode]:
        """The last word on a batch's scores: failures are counted, and abilities are paid for."""
        count_failures(episodes, self.recipe)
        for ability in self.abilities:
            for episode in (episode for episode in episodes if episode.outcome is not None):
                ability.settle(episode)
        charge_for_failures(episodes, self.recipe)
        return episodes

    async def play(self, job: Job, on_episode: Callable[[], None] = lambda: None) -> list[Episode]:
        def speaker(number: int) -> Speaker:
            def speak(turn: Turn) -> Any:
                seed = seed_for(self.recipe.seed, job.key, job.first_number + number, turn.index)
                params = SamplingParams(self.recipe.max_turn_tokens, job.temperature, seed)
                return self.sample(turn, params)

            return speak

        episodes = self._in_lanes(job.tasks, job.attempts, speaker, on_episode)
        return await self.backend.guarding(episodes)

    async def sample(self, turn: Turn, params: SamplingParams) -> Step:
        """The reply is no longer than the turn asks for, or than the context has room for."""
        room = self.context.tokens - len(turn.prompt_ids) - len(turn.opening)
        limit = min(params.max_tokens, turn.steering.max_tokens or room, room)
        try:
            if self.known is None or params.temperature:
                return await self.backend.sample(turn, replace(params, max_tokens=limit))
            ids = turn.prompt_ids + turn.opening
            if (key := digest(ids, turn.role, limit, [*turn.steering.stop])) not in self.known:
                step = await self.backend.sample(turn, replace(params, max_tokens=limit))
                self.known[key] = replace(step, prompt_ids=[])
            return replace(deepcopy(self.known[key]), prompt_ids=ids)
        except PromptOverflow as error:
            # A first prompt is the task's doing. A later one has grown by the agent's own turns.
            ending = LimitReached(Ending.OUT_OF_CONTEXT)
            raise (ending if turn.index else PromptTooLong(str(error))) from None

    async def episode(self, task: Task, speaker: Speaker) -> Episode:
        room = self.context.for_prompt
        return await run_episode(self.recipe, self.format, room, task, speaker, self.abilities)

    async def _in_lanes(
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
                        done[number] = await self.episode(task, speaker(number))
                    done[number].group = group
                    members = range(group * attempts, (group + 1) * attempts)
                    if all(member in done for member in members):
                        await score_group(self.recipe, task, [done[member] for member in members])
                    on_episode()
            finally:
                self.backend.expect(-1)

        lanes = min(total, self.recipe.episodes_at_once)
        self.backend.expect(lanes)
        await asyncio.gather(*(lane() for _ in range(lanes)))
        return [done[number] for number in range(total)]

    async def _replay(self, job: Job, played: list[Episode]) -> None:
        """Each as a new episode, with the random numbers that it had."""

        async def again(number: int) -> None:
            task, group = job.tasks[number // job.attempts], played[number].group
            one = replace(job, tasks=[task], attempts=1, first_number=job.first_number + number)
            (played[number],) = await self.play(one)
            played[number].group = group

        for delay in calling.RETRY_DELAYS:
            if lost := [n for n, episode in enumerate(played) if episode.blame is Blame.OUTAGE]:
                await asyncio.sleep(delay)
                await asyncio.gather(*map(again, lost))
