"""From a recipe and a folder to a finished run, with the cheap refusals first."""

from __future__ import annotations

import logging
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from apprentice.checks.overlap import shared_tasks
from apprentice.errors import UserError, WorkerLost, needs_extra
from apprentice.recipe import Recipe
from apprentice.recipe_file import anchored
from apprentice.runs.files import explaining_a_full_disk
from apprentice.runs.run import Run
from apprentice.runs.writer import check_destination, claimed, describe
from apprentice.tasks.splits import Splits, training_order
from apprentice.training.loop import Trainer
from apprentice.training.rig import Rig, ready_to_train

log = logging.getLogger(__name__)


def train(recipe: Recipe, out: Path) -> Run:
    recipe, out = anchored(recipe, Path.cwd()), out.resolve()
    if recipe.wandb_project:
        needs_extra("wandb", "wandb", "wandb_project")
    splits = recipe.split_tasks()
    info = describe(recipe, splits)
    check_destination(out, info)
    if out.is_dir():
        with claimed(out):  # a second process is refused before it loads a model
            pass
    draws = min(len(splits.train), recipe.updates * recipe.tasks_per_update)
    drawn = islice(training_order(splits.train, recipe), draws)
    planned = [*splits.evaluation, *splits.validation, *drawn]
    if recipe.curriculum and not recipe.curriculum_field and draws < len(splits.train):
        log.warning("curriculum has no effect, since no task comes twice. Set curriculum_field.")
    if shared := shared_tasks(splits):
        log.warning(shared)
    with (
        explaining_a_full_disk(out),
        ready_to_train(recipe, splits, planned, Run(out)) as rig,
        claimed(out),
    ):
        for caution in rig.rollouts.recipe.cautions():
            log.warning(caution)
        check_destination(out, info)  # another process may have written while the model loaded
        return _outliving_learners(rig, splits, Run(out), info)


def _outliving_learners(rig: Rig, splits: Splits, run: Run, info: dict[str, Any]) -> Run:
    resumed_from = None
    while True:
        try:
            with closing((trainer := Trainer(rig, splits)).pipeline):
                return trainer.train(run, info)
        except WorkerLost as loss:
            if resumed_from == (resumed_from := max(run.checkpoints(), default=-1)):
                raise UserError(f"{loss} It is the second since the last checkpoint.") from None
            log.warning("%s New learners go on from the last checkpoint.", loss)
