"""Reinforcement learning. Every algorithm of `algorithms/catalogue.py` is this one objective."""

from torch import Tensor

from apprentice.algorithms.losses import Actions, kl
from apprentice.engine.learning.learner import Sample
from apprentice.recipe import Recipe
from apprentice.training.objectives.base import ALGORITHM_SETTINGS, Batch, Objective
from apprentice.training.objectives.reference import Reference


class PolicyGradient(Objective):
    reads = ALGORITHM_SETTINGS

    def __init__(self, recipe: Recipe, updates: int):
        super().__init__(recipe, updates)
        self.algorithm = recipe.chosen_algorithm
        self.annotators = [*[Reference] * bool(recipe.kl_weight), *self.annotators]
        self.with_entropy = bool(recipe.entropy_weight)
        self._kl_weight = recipe.kl_weight if recipe.kl_in == "loss" else 0.0

    def loss(self, actions: Actions) -> Tensor:
        recipe = self.recipe
        loss = self.algorithm.loss(actions, recipe)
        if self._kl_weight:
            reference, estimator = actions.columns["reference"], recipe.chosen_kl_estimator
            loss = loss + self._kl_weight * kl(actions.logprobs, reference, estimator)
        if actions.entropy is not None:
            loss = loss - recipe.entropy_weight * actions.entropy
        return loss

    def minibatches(self, batch: Batch) -> list[list[Sample]]:
        if batch.done < self.recipe.critic_warmup:
            return []
        # Only the plain policy gradient is known to vanish where the advantage does.
        is_own = self.recipe.loss or type(self).loss is not PolicyGradient.loss
        may_skip = not (is_own or self.with_entropy or self._kl_weight)
        parts = (batch.weighted(own, self.algorithm.mean_over) for own in batch.minibatches())
        return [[s for s in part if not may_skip or any(s.step.advantages)] for part in parts]
