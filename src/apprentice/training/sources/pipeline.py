"""Groups of episodes that start up to `max_staleness` updates before they are trained.

Groups are trained in the order of their tasks, and at most `max_staleness + 1` batches are under
way. So no sample can be too old, none is dropped for being slow, and a batch has the same tasks as
in a synchronous run.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from apprentice.episode import Episode
from apprentice.rollouts.player import Job, Player
from apprentice.tasks import Task


class Pipeline:
    def __init__(self, player: Player):
        self.player, self.recipe = player, player.recipe
        self._groups: deque[Future[list[Episode]]] = deque()

    def missing(self, needed: int, done: int, is_refill: bool) -> int:
        """How many groups to start, after `done` updates, before `needed` are taken."""
        recipe = self.recipe
        batches = 0 if is_refill else min(recipe.max_staleness + 1, recipe.updates - done)
        return max(0, max(needed, batches * recipe.tasks_per_update) - len(self._groups))

    def start(self, tasks: Sequence[Task], key: object) -> None:
        size = self.recipe.group_size
        for number, task in enumerate(tasks):
            job = Job([task], size, self.recipe.temperature, key, number * size)
            self._groups.append(self.player.agents.submit(self.player.play(job)))

    def take(self, count: int) -> list[Episode]:
        """The oldest groups, once they have ended."""
        oldest = [self._groups.popleft() for _ in range(count)]

        async def ended() -> list[list[Episode]]:
            return await asyncio.gather(*map(asyncio.wrap_future, oldest))

        groups = self.player.agents.run(ended())
        for number, group in enumerate(groups):
            for episode in group:
                episode.group = number
        return self.player.settle([episode for group in groups for episode in group])

    def close(self) -> None:
        while self._groups:
            self._groups.pop().cancel()
