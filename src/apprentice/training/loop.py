"""The training loop: collect, score, assign credit, update, record."""

from __future__ import annotations

import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from apprentice.algorithms.advantages import assign_credit, gigpo, grpo
from apprentice.algorithms.losses import ppo_clip
from apprentice.engine.learner import Learner
from apprentice.engine.optimizer import Optimizer
from apprentice.episode import Episode
from apprentice.recipe import Recipe
from apprentice.recipe_file import anchored
from apprentice.runs import checkpoints
from apprentice.runs.plot import plot_learning_curve
from apprentice.runs.run import Run
from apprentice.runs.writer import RunWriter, check_destination, claimed, describe
from apprentice.tasks.splits import Splits, Task, endless
from apprentice.training import imitation
from apprentice.training.evaluation import evaluate, evaluate_with_bar
from apprentice.training.progress import Progress
from apprentice.training.rollouts import Rollouts
from apprentice.training.setup import ready_to_play, start_from_earlier_run
from apprentice.training.statistics import batch_metrics, paired_gain, summarize
from apprentice.training.unscored import UnscoredWatch


def train(recipe: Recipe, out: Path) -> Run:
    recipe, out = anchored(recipe, Path.cwd()), out.resolve()
    splits = recipe.split_tasks()
    info = describe(recipe, splits)
    check_destination(out, info)
    draws = min(len(splits.train), recipe.updates * recipe.tasks_per_update)
    planned = islice(endless(splits.train, recipe.seed, "training"), draws)
    with (
        ready_to_play(
            recipe, splits, [*splits.evaluation, *splits.validation, *planned]
        ) as rollouts,
        claimed(out),
    ):
        check_destination(out, info)  # another process may have written while the model loaded
        return Trainer(rollouts, splits).train(Run(out), info)


class Trainer:
    def __init__(self, rollouts: Rollouts, splits: Splits):
        self.rollouts, self.splits = rollouts, splits
        self.recipe = recipe = rollouts.recipe
        self.model = rollouts.sampler.model
        self.learner = Learner(self.model, recipe.batch_tokens)
        self.optimizer = Optimizer(self.model.trainable, recipe.max_grad_norm)
        self.unscored = UnscoredWatch(recipe.max_unscored)
        self.tasks = endless(splits.train, recipe.seed, "training")
        self.updates = self.tasks_drawn = 0

    def train(self, run: Run, info: dict[str, Any]) -> Run:
        recipe = self.recipe
        writer = self._resume(run, info) if run.checkpoints() else self._start(run, info)
        writer.rewind(self.updates)
        with Progress().stage("Training", recipe.updates, self.updates) as stage:
            while self.updates < recipe.updates:
                metrics, episodes = self.update()
                validates = recipe.eval_every and self._is_due(recipe.eval_every)
                if validates:
                    validation = evaluate(self.rollouts, self.splits.validation, self.updates)
                    metrics["validation"] = summarize(validation)["outcome"]
                writer.record_update(metrics, episodes)
                if validates or self._is_due(recipe.checkpoint_every):
                    self._save(writer)
                stage.advance(_note(metrics))
        if run.summary.get("after", {}).get("update") != self.updates:
            self._evaluate(writer, "after")
        plot_learning_curve(run)
        return run

    def update(self) -> tuple[dict[str, Any], list[Episode]]:
        recipe, started = self.recipe, time.perf_counter()
        sampled_before = self.rollouts.sampler.tokens_computed
        episodes = self.rollouts.collect(
            self._draw(recipe.tasks_per_update),
            key=self.updates,
            attempts=recipe.group_size,
            temperature=recipe.temperature,
            version=self.updates,
        )
        self.unscored.check_update(episodes)
        collected = time.perf_counter()
        estimator = grpo if recipe.algorithm == "grpo" else partial(gigpo, gamma=recipe.gamma)
        assign_credit(episodes, estimator)
        steps = [step for e in episodes if e.outcome is not None for step in e.steps]
        report = self.learner.backward(steps, ppo_clip, recipe.temperature)
        grad_norm = self.optimizer.step(recipe.rl_rate)
        self.updates += 1
        metrics = {"update": self.updates, **batch_metrics(episodes), **vars(report)}
        return metrics | {
            "grad_norm": grad_norm,
            "tokens_sampler": self.rollouts.sampler.tokens_computed - sampled_before,
            "seconds_sampling": collected - started,
            "seconds": time.perf_counter() - started,
        }, episodes

    def _start(self, run: Run, info: dict[str, Any]) -> RunWriter:
        """Everything up to checkpoint 0, the policy as RL begins."""
        start_from_earlier_run(self.recipe, self.model)
        imitates = self.recipe.imitates
        examples = imitation.demonstrations(self.rollouts, self.splits.train) if imitates else []
        writer = RunWriter(run.path, info)
        writer.start(self.rollouts.chat.template.source)
        if imitates:
            self._evaluate(writer, "untrained")
            imitation.imitate(self.recipe, self.learner, examples, Progress())
        self._evaluate(writer, "before")
        self._save(writer)
        return writer

    def _resume(self, run: Run, info: dict[str, Any]) -> RunWriter:
        folder = run.checkpoint()
        state = checkpoints.load(folder, self.model)
        self.optimizer.load_state(checkpoints.tensors(folder, "optimizer"))
        self.updates = state["update"]
        self._draw(state["tasks_drawn"])
        return RunWriter(run.path, info)

    def _save(self, writer: RunWriter) -> None:
        state = {"update": self.updates, "tasks_drawn": self.tasks_drawn}
        folder = writer.run.checkpoint_folder(self.updates)
        checkpoints.save(folder, self.model, state, optimizer=self.optimizer.state())
        writer.prune_checkpoints()

    def _evaluate(self, writer: RunWriter, stage: str) -> None:
        episodes = evaluate_with_bar(self.rollouts, self.splits.evaluation, self.updates, stage)
        summary = {stage: summarize(episodes) | {"update": self.updates}}
        if stage == "after":
            summary["gain"] = paired_gain(writer.run.evaluation("before"), episodes)
        writer.record_evaluation(stage, episodes, summary)

    def _draw(self, count: int) -> list[Task]:
        self.tasks_drawn += count
        return list(islice(self.tasks, count))

    def _is_due(self, every: int) -> bool:
        return self.updates % every == 0 or self.updates == self.recipe.updates


def _note(metrics: dict[str, Any]) -> str:
    shown = [
        f"{key} {metrics[key]:.2f}" for key in ("reward", "outcome") if metrics[key] is not None
    ]
    return "  ".join(
        [*shown, *([f"{metrics['unscored']} unscored"] if metrics["unscored"] else [])]
    )
