"""From a recipe and a folder to a finished run, with the cheap refusals first."""

from __future__ import annotations

import logging
from contextlib import closing
from itertools import islice
from pathlib import Path

from apprentice.checks.overlap import overlap
from apprentice.core.files import explaining_a_full_disk
from apprentice.errors import UserError, WorkerLost, needs_extra
from apprentice.recipe import Recipe
from apprentice.recipe.description import describe
from apprentice.recipe.file import anchored
from apprentice.recipe.splitting import split_tasks
from apprentice.runs.run import Run
from apprentice.runs.writer import check_destination, check_validation, claimed
from apprentice.tasks.order import training_order
from apprentice.tasks.splits import Splits
from apprentice.training.loop import Record, Trainer
from apprentice.training.rig import Rig, ready_to_train

log = logging.getLogger(__name__)


def train(recipe: Recipe, out: Path) -> Run:
    recipe, out = anchored(recipe, Path.cwd()), out.resolve()
    if recipe.wandb_project:
        needs_extra("wandb", "wandb", "wandb_project")
    is_resumed = (run := Run(out)).info_file.exists() and bool(Run.open(out).checkpoints())
    recipe = recipe.of_run(out if is_resumed else None)
    splits, sides = split_tasks(recipe)
    info = describe(recipe, out, splits)
    check_destination(out, info)
    check_validation(run, splits)
    if out.is_dir():
        with claimed(out):  # a second process is refused before it loads a model
            pass
    draws = min(len(splits.train), recipe.updates * recipe.tasks_per_update)
    drawn = islice(training_order(splits.train, recipe), draws)
    planned = [*splits.evaluation, *splits.validation, *drawn]
    if recipe.curriculum and not recipe.curriculum_field and draws < len(splits.train):
        log.warning("curriculum has no effect, since no task comes twice. Set curriculum_field.")
    if shared := overlap(splits, sides.trained_keys if recipe.start_from else ()):
        log.warning(shared["message"])
    with (
        explaining_a_full_disk(out),
        ready_to_train(recipe, splits, planned, run) as rig,
        claimed(out),
    ):
        for caution in rig.rollouts.recipe.cautions():
            log.warning(caution)
        check_destination(out, info)  # another process may have written while the model loaded
        return _outliving_learners(rig, splits, run, Record(info, sides, shared))


def _outliving_learners(rig: Rig, splits: Splits, run: Run, record: Record) -> Run:
    resumed_from = None
    while True:
        try:
            with closing((trainer := Trainer(rig, splits)).pipeline):
                return trainer.train(run, record)
        except WorkerLost as loss:
            if resumed_from == (resumed_from := max(run.checkpoints(), default=-1)):
                raise UserError(f"{loss} It is the second since the last checkpoint.") from None
            log.warning("%s New learners go on from the last checkpoint.", loss)
