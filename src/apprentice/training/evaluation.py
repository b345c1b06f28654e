"""Scoring a policy on held-out tasks: each task once, with the same seeds every time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from apprentice.episode import Episode
from apprentice.errors import UserError
from apprentice.recipe import Recipe
from apprentice.recipe_file import built_in, load_recipe
from apprentice.runs import checkpoints
from apprentice.runs.run import Run
from apprentice.runs.writer import describe
from apprentice.tasks.splits import Task
from apprentice.training.progress import Progress
from apprentice.training.rollouts import Rollouts
from apprentice.training.setup import ready_to_play, start_from_earlier_run
from apprentice.training.statistics import paired_gain, summarize
from apprentice.training.unscored import UnscoredWatch

log = logging.getLogger(__name__)


def evaluate(
    rollouts: Rollouts,
    tasks: Sequence[Task],
    version: int,
    on_episode: Callable[[], None] = lambda: None,
) -> list[Episode]:
    recipe = rollouts.recipe
    episodes = rollouts.collect(
        tasks,
        key="evaluation",
        attempts=1,
        temperature=recipe.eval_temperature,
        version=version,
        on_episode=on_episode,
    )
    UnscoredWatch(recipe.max_unscored).check_evaluation(episodes)
    return episodes


def evaluate_with_bar(
    rollouts: Rollouts, tasks: Sequence[Task], version: int, name: str
) -> list[Episode]:
    with Progress().stage(f"Evaluating {name}", len(tasks)) as stage:
        return evaluate(rollouts, tasks, version, stage.advance)


def evaluate_recipe(recipe: Recipe) -> dict[str, Any]:
    """The score of a recipe's model as it is."""
    splits = recipe.split_tasks()
    with ready_to_play(recipe, splits, splits.evaluation) as rollouts:
        start_from_earlier_run(recipe, rollouts.sampler.model)
        return summarize(evaluate_with_bar(rollouts, splits.evaluation, 0, "the model"))


def evaluate_run(
    run: Run, overrides: Mapping[str, Any], recipe_file: str | None = None, best: bool = False
) -> dict[str, Any]:
    """A run's score, with `before` for the policy as RL began and the paired `gain`."""
    trained = _recipe_of(run, recipe_file)
    recipe = trained.with_settings(**overrides)
    fixed = ["lora_rank", "thinking"]
    if recipe.eval_tasks is None:  # another split would put training tasks among the held-out
        fixed += ["seed", "eval_share", "tasks"]
    for name in fixed:
        if getattr(recipe, name) != getattr(trained, name):
            hint = " To score other tasks, set eval_tasks." if name in fixed[2:] else ""
            raise UserError(f"{name} cannot change when a run is evaluated.{hint}")
    splits = recipe.split_tasks()
    now = describe(recipe, splits)
    same_tasks = now["fingerprints"]["tasks"] == run.info["fingerprints"]["tasks"]
    if recipe.eval_tasks is None and not same_tasks:
        raise UserError(
            "The tasks have changed since training, so the held-out ones are no longer known. "
            "Restore them, or set eval_tasks."
        )
    chosen = overrides.keys() & {"eval_tasks", "eval_limit", "seed"}
    if not chosen and now["fingerprints"]["eval_tasks"] != run.info["fingerprints"]["eval_tasks"]:
        log.warning("These are not the evaluation tasks that the run's summary was scored on.")
    if run.info["recipe_sha256"] not in (None, now["recipe_sha256"]):
        log.warning("The recipe file has changed since this run was trained.")
    folders = {"after": run.checkpoint(best), "before": run.checkpoint_folder(0)}
    episodes = {}
    with ready_to_play(recipe, splits, splits.evaluation, run.template) as rollouts:
        for name, folder in folders.items():
            update = checkpoints.load(folder, rollouts.sampler.model)["update"]
            episodes[name] = evaluate_with_bar(rollouts, splits.evaluation, update, name)
    return summarize(episodes["after"]) | {
        "before": summarize(episodes["before"]),
        "gain": paired_gain(episodes["before"], episodes["after"]),
    }


def _recipe_of(run: Run, recipe_file: str | None) -> Recipe:
    """The run's code from its recipe file, with the settings that it was trained with."""
    info = run.info
    file = recipe_file or info["recipe"]
    if file is None:
        raise UserError("This run was made from Python, with no recipe file. Give --recipe FILE.")
    if not recipe_file and file not in built_in() and not Path(file).is_file():
        raise UserError(f"The run's recipe file {file} is gone. Give --recipe FILE.")
    return load_recipe(file).with_settings(**info["settings"], **info["sources"])
