"""A recipe's tasks, split as its run has recorded, or anew beside the run that it starts from."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from apprentice.errors import UserError
from apprentice.runs import format1
from apprentice.runs.run import Run, read_json
from apprentice.tasks.identity import telling_apart
from apprentice.tasks.splits import Sides, Splits, choose_sides, part, sample_name
from apprentice.tasks.task import Task

if TYPE_CHECKING:
    from apprentice.recipe.recipe import Recipe

log = logging.getLogger(__name__)


def split_tasks(recipe: Recipe) -> tuple[Splits, Sides]:
    """With the record of the split."""
    run = Run(recipe.run_folder) if recipe.run_folder else None
    stored = _stored(run) if run else None
    any_case = stored.ids_in_any_case if stored else not run
    tasks = Task.read(recipe.tasks, recipe.reader, any_case)
    given = (
        None if recipe.eval_tasks is None else Task.read(recipe.eval_tasks, recipe.reader, any_case)
    )
    if stored:
        return Splits.by(stored, tasks, given, recipe), stored
    if run:
        earlier, sides = Sides(), format1.sides(run.info, tasks, given)
    else:
        earlier = _inherited(recipe) if recipe.start_from else Sides()
        sides = choose_sides(tasks, given, recipe, earlier)
    splits = Splits.by(sides, tasks, given, recipe)
    return splits, _with_keys(sides, splits, earlier, recipe)


def _stored(run: Run) -> Sides | None:
    return Sides(**read_json(run.split_file)) if run.split_file.exists() else None


def _with_keys(sides: Sides, splits: Splits, earlier: Sides, recipe: Recipe) -> Sides:
    pool, count = [*splits.evaluation, *splits.unused], len(splits.train)
    keys = telling_apart([*splits.train, *pool])[1]
    sample = [task.id for task in splits.evaluation]
    return replace(
        sides,
        samples={sample_name(pool, recipe): sample} if splits.unused else {},
        trained_keys=sorted({*earlier.trained_keys, *keys[:count]}),
        held_out_keys=sorted({*earlier.held_out_keys, *keys[count:]}),
    )


def _inherited(recipe: Recipe) -> Sides:
    run = Run.open(recipe.start_from or "")
    if stored := _stored(run):
        return stored
    for sources in filter(None, (recipe.tasks, run.info["sources"].get("tasks"))):
        with suppress(UserError):
            tasks = Task.read(sources, recipe.reader, ids_in_any_case=False)
            sides = replace(format1.sides(run.info, tasks, None), samples={})
            held_out, rest = part(tasks, sides.held_out)
            validation, trained = part(rest, sides.validation)
            splits = Splits(trained, validation, held_out, [])
            if splits.fingerprints()["tasks"] == run.info["fingerprints"]["tasks"]:
                return _with_keys(sides, splits, Sides(), recipe)
    log.warning(
        f"The tasks that {run.path} was trained on cannot be found, so some may now be held out."
    )
    return Sides()
