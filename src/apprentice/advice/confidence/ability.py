"""Asking by confidence as an ability. Training never asks, so it cannot learn to always ask."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from apprentice.advice import baselines, demonstrating
from apprentice.advice.ability import Advising
from apprentice.advice.briefing import NAME, Briefing
from apprentice.advice.confidence.calibration import Calibration
from apprentice.advice.confidence.lessons import Lessons
from apprentice.advice.confidence.measuring import measure
from apprentice.advice.confidence.policy import DraftingPolicy
from apprentice.advice.confidence.report import asking_report
from apprentice.advice.gate import Gate, tool_of
from apprentice.advice.policy import charge_for_advice
from apprentice.agents.ability import Demonstration, brief, briefing_of
from apprentice.agents.policy import Policy
from apprentice.core.seeds import digest
from apprentice.episode import Episode, TaskId
from apprentice.errors import UserError
from apprentice.recipe import Recipe
from apprentice.rollouts.player import Player
from apprentice.runs.run import Run
from apprentice.settings import Settings
from apprentice.settings.declaration import Mark, marked
from apprentice.tasks import Splits, Task
from apprentice.tasks.streams import long_starts

log = logging.getLogger(__name__)

_NOT_SHAPING = {"advice_cost", "eval_limit", *marked(Settings, Mark.FREE | Mark.MODEL)}
_SHAPING = {"ask_before", "calibration_limit"} | set(marked(Settings, Mark.PLAYED)) - _NOT_SHAPING
"""The settings that a calibration depends on. A model's folder may move."""
_SHARE_STORED = 0.8
"""Of the demonstrations. A full memory gives more of the cases in which what is recalled helps."""
_ONE_LESSON_IN = 6
"""How to write one is soon learned, and each costs as much as several answers."""


class ConfidentAsking(Advising):
    def __init__(self, recipe: Recipe):
        super().__init__(recipe)
        self.calibration: Calibration | None = None
        self._tasks: dict[TaskId, Task] = {}
        self._is_evaluation = False
        """Only an evaluation asks."""
        self._told: dict[TaskId, Briefing] = {}
        self._asked: dict[TaskId, Any] = defaultdict(dict)
        self._gate: tuple[float, Gate] | None = None

    def brief(self, tasks: Sequence[Task], training_key: object) -> list[Briefing]:
        briefings = super().brief(tasks, None)
        if self._is_evaluation and self.calibration:
            briefings = [self.priced(one, self.recipe.advice_cost) for one in briefings]
            self._told |= zip((task.id for task in tasks), briefings, strict=True)
        return briefings

    def priced(
        self, briefing: Briefing, cost: float, permits: Callable[[float], bool] | None = None
    ) -> Briefing:
        if not self._gate or self._gate[0] != cost:
            calibration = self.calibration or Calibration()
            self._gate = cost, calibration.choose(cost, self.recipe.ask_before)[1]
            called = set(map(tool_of, calibration.confidence.weights))
            for name in set(self.recipe.ask_before) - called if calibration.trials else ():
                log.warning(
                    "ask_before has %r, which calibration never saw called. Misspelt?", name
                )
        return replace(briefing, cost=cost, gate=replace(self._gate[1], permits=permits))

    def wrap(self, policy: Policy, briefing: Briefing) -> Policy:
        return DraftingPolicy(policy, self._with_expert(briefing), self.recipe.ask_before)

    def settle(self, episode: Episode) -> None:
        if self._is_evaluation:
            charge_for_advice(episode)

    def follow_up(
        self, player: Player, episodes: Sequence[Episode], key: object, version: int
    ) -> None:
        if self.advisor.memory:
            bar = (self.calibration or Calibration()).bar(self.recipe.advice_cost)
            Lessons(player, self.advisor, self._tasks, version).add_to(episodes, key, bar)

    def calibrate(self, player: Player, tasks: Sequence[Task], version: int) -> bool:
        recipe, known = self.recipe, self.calibration
        if known and (known.update, known.conditions) == (version, self._conditions):
            return False
        chosen = long_starts(tasks, recipe.stream_field, recipe.calibration_limit)
        measured = measure(player, chosen, version, self._asked) if chosen else Calibration()
        self.calibration = replace(measured, update=version, conditions=self._conditions)
        self._gate = None
        return True

    @cached_property
    def _conditions(self) -> str:
        """All that shapes a draft or the expert's answer."""
        settings = self.recipe.plain_settings()
        own = sorted(settings.keys() - (Recipe.model_fields.keys() - _SHAPING))
        return digest([(name, settings[name]) for name in own], self.recipe.origin.code_digest)

    def prepare_to_serve(self, version: int, asks_a_person: bool) -> None:
        if not (known := self.calibration):
            return
        if known.update != version:
            message = "The confidence is that of update %d, and these are the weights of update %d."
            log.warning(f"{message} Finish the run to calibrate it again.", known.update, version)
        elif known.conditions != self._conditions:
            log.warning(
                "The confidence was calibrated with other settings or code, so it may be off."
            )
        self.calibration, self._gate = known.with_perfect_expert() if asks_a_person else known, None

    def begin(self, tasks: Sequence[Task]) -> None:
        super().begin(tasks)
        self._tasks = {task.id: task for task in tasks}

    def save(self, checkpoint: Path) -> None:
        super().save(checkpoint)
        if self.calibration:
            self.calibration.write(checkpoint)

    def load(self, checkpoint: Path) -> None:
        super().load(checkpoint)
        self.calibration, self._gate = Calibration.read(checkpoint), None

    def damage(self, checkpoint: Path) -> str | None:
        try:
            Calibration.read(checkpoint)
        except UserError as error:
            return str(error)
        return super().damage(checkpoint)

    def for_evaluation(self, tasks: Sequence[Task]) -> Self:
        copy = super().for_evaluation(tasks)
        copy.calibration, copy._is_evaluation = self.calibration, True
        return copy

    def demonstrate(self, player: Player, shown: Sequence[Demonstration], key: int) -> None:
        chance = demonstrating.chances(self.recipe.seed, key)
        demonstrating.add_advice(player, self.advisor, shown, chance, _SHARE_STORED, _ONE_LESSON_IN)
        super().demonstrate(player, shown, key)

    def report(self, player: Player, tasks: Sequence[Task], version: int) -> dict[str, Any]:
        assert self.calibration
        forgetful = self.never_asking(player, tasks, version)
        unaided = self.drafts(player, tasks, version) if self.recipe.memory else forgetful
        report = asking_report(self.calibration, self.recipe, unaided, forgetful)
        return baselines.both(player, tasks, forgetful) | report

    def never_asking(self, player: Player, tasks: Sequence[Task], version: int) -> list[Episode]:
        """With the memory that the evaluation began with, to which nothing is added."""
        told = [briefing_of(task, NAME) for task in brief(player.abilities, tasks)]
        return baselines.played_with(player, tasks, self._unaided(told), version, "Never asking")

    def drafts(self, player: Player, tasks: Sequence[Task], version: int) -> list[Episode]:
        """The evaluation's tasks again, with what each of them recalled, and with no expert."""
        told = [self._told[task.id] for task in tasks]
        return baselines.played_with(player, tasks, self._unaided(told), version, "Grading drafts")

    def _unaided(self, briefings: Sequence[Briefing]) -> list[Briefing]:
        gate = Gate((self.calibration or Calibration()).confidence)
        return [Briefing(one.task, one.recalled, gate=gate) for one in briefings]

    def plot(self, run: Run, splits: Splits) -> None:
        from apprentice.advice import plots

        super().plot(run, splits)
        if (asking := run.summary["after"].get("asking")) and asking["reliability"]:
            plots.plot_reliability(run, asking["reliability"], asking["calibration_error"])
            plots.plot_cost_curve(run, asking["curve"])
