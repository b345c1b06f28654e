"""A recipe's tasks, split as its run has recorded, or anew beside the run that it starts from."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from apprentice.errors import UserError
from apprentice.runs.run import Run
from apprentice.tasks.identity import telling_apart
from apprentice.tasks.splits import Sides, Splits, choose_sides, part, sample_name
from apprentice.tasks.task import Task


def split_tasks(recipe: Any) -> tuple[Splits, Sides]:
    """With the record of the split. It takes a `Recipe`, which is built on this module."""
    read, earlier = cache(partial(_read, recipe)), Sides()
    if folder := recipe.origin.run_folder:
        sides = Run.open(folder).sides(read)
    else:
        if recipe.start_from:
            earlier = Run.open(recipe.start_from).sides_to_hand_on(recipe.tasks, recipe.reader)
        sides = choose_sides(*read(True), recipe, earlier)
    splits = Splits.by(sides, *read(sides.ids_in_any_case), recipe)
    if recipe.train_on:
        train, skipped = part(splits.train, [t.id for t in splits.train if recipe.train_on(t.data)])
        if not train:
            raise UserError(f"train_on chooses none of the {len(skipped)} training tasks.")
        splits = replace(splits, train=train, skipped=skipped)
    if sides.trained_keys:  # the record is complete
        return splits, sides
    pool, count = [*splits.evaluation, *splits.unused], len(splits.train)
    keys = telling_apart([*splits.train, *pool])[1]
    sample = [task.id for task in splits.evaluation]
    return splits, replace(
        sides,
        samples={sample_name(pool, recipe): sample} if splits.unused else {},
        trained_keys=sorted({*earlier.trained_keys, *keys[:count]}),
        held_out_keys=sorted({*earlier.held_out_keys, *keys[count:]}),
    )


def _read(recipe: Any, any_case: bool) -> tuple[list[Task], list[Task] | None]:
    tasks, given = Task.read(recipe.tasks, recipe.reader, any_case), recipe.eval_tasks
    return tasks, None if given is None else Task.read(given, recipe.reader, any_case)
