"""A run from start to end: imitate, evaluate, learn by RL, and evaluate again."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from apprentice.core.progress import Progress
from apprentice.episode import Episode
from apprentice.errors import UserError, WorkerLost
from apprentice.recipe import Recipe
from apprentice.rollouts.player import Player
from apprentice.runs import checkpoints
from apprentice.runs.dashboards import dashboards
from apprentice.runs.folder import read_json
from apprentice.runs.info import identity
from apprentice.runs.plot import plot_learning_curve
from apprentice.runs.run import Run
from apprentice.runs.writer import RunWriter
from apprentice.tasks.splits import Sides, Splits
from apprentice.training.held_out import HeldOut
from apprentice.training.loop import Loop
from apprentice.training.objectives import Imitation
from apprentice.training.sources.demonstrations import Demonstrations
from apprentice.training.sources.rollouts import Rollouts
from apprentice.training.stage import Metrics, Stage
from apprentice.training.student import Student, WeightSync
from apprentice.training.watch import Watch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunDescription:
    """What a run's folder is told about its recipe and tasks."""

    info: dict[str, Any]
    sides: Sides
    overlap: dict[str, Any] | None


class Trainer:
    def __init__(self, player: Player, student: Student, sync: WeightSync, splits: Splits):
        self.player, self.student, self.sync, self.splits = player, student, sync, splits
        self.recipe, self.progress = player.recipe, Progress(player.recipe.reads_terminal)

    def train(self, run: Run, about: RunDescription) -> Run:
        """It outlives the loss of Ray's learners, but not two losses between two checkpoints."""
        resumed_from = None
        while True:
            try:
                with closing(rollouts := Rollouts(self.player, self.sync, self.splits.train)):
                    return self._train(run, about, rollouts)
            except WorkerLost as loss:
                if resumed_from == (resumed_from := max(run.checkpoints(), default=-1)):
                    raise UserError(f"{loss} It is the second since the last checkpoint.") from None
                log.warning("%s New learners go on from the last checkpoint.", loss)
                self.player.abilities = [type(a)(self.recipe) for a in self.player.abilities]
                self.sync.is_behind = True

    def imitation(self, rollouts: Rollouts, identity: object = None) -> Loop:
        source = Demonstrations(self.player, self.splits, rollouts.draw, identity)
        return self._loop(Stage("imitation", "Imitating", len(source.batches), source, Imitation))

    def reinforcement(self, rollouts: Rollouts) -> Loop:
        recipe = self.recipe
        stage = Stage("update", "Training", recipe.updates, rollouts)
        every, validate = recipe.checkpoint_every, recipe.eval_every
        return self._loop(replace(stage, checkpoint_every=every, validate_every=validate))

    def _train(self, run: Run, about: RunDescription, rollouts: Rollouts) -> Run:
        is_resumed = bool(run.checkpoints())
        loop, held_out = (self._resume if is_resumed else self._start)(run, about, rollouts)
        watch = Watch(self.recipe, self.player.abilities)
        watch.recall(run.metrics)

        def record_update(metrics: Metrics, episodes: list[Episode]) -> None:
            if findings := watch.see(metrics, episodes):
                metrics["findings"] = findings
            if loop.stage.is_due(loop.stage.validate_every, loop.done):
                metrics["validation"] = held_out.validate(loop.done)
            elif loop.done % self.recipe.calibrate_every == 0 and loop.done < self.recipe.updates:
                held_out.calibrate(loop.done)  # so that a run that stops early can be served
            held_out.writer.record_update(metrics, episodes)

        with dashboards(run, self.recipe.wandb_project) as boards:
            loop.stage = replace(loop.stage, record=record_update, dashboards=boards)
            loop.run(held_out.writer, self.progress)
        if run.summary.get("after", {}).get("update") != loop.done:
            held_out.finish(loop.done, is_resumed)
        plot_learning_curve(run)
        for ability in self.player.abilities:
            ability.plot(run, self.splits)
        return run

    def _start(self, run: Run, about: RunDescription, rollouts: Rollouts) -> tuple[Loop, HeldOut]:
        """Everything up to checkpoint 0, the policy as RL begins."""
        start_from_earlier_run(self.recipe, self.student.load)
        self._begin_abilities()
        imitating = None
        if self.recipe.imitates:
            imitating = self.imitation(rollouts, (identity(about.info), self.student.fingerprint()))
            self._take_up(imitating, run)
        writer = (held_out := self._held_out(run, about)).writer
        if not (imitating and imitating.done):
            writer.start(self.player.chat.template.source)
            if imitating:
                held_out.evaluate("untrained")
        if imitating:
            imitating.run(writer, self.progress)
        held_out.evaluate("before")
        summary = {"overlap": about.overlap} if about.overlap else {}
        if self.recipe.eval_every:  # RL may only make it worse
            summary["before"] = run.summary["before"] | {"validation": held_out.validate(0)}
        writer.record_evaluations({}, summary)
        writer.rewind(0)
        (loop := self.reinforcement(rollouts)).save(writer)
        return loop, held_out

    def _take_up(self, loop: Loop, run: Run) -> None:
        """A stage before RL goes on only with the same examples. Otherwise it begins again."""
        own = loop.stage.source.state().items()
        for folder in list(run.checkpoints(loop.stage.name).values())[-1:]:
            if not loop.damage(folder) and own <= read_json(folder / "state.json").items():
                loop.resume(run, folder)
                self._begin_abilities()

    def _resume(self, run: Run, about: RunDescription, rollouts: Rollouts) -> tuple[Loop, HeldOut]:
        recipe = self.recipe
        if recipe.kl_weight or recipe.objective:  # an annotator may keep the starting weights
            self.student.load(run.checkpoint_folder(0))
        loop = self.reinforcement(rollouts)
        loop.resume(run, checkpoints.to_resume(run, loop.damage))
        self._begin_abilities()
        held_out = self._held_out(run, about)
        held_out.writer.rewind(loop.done)
        if recipe.eval_every and (loop.done < recipe.updates or "after" not in run.summary):
            held_out.validate_again(loop.done)
        return loop, held_out

    def _begin_abilities(self) -> None:
        for ability in self.player.abilities:
            ability.begin(self.splits.train)

    def _loop(self, stage: Stage) -> Loop:
        return Loop(stage, self.student, self.sync, self.player.abilities)

    def _held_out(self, run: Run, about: RunDescription) -> HeldOut:
        writer = RunWriter(run.path, about.info, about.sides)
        return HeldOut(self.player, self.student, self.sync, self.splits, writer)


def start_from_earlier_run(recipe: Recipe, load: Callable[[Path], object]) -> None:
    if recipe.start_from:
        earlier = Run.open(recipe.start_from)
        if (rank := earlier.info["settings"]["lora_rank"]) != recipe.lora_rank:
            raise UserError(f"start_from needs lora_rank={rank}, as {earlier.path} has.")
        if (roles := earlier.info["settings"]["role_adapters"]) != list(recipe.role_adapters):
            raise UserError(f"start_from needs role_adapters={roles}, as {earlier.path} has.")
        load(earlier.checkpoint())
