"""The training loop: collect, score, assign credit, update, record."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from apprentice.advice import memories
from apprentice.advice.advisor import Advisor
from apprentice.algorithms.credit import groups_with_signal
from apprentice.cli.report import show_finding
from apprentice.core.progress import Progress
from apprentice.episode import Episode
from apprentice.evaluation.statistics import batch_metrics
from apprentice.rollouts.failures import FailureWatch
from apprentice.runs import checkpoints
from apprentice.runs.dashboards import dashboards
from apprentice.runs.episode_files import read_episodes
from apprentice.runs.plot import plot_advice_rate, plot_learning_curve
from apprentice.runs.run import Run
from apprentice.runs.writer import RunWriter, identity
from apprentice.tasks.order import endless, training_order
from apprentice.tasks.splits import Sides, Splits
from apprentice.tasks.streams import by_stream
from apprentice.tasks.task import Task
from apprentice.training.held_out import HeldOut
from apprentice.training.imitation import Imitation, demonstrations
from apprentice.training.interrupts import Interrupts
from apprentice.training.rig import Rig
from apprentice.training.setup import start_from_earlier_run
from apprentice.training.sources.curriculum import Curriculum
from apprentice.training.sources.pipeline import Pipeline
from apprentice.training.watch import Watch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """What a run's folder is told about its recipe and tasks."""

    info: dict[str, Any]
    sides: Sides
    overlap: dict[str, Any] | None


class Trainer:
    held_out: HeldOut

    def __init__(self, rig: Rig, splits: Splits):
        self.rollouts, self.learning, self.splits = rig.rollouts, rig.learning, splits
        self.recipe, self.pipeline = rig.rollouts.recipe, Pipeline(rig.rollouts)
        self.rig, self.failures = rig, FailureWatch(self.recipe.max_unscored)
        rig.sampler_is_behind = True
        self.tasks = training_order(splits.train, self.recipe)
        # A resumed run takes its memory from its checkpoint.
        starting = memories.for_evaluation(self.recipe, None) if self.recipe.run_folder else None
        self.advisor = Advisor(
            self.recipe, splits.train, starting or memories.at_start(self.recipe)
        )
        self.curriculum: Curriculum | None = None
        self.updates = self.tasks_drawn = 0
        self.last_episodes: list[Episode] = []
        self.interrupts, self.watch = Interrupts(), Watch(self.recipe)

    def train(self, run: Run, record: Record) -> Run:
        recipe, is_resumed = self.recipe, bool(run.checkpoints())
        writer = self._resume(run, record) if is_resumed else self._start(run, record)
        self.watch.recall(run.metrics)
        progress = Progress(recipe.reads_terminal).stage("Training", recipe.updates, self.updates)
        with (
            dashboards(run, recipe.wandb_project) as boards,
            self.interrupts.saving(partial(self._save, writer)),
            progress as stage,
        ):
            while self.updates < recipe.updates:
                if recipe.eval_every and self._is_due(recipe.eval_every, self.updates + 1):
                    self._save(writer)  # an update whose validation fails is made again
                metrics, episodes = self.update(partial(self._record, writer))
                for board in boards:
                    board(metrics)
                stage.advance(_note(metrics))
                for finding in metrics.get("findings", []):
                    show_finding(stage.console, finding, episodes)
        if run.summary.get("after", {}).get("update") != self.updates:
            self.held_out.finish(self.updates, self.advisor.memory, is_resumed)
        plot_learning_curve(run)
        if recipe.expert and recipe.has_streams:
            plot_advice_rate(run, by_stream(self.splits.evaluation, recipe.stream_field).values())
        return run

    def update(
        self, record: Callable[[dict[str, Any], list[Episode]], None] = lambda *_: None
    ) -> tuple[dict[str, Any], list[Episode]]:
        started, sampled_before = time.perf_counter(), self.rollouts.tokens_computed
        episodes, useful = self._collect()
        collected = time.perf_counter()
        with self.interrupts.held():
            self.advisor.remember(episodes)
            learned = self.learning.update(useful, self.updates) | self._staleness(episodes)
            self.rig.sampler_is_behind = True
            self.updates, self.last_episodes = self.updates + 1, episodes
            self.tasks_drawn += len(episodes) // self.recipe.group_size
            if self.curriculum:
                self.tasks_drawn = self.curriculum.learn(episodes)
            costs = {
                "tokens_sampler": self.rollouts.tokens_computed - sampled_before,
                "seconds_sampling": collected - started,
                "seconds": time.perf_counter() - started,
            }
            metrics = {"update": self.updates, **batch_metrics(episodes), **learned, **costs}
            record(metrics, episodes)
        return metrics, episodes

    def _record(self, writer: RunWriter, metrics: dict[str, Any], episodes: list[Episode]) -> None:
        if findings := self.watch.see(metrics, episodes):
            metrics["findings"] = findings
        validates = self.recipe.eval_every and self._is_due(self.recipe.eval_every, self.updates)
        if validates:
            metrics["validation"] = self.held_out.validate(self.updates, self.advisor.memory)
        writer.record_update(metrics, episodes)
        if validates or self._is_due(self.recipe.checkpoint_every, self.updates):
            self._save(writer)

    def _collect(self) -> tuple[list[Episode], list[Episode]]:
        """All of an update's episodes, and those to learn from."""
        recipe = self.recipe
        episodes = self._play(recipe.tasks_per_update, first_group=0)
        if not recipe.chosen_algorithm.dynamic_sampling:
            return episodes, episodes
        for _ in range(recipe.max_refills):
            if missing := recipe.tasks_per_update - len(
                groups_with_signal(episodes, by_outcome=True)
            ):
                episodes += self._play(missing, first_group=episodes[-1].group + 1)
        useful = groups_with_signal(episodes, by_outcome=True)
        return episodes, [episode for episode in episodes if episode.group in useful]

    def _play(self, task_count: int, first_group: int) -> list[Episode]:
        key = (self.updates, first_group)
        self.rig.catch_up(self.updates)
        if self.recipe.max_staleness:
            more = self.pipeline.missing(task_count, self.updates, is_refill=first_group > 0)
            self.pipeline.start(self.advisor.brief(list(islice(self.tasks, more)), key), key)
            episodes = self.pipeline.take(task_count)
        else:
            episodes = self.rollouts.collect(
                [self.advisor.brief(list(islice(self.tasks, task_count)), key)],
                key=key,
                earlier=self.last_episodes,
                attempts=self.recipe.group_size,
                temperature=self.recipe.temperature,
                version=self.updates,
            )
        self.failures.check_update(episodes)
        if not self.updates:
            _warn_of_idle_roles(episodes, self.recipe.role_adapters)
        for episode in episodes:
            episode.group += first_group
        return episodes

    def _staleness(self, episodes: list[Episode]) -> dict[str, int]:
        ages = [self.updates - step.version for episode in episodes for step in episode.steps]
        assert max(ages, default=0) <= self.recipe.max_staleness
        return {"staleness": max(ages, default=0)} if self.recipe.max_staleness else {}

    def _start(self, run: Run, record: Record) -> RunWriter:
        """Everything up to checkpoint 0, the policy as RL begins."""
        start_from_earlier_run(self.recipe, self.learning.load)
        imitating = self._imitation(run, record.info) if self.recipe.imitates else None
        writer = self._writer(run, record)
        if not (imitating and imitating.done):
            writer.start(self.rollouts.chat.template.source)
            if imitating:
                self.held_out.evaluate("untrained", self.advisor.memory)
        if imitating:
            imitating.run()
            self.rig.sampler_is_behind = True
        self.held_out.evaluate("before", self.advisor.memory)
        summary = {"overlap": record.overlap} if record.overlap else {}
        if self.recipe.eval_every:  # RL may only make it worse
            validation = {"validation": self.held_out.validate(0, self.advisor.memory)}
            summary["before"] = run.summary["before"] | validation
        writer.record_evaluations({}, summary)
        writer.rewind(0)
        self.learning.begin_rl()
        self._follow_curriculum({})
        self._save(writer)
        return writer

    def _imitation(self, run: Run, info: dict[str, Any]) -> Imitation:
        shown = demonstrations(self.rollouts, self.advisor, self._to_show, len(self.splits.train))
        key = identity(info), self.learning.fingerprint()
        return Imitation(self.recipe, self.learning, shown, run.imitation_file, key)

    def _resume(self, run: Run, record: Record) -> RunWriter:
        if self.recipe.kl_weight:  # its reference is the policy as RL began
            self.learning.load(run.checkpoint_folder(0))
        folder = checkpoints.to_resume(run, self.learning.begin_rl(), self.recipe.memory)
        state = self.learning.resume(folder)
        self.advisor.memory = memories.of_checkpoint(self.recipe, folder)
        self.updates = state["update"]
        self._draw(state["tasks_drawn"])
        self._follow_curriculum(state)
        # They shape the sampler's batches, and so the last bits of its log-probs.
        if (file := run.episodes_file(self.updates)).exists():
            self.last_episodes = list(read_episodes(file))
        writer = self._writer(run, record)
        writer.rewind(self.updates)
        if self.recipe.eval_every and (
            self.updates < self.recipe.updates or "after" not in run.summary
        ):
            self.held_out.validate_again(self.updates)
        return writer

    def _writer(self, run: Run, record: Record) -> RunWriter:
        writer = RunWriter(run.path, record.info, record.sides)
        self.held_out = HeldOut(self.rig, self.splits, writer)
        return writer

    def _follow_curriculum(self, state: dict[str, Any]) -> None:
        if self.recipe.curriculum:
            self.tasks = self.curriculum = Curriculum(
                self.recipe, self.tasks, self.tasks_drawn, state
            )

    def _save(self, writer: RunWriter) -> None:
        state = {"update": self.updates, "tasks_drawn": self.tasks_drawn}
        folder = writer.run.checkpoint_folder(self.updates)
        if not folder.exists():
            base = {"base": self.learning.fingerprint()}
            base |= self.curriculum.state() if self.curriculum else {}
            with checkpoints.saving(folder, state | base, self.advisor.memory) as place:
                self.learning.save(place)
        writer.prune_checkpoints()

    def _to_show(self, count: int) -> list[Task]:
        """Tasks to demonstrate. They fill the memory, so RL takes the streams up where they end."""
        if self.recipe.memory:
            return self._draw(count)
        return list(islice(endless(self.splits.train, self.recipe.seed, "demonstrations"), count))

    def _draw(self, count: int) -> list[Task]:
        self.tasks_drawn += count
        return list(islice(self.tasks, count))

    def _is_due(self, every: int, update: int) -> bool:
        return update % every == 0 or update == self.recipe.updates


def _warn_of_idle_roles(episodes: list[Episode], with_adapters: tuple[str, ...]) -> None:
    played = {step.role for episode in episodes for step in episode.steps}
    for role in sorted({role for episode in episodes for role in episode.role_outcomes} - played):
        log.warning("The role %r has an outcome but no steps. Is it misspelt?", role)
    for role in sorted(set(with_adapters) - played):
        log.warning("The role %r has an adapter but no steps. Is it misspelt?", role)


def _note(metrics: dict[str, Any]) -> str:
    shown = [
        f"{key} {metrics[key]:.2f}" for key in ("reward", "outcome") if metrics[key] is not None
    ]
    return "  ".join(
        [*shown, *(f"{metrics[key]} {key}" for key in ("failed", "unscored") if metrics[key])]
    )
