"""Advice during RL. The drafts are trained as they are, so it serves only the memory.

The expert is asked afterwards, about the tasks on which asking would have paid. A lesson earns the
outcome of a later, similar task that is shown it.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from apprentice.advice.advisor import Advisor
from apprentice.advice.briefing import NAME, varied
from apprentice.agents.ability import brief, briefing_of
from apprentice.episode import REFLECTION, Episode, TaskId, by_group
from apprentice.rollouts.player import Player
from apprentice.tasks import Task

log = logging.getLogger(__name__)

_SHARE_CREDITED = 0.25
"""Of an update's tasks, since a group of lessons and their trials cost as much as a task does."""


class Lessons:
    def __init__(
        self, player: Player, advisor: Advisor, tasks: Mapping[TaskId, Task], version: int
    ):
        self.player, self.advisor, self.tasks, self.version = player, advisor, tasks, version

    def add_to(self, episodes: Sequence[Episode], key: object, worth_asking: float) -> None:
        """Advise each group whose mean outcome is below `worth_asking`.

        Its first scored episode gets the advice, and each may get a lesson to train on.
        """
        recipe, groups = self.player.recipe, by_group(e for e in episodes if e.outcome is not None)
        room = math.ceil(_SHARE_CREDITED * len(groups)) * recipe.reflection
        groups = [g for g in groups if fmean(e.outcome or 0.0 for e in g) < worth_asking]
        writers: list[tuple[Episode, Task, TaskId | None]] = []
        for group, task in zip(groups, self._briefed([g[0].task_id for g in groups]), strict=True):
            later = self.advisor.later_like(task) if room else None
            room -= later is not None
            advised = varied(task, skips_drafts=True, cost=0.0)
            writers += [(one, advised, later) for one in group[: 1 if later is None else None]]
        written = self._play([task for _, task, _ in writers], ("lessons", key), recipe.temperature)
        if lost := [own for own in written if not all(c.answer for c in own.consultations)]:
            cause = (lost[0].error or "").strip().splitlines()[-1]
            log.warning("The expert failed on %d tasks, which are not stored. %s", len(lost), cause)
        credited = []
        for (episode, _, later), own in zip(writers, written, strict=True):
            if all(consultation.answer for consultation in own.consultations):
                episode.consultations = own.consultations
                credited += [(episode, own, later)] if later is not None and own.steps else []
        self._credit(credited, key)

    def _credit(self, credited: Sequence[tuple[Episode, Episode, TaskId]], key: object) -> None:
        trials, later_tasks = [], self._briefed([later for _, _, later in credited])
        for (_, written, _), task in zip(credited, later_tasks, strict=True):
            answers = [one for one in briefing_of(task, NAME).recalled if one[0].kind == "answer"]
            lesson = self.advisor.as_recalled(written.consultations[-1].lesson, task)
            trials.append(varied(task, recalled=[*answers, *lesson]))
        played = self._play(trials, ("trials", key), self.player.recipe.eval_temperature)
        for (episode, written, _), trial in zip(credited, played, strict=True):
            if trial.outcome is not None and written.steps[-1].role == REFLECTION:
                episode.steps.append(replace(written.steps[-1], version=self.version))
                episode.role_outcomes[REFLECTION] = trial.outcome

    def _briefed(self, ids: Sequence[TaskId]) -> list[Task]:
        distinct = [self.tasks[id_] for id_ in dict.fromkeys(ids)]
        briefed = brief(self.player.abilities, distinct) if distinct else []
        return list(map({task.id: task for task in briefed}.__getitem__, ids))

    def _play(self, tasks: list[Task], key: object, temperature: float) -> list[Episode]:
        if not tasks:
            return []
        return self.player.collect(
            [tasks], key=key, attempts=1, temperature=temperature, version=self.version
        )
