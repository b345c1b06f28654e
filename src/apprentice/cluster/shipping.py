"""What every worker needs: the recipe, its share of the cores, and a way to report mistakes."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import ray
import torch
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayActorError, RayError

from apprentice.errors import UserError, first_line
from apprentice.models.backend import Backend
from apprentice.recipe.file import recipe_in
from apprentice.recipe.recipe import Recipe
from apprentice.rollouts.player import Player
from apprentice.training.student import Student

DEATHS = (RayActorError, OutOfMemoryError)


class Builders(NamedTuple):
    """How a worker makes its parts, which the launcher has chosen."""

    player: Callable[..., AbstractContextManager[Player]]
    backend: Callable[[Player], Backend]
    student: Callable[..., Student]


class Shipped:
    """A recipe file is run again there, so its connections and locks need not travel."""

    def __init__(self, recipe: Recipe, template: str | None, build: Builders):
        self.origin, self.template, self.build = recipe.origin, template, build
        self.search_path = list(sys.path)
        changed = {name: getattr(recipe, name) for name in self.origin.changed}
        try:
            self.changes = cloudpickle.dumps(changed if self.origin.file else recipe)
            """What differs from the file, or with no file the whole recipe."""
        except Exception as error:
            raise UserError(
                f"The recipe cannot be sent to Ray's workers: {first_line(error)}. "
                "Put it in a file, which each worker runs for itself."
            ) from None

    @contextmanager
    def opened(self, players: int = 1) -> Iterator[Player]:
        """`players` is how many processes share the limit on episodes."""
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        recipe = recipe_in(file, self.origin.source) if (file := self.origin.file) else None
        changes = cloudpickle.loads(self.changes)
        recipe = changes if recipe is None else recipe.with_settings(**changes)
        recipe = recipe.of_run(self.origin.run_folder)
        if limit := recipe.max_concurrent_episodes:
            share = limit // players
            recipe = recipe.with_settings(max_concurrent_episodes=share, rollout_workers=0)
        if recipe.device == "auto" and not torch.cuda.is_available():
            recipe = recipe.with_settings(device="cpu")  # ranks cannot share an Apple GPU
        with self.build.player(recipe, recipe.splits_to_prepare(), self.template) as player:
            yield player


def share_cores(among: int) -> None:
    """Ray leaves each actor one thread. Workers of one kind share a machine's cores instead."""
    machines = sum(node["Alive"] for node in ray.nodes())
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // -(-among // machines)))


def cause_of(error: RayError) -> BaseException:
    """A user's mistake in a worker reads as it would here."""
    cause = getattr(error, "cause", None)
    return cause if isinstance(cause, UserError | OSError) else error
