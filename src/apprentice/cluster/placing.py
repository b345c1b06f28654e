"""Placing learners and rollout workers on a Ray cluster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from apprentice.cluster.learners import Learners
from apprentice.cluster.local import connected
from apprentice.cluster.rollout_workers import RayPlayer, RolloutWorkers
from apprentice.cluster.shipping import Builders, Shipped
from apprentice.errors import UserError
from apprentice.recipe import Recipe
from apprentice.rollouts.player import Player
from apprentice.training.student import Student

_SECONDS_TO_PLACE = 300


@contextmanager
def launched(
    recipe: Recipe, player: Player, template: str | None, build: Builders
) -> Iterator[Cluster]:
    """`recipe` is the one before `prepare`."""
    with connected(recipe.ray_address), ExitStack() as stack:
        yield Cluster(recipe, player, Shipped(recipe, template, build), stack)


class Cluster:
    def __init__(self, recipe: Recipe, player: Player, shipped: Shipped, stack: ExitStack):
        self._player, self._shipped = player, shipped
        learners = recipe.workers if recipe.learns_on_ray else 0
        samplers = 0 if recipe.vllm_url else recipe.rollout_actors
        self._gpus = _reserve_gpus(recipe, learners, samplers, stack)
        places = [self._place(rank) for rank in range(learners)]
        self._learners = cache(lambda: stack.enter_context(closing(Learners(shipped, places))))
        # On GPUs they wait for the rollout workers, and size their batches by what those leave.
        if learners and self._gpus is None:
            self._learners()

    def student(self) -> Student:
        return cast(Student, self._learners())

    def player(self) -> Player:
        recipe = (own := self._player).recipe
        gpus = (None if recipe.vllm_url else -1 - n for n in range(recipe.rollout_actors))
        workers = RolloutWorkers(own.agents, self._shipped, [self._place(gpu) for gpu in gpus])
        return RayPlayer(recipe, own.format, own.agents, own.context, own.abilities, workers)

    def _place(self, gpu: int | None) -> dict[str, Any]:
        """Learners fill the GPUs from the front, rollout workers from the back. Two may share."""
        if self._gpus is None or gpu is None:
            return {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        place = PlacementGroupSchedulingStrategy(self._gpus, gpu % self._gpus.bundle_count)
        return {"num_cpus": 0, "num_gpus": 0.5, "scheduling_strategy": place}


def _reserve_gpus(recipe: Recipe, learners: int, samplers: int, stack: ExitStack) -> Any:
    if recipe.device not in ("auto", "cpu", "cuda"):
        raise UserError(f"On Ray, device is auto, cpu or cuda, not {recipe.device}.")
    present = int(ray.cluster_resources().get("GPU", 0))
    needed = max(learners, samplers)
    if not needed or recipe.device == "cpu" or (recipe.device == "auto" and not present):
        return None
    if present < needed:
        raise UserError(f"These workers need {needed} GPUs, and the cluster has {present}.")
    group = ray.util.placement_group([{"GPU": 1}] * min(present, learners + samplers))
    stack.callback(ray.util.remove_placement_group, group)
    if not group.wait(_SECONDS_TO_PLACE):
        raise UserError(f"{group.bundle_count} of the cluster's GPUs did not become free.")
    return group
