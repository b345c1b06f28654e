"""Spending episodes on the tasks that currently teach something."""

import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from apprentice.algorithms.credit import groups_with_signal
from apprentice.core.seeds import seed_for
from apprentice.episode import Episode
from apprentice.settings import Settings
from apprentice.tasks.streams import label
from apprentice.tasks.task import Task

_LEAST_CHANCE = 0.1
"""So that a task that is too hard today is tried again."""


class Curriculum(Iterator[Task]):
    """A task's turn is skipped as often as its kind's recent groups had no signal."""

    def __init__(
        self, settings: Settings, order: Iterator[Task], drawn: int, state: Mapping[str, Any]
    ):
        """The `order` goes on after `drawn` tasks."""
        self.settings, self._order = settings, enumerate(order, drawn + 1)
        self._signal: dict[str, float] = dict(state.get("signal", {}))
        places = state.get("chosen", [])
        passed = islice(self._order, max(places, default=drawn) - drawn)
        self._chosen = deque((place, task) for place, task in passed if place in places)
        """Those that have not been trained on yet, of which `_started` have been handed out."""
        self._started = 0

    def state(self) -> dict[str, Any]:
        return {"signal": self._signal, "chosen": [place for place, _ in self._chosen]}

    def __next__(self) -> Task:
        # As far ahead as batches can be under way, so that no choice depends on where a run stops.
        ahead = (self.settings.max_staleness + 1) * self.settings.tasks_per_update
        self._choose(max(ahead, self._started + 1))
        self._started += 1
        return self._chosen[self._started - 1][1]

    def learn(self, episodes: Sequence[Episode]) -> int:
        """Takes an update's episodes. Returns how far the order of tasks is now used up."""
        self._choose((self.settings.max_staleness + 1) * self.settings.tasks_per_update)
        useful, place = groups_with_signal(episodes), 0
        scored = {episode.group for episode in episodes if episode.outcome is not None}
        pace = 0.25 if self.settings.curriculum_field else 1.0  # one task is one sample of a kind
        for group in sorted({episode.group for episode in episodes}):
            place, task = self._chosen.popleft()
            self._started -= 1
            if group in scored:
                known = self._signal.get(kind := self._kind(task), 1.0)
                self._signal[kind] = known + pace * ((group in useful) - known)
        return place

    def _choose(self, count: int) -> None:
        while len(self._chosen) < count:
            place, task = next(self._order)
            luck = random.Random(seed_for(self.settings.seed, "curriculum", place)).random()
            if luck < max(_LEAST_CHANCE, self._signal.get(self._kind(task), 1.0)):
                self._chosen.append((place, task))

    def _kind(self, task: Task) -> str:
        field = self.settings.curriculum_field
        return label(task, field, "curriculum_field") if field else repr(task.id)
