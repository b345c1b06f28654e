"""Spending episodes on the tasks that currently teach something."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator, Sequence

from apprentice.algorithms.credit import groups_with_signal
from apprentice.episode import Episode
from apprentice.seeds import seed_for
from apprentice.settings import Settings
from apprentice.tasks.streams import label
from apprentice.tasks.task import Task

_LEAST_CHANCE = 0.1
"""So that a task that is too hard today is tried again."""


class Curriculum:
    """A task's turn is skipped as often as its kind's recent groups had no signal."""

    def __init__(self, settings: Settings, signal: dict[str, float] | None = None):
        self.settings, self.signal = settings, signal or {}
        self._given: deque[tuple[str, int]] = deque()

    def chosen(self, tasks: Iterator[Task], drawn: int) -> Iterator[Task]:
        field = self.settings.curriculum_field
        for place, task in enumerate(tasks, drawn + 1):
            kind = label(task, field, "curriculum_field") if field else repr(task.id)
            luck = random.Random(seed_for(self.settings.seed, "curriculum", place)).random()
            if luck < max(_LEAST_CHANCE, self.signal.get(kind, 1.0)):
                self._given.append((kind, place))
                yield task

    def learn(self, episodes: Sequence[Episode]) -> int:
        """Takes an update's episodes. Returns how far the order of tasks is now used up."""
        useful, place = groups_with_signal(episodes), 0
        scored = {episode.group for episode in episodes if episode.outcome is not None}
        pace = 0.25 if self.settings.curriculum_field else 1.0  # one task is one sample of a kind
        for group in sorted({episode.group for episode in episodes}):
            kind, place = self._given.popleft()
            if group in scored:
                known = self.signal.get(kind, 1.0)
                self.signal[kind] = known + pace * ((group in useful) - known)
        return place
