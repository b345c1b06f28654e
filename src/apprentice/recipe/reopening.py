"""The recipe and tasks that a stored run is played with: its own, or else those asked for."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from apprentice.errors import UserError
from apprentice.recipe.description import describe
from apprentice.recipe.file import built_in, load_recipe
from apprentice.recipe.recipe import Recipe
from apprentice.recipe.splitting import split_tasks
from apprentice.runs.info import is_gone, warn_of_changes
from apprentice.runs.run import Run
from apprentice.settings import FIXED_BY_TRAINING
from apprentice.tasks import Splits

log = logging.getLogger(__name__)


def recipe_of(run: Run, recipe_file: str | None) -> Recipe:
    """The run's code from its recipe file, with the settings that it was trained with."""
    info = run.info
    recipe = load_recipe(recipe_file) if recipe_file else _own_code(info)
    stored = info["settings"] | info["sources"]
    # Where a stored path leads nowhere, the file may know the new one.
    moved = {name for name, value in stored.items() if is_gone(value)}
    moved = {name for name in moved if (own := getattr(recipe, name, None)) and not is_gone(own)}
    kept = {name: value for name, value in stored.items() if name not in moved}
    return recipe.with_settings(**kept).of_run(run.path)


def _own_code(info: dict[str, Any]) -> Recipe:
    if (file := info["recipe"]) is None:
        raise UserError("This run was made from Python, with no recipe file. Give --recipe FILE.")
    if names := info["set_from_python"]:
        raise UserError(
            f"This run's {' and '.join(names)} came from Python, not from {file}. "
            "Put that code in a recipe file, and give --recipe FILE."
        )
    if file not in built_in() and not Path(file).is_file():
        raise UserError(f"The run's recipe file {file} is gone. Give --recipe FILE.")
    recipe = load_recipe(file)
    if info["code"] not in (None, recipe.origin.code_digest):
        raise UserError(
            f"The code in {file}, or in a file that it imports, has changed since this run last "
            f"trained. To use it as it is, give --recipe {file}"
        )
    return recipe


def overridden(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    recipe = recipe.with_settings(**overrides)
    for caution in recipe.cautions():
        if caution.split()[0] in overrides:
            log.warning(caution)
    return recipe


def reopened(
    run: Run, overrides: Mapping[str, Any], file: str | None, use: str
) -> tuple[Recipe, Recipe]:
    """As it was trained, and with the overrides."""
    recipe = overridden(trained := recipe_of(run, file), overrides)
    for name in FIXED_BY_TRAINING:
        if getattr(recipe, name) != getattr(trained, name):
            raise UserError(f"{name} cannot change when a run is {use}.")
    return trained, recipe


def as_trained(run: Run, overrides: Mapping[str, Any], file: str | None) -> tuple[Recipe, Splits]:
    """For an evaluation, which must not score tasks that the run was trained on."""
    trained, recipe = reopened(run, overrides, file, "evaluated")
    holding_out = ("eval_tasks", "eval_share", "stream_field") if recipe.eval_tasks is None else ()
    for name in ("validate_on", *holding_out):
        if getattr(recipe, name) != getattr(trained, name):
            hint = "To score other tasks, set eval_tasks."
            raise UserError(f"{name} cannot change when a run is evaluated. {hint}")
    # Memory decides which tasks eval_limit keeps, and an ablation must keep the same ones.
    splits, sides = split_tasks(recipe.with_settings(memory=trained.memory))
    now, then = splits.fingerprints(), run.info["fingerprints"]
    if recipe.eval_tasks is None and now["tasks"] != then["tasks"]:
        raise UserError(
            "The tasks have changed since training, so the held-out ones are no longer known. "
            "Restore them, or set eval_tasks."
        )
    if not sides.borrowed_from(splits.validation):
        if not sides.borrowed_from(own := trained.split_tasks().validation):
            raise UserError(
                "Some tasks that this run validated on are no longer among its eval_tasks, so they "
                "cannot be left out of the score. Restore them. To score others, set eval_tasks."
            )
        splits = splits.validating_on(own, recipe)
    is_meant = overrides.keys() & {"eval_tasks", "eval_limit"}
    if now["eval_tasks"] != then["eval_tasks"] and not is_meant:
        log.warning("These are not the evaluation tasks that the run's summary was scored on.")
    warn_of_changes(run.info, describe(recipe, run.path), given=overrides.keys())
    return recipe, splits
