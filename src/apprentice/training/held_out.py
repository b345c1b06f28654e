"""Scoring a run's policy on held-out tasks, so that all its scores come from one grader."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from apprentice.agents.ability import Ability, of_checkpoint
from apprentice.episode import Episode
from apprentice.evaluation.evaluate import calibrate, evaluate, reported
from apprentice.evaluation.statistics import paired_gain, summarize, withheld
from apprentice.rollouts.player import Player
from apprentice.runs.folder import damage
from apprentice.runs.writer import RunWriter
from apprentice.tasks import Splits, Task
from apprentice.tasks.streams import starts
from apprentice.training.student import Student, WeightSync

log = logging.getLogger(__name__)


_NO_START = "the checkpoint of update 0 is damaged, so the start cannot be scored again"


class HeldOut:
    def __init__(
        self, player: Player, student: Student, sync: WeightSync, splits: Splits, writer: RunWriter
    ):
        self.player, self.student, self.sync = player, student, sync
        self.writer, self.run, self.tasks = writer, writer.run, splits.evaluation
        self._all_validation = splits.validation
        # Whole streams are held out, which may be over the limit.
        recipe = player.recipe
        self.validation_tasks = starts(splits.validation, recipe.stream_field, recipe.eval_limit)

    def evaluate(self, stage: str) -> None:
        """`untrained` or `before`."""
        if stage == "before":
            self.calibrate(0)
        episodes = self._play(self.tasks, 0, stage)
        self.writer.record_evaluations({stage: episodes}, {stage: _summary(episodes, 0)})

    def finish(self, update: int, was_resumed: bool) -> None:
        """A resumed run's code may have changed, so its starting policy is scored again."""
        before, summary = self.run.evaluation("before"), dict[str, Any]()
        is_comparable = not (was_resumed and damage(self.run.checkpoint_folder(0)))
        if was_resumed and is_comparable:
            earlier, before = before, self._play_saved(0, self.tasks, update, "before")
            summary["before"] = self.run.summary["before"] | _summary(before, 0)
            if _outcomes(before) != _outcomes(earlier):
                log.warning(
                    "The starting policy scores differently now, as after a change of grader."
                )
                self.writer.forget_evaluation("untrained")
                summary["before"] = _summary(before, 0)
        for ability in self.calibrate(update):
            ability.save(self.run.checkpoint_folder(update))
        after, report = reported(self.player, self.tasks, update, "after")
        summary["after"] = _summary(after, update) | report
        summary["gain"] = paired_gain(before, after) if is_comparable else withheld(_NO_START)
        self.writer.record_evaluations({"before": before, "after": after}, summary)

    def calibrate(self, update: int) -> list[Ability]:
        self.sync.catch_up(update)
        return calibrate(self.player, self._all_validation, update)

    def validate(self, update: int) -> float | None:
        self.calibrate(update)
        episodes = self._play(self.validation_tasks, update)
        self.writer.record_validations(self.run.validations | {update: _outcomes(episodes)})
        outcome: float | None = summarize(episodes)["outcome"]
        return outcome

    def validate_again(self, current: int) -> None:
        """On a resume, so that the checkpoints that are kept compete under today's grader."""
        whole = {u for u, folder in self.run.checkpoints().items() if not damage(folder)}
        kept = sorted({0, *self.run.validations} & whole)
        played = {u: self._play_saved(u, self.validation_tasks, current) for u in kept}
        self.writer.record_validations({u: _outcomes(own) for u, own in played.items()})

    def _play_saved(
        self, update: int, tasks: list[Task], current: int, name: str | None = None
    ) -> list[Episode]:
        self._load(folder := self.run.checkpoint_folder(update))
        episodes = self._play(tasks, update, name, of_checkpoint(self.player.abilities, folder))
        self._load(self.run.checkpoint_folder(current))
        return episodes

    def _load(self, checkpoint: Path) -> None:
        self.student.load(checkpoint)
        self.sync.is_behind = True

    def _play(
        self, tasks: list[Task], update: int, name: str | None = None, saved: Sequence[Ability] = ()
    ) -> list[Episode]:
        self.sync.catch_up(update)
        player = replace(self.player, abilities=saved or self.player.abilities)
        # Imitation is yet to teach the untrained model how to reply, so its failures stop nothing.
        may_fail = name == "untrained"
        return evaluate(player, tasks, update, name, may_fail=may_fail)


def _summary(episodes: list[Episode], update: int) -> dict[str, Any]:
    return summarize(episodes) | {"update": update}


def _outcomes(episodes: list[Episode]) -> list[float | None]:
    return [episode.outcome for episode in episodes]
