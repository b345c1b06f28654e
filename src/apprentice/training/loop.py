"""The one loop that runs every stage: get episodes, update the weights, record, and save."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from apprentice.agents.ability import Ability
from apprentice.core.progress import Progress
from apprentice.episode import Episode
from apprentice.runs import checkpoints
from apprentice.runs.folder import damage
from apprentice.runs.run import Run
from apprentice.runs.writer import RunWriter
from apprentice.training.interrupts import Interrupts
from apprentice.training.stage import Metrics, Stage
from apprentice.training.student import Student, WeightSync
from apprentice.training.watch import show_finding

_SECONDS_BETWEEN_SAVES = 300


class Loop:
    """The stage begins from the student's weights as they are."""

    def __init__(
        self, stage: Stage, student: Student, sync: WeightSync, abilities: Sequence[Ability]
    ):
        self.stage, self.student, self.sync, self.abilities = stage, student, sync, abilities
        self.done, self._saved = 0, time.monotonic()
        self._parts, self._interrupts = student.begin(stage.objective, stage.updates), Interrupts()

    def run(self, writer: RunWriter, progress: Progress) -> None:
        stage, save = self.stage, partial(self.save, writer)
        shown = progress.bar(stage.title, stage.updates, self.done)
        with self._interrupts.saving(save), shown as bar:
            if 0 < self.done < stage.updates:
                bar.console.out(f"{stage.title} resumes after step {self.done}.", highlight=False)
            while self.done < stage.updates:
                if stage.is_due(stage.validate_every, self.done + 1):
                    save()  # an update whose validation fails is made again
                metrics, episodes = self.update(writer)
                for dashboard in stage.dashboards:
                    dashboard(metrics)
                bar.advance(_note(metrics))
                for finding in metrics.get("findings", []):
                    show_finding(bar.console, finding, episodes)

    def update(self, writer: RunWriter | None = None) -> tuple[Metrics, list[Episode]]:
        stage, started = self.stage, time.perf_counter()
        episodes, useful = stage.source.episodes(self.done)
        collected = time.perf_counter()
        with self._interrupts.held():
            learned = self.student.update(useful, self.done)
            self.sync.is_behind = True
            seen = stage.source.trained_on(episodes, self.done)
            self.done += 1
            metrics = {"update": self.done, **seen, **learned}
            metrics["seconds_sampling"] = collected - started
            metrics["seconds"] = time.perf_counter() - started
            if writer:
                stage.record(metrics, episodes)
                if self._is_time_to_save():
                    self.save(writer)
        return metrics, episodes

    def save(self, writer: RunWriter) -> None:
        folder = writer.run.checkpoint_folder(self.done, self.stage.name)
        if not folder.exists():
            state = {"update": self.done, **self.student.state()}
            with checkpoints.saving(folder, state | self.stage.source.state()) as place:
                self.student.save(place)
                for ability in self.abilities:
                    ability.save(place)
        writer.prune_checkpoints()
        self._saved = time.monotonic()

    def damage(self, checkpoint: Path) -> str | None:
        faults = (ability.damage(checkpoint) for ability in self.abilities)
        return damage(checkpoint, self._parts) or next(filter(None, faults), None)

    def resume(self, run: Run, checkpoint: Path) -> None:
        state = self.student.resume(checkpoint)
        self.done, self.sync.is_behind = state["update"], True
        self.stage.source.restore(state, run)
        for ability in self.abilities:
            ability.load(checkpoint)

    def _is_time_to_save(self) -> bool:
        stage = self.stage
        if stage.checkpoint_every:
            intervals = (stage.checkpoint_every, stage.validate_every)
            return any(stage.is_due(every, self.done) for every in intervals)
        return self.done == stage.updates or time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES


def _note(metrics: Metrics) -> str:
    names = ("reward", "outcome") if "reward" in metrics else ("loss",)
    means = [f"{name} {metrics[name]:.2f}" for name in names if metrics.get(name) is not None]
    counts = [f"{metrics[name]} {name}" for name in ("failed", "unscored") if metrics.get(name)]
    return "  ".join(means + counts)
