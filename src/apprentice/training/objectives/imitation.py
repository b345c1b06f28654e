"""Imitation: make demonstrated tokens likelier, each by the weight that stands as its advantage."""

from torch import Tensor

from apprentice.algorithms.losses import Actions, likelihood
from apprentice.algorithms.schedules import rate_factor
from apprentice.engine.learning.learner import Sample
from apprentice.recipe import Recipe
from apprentice.training.objectives.base import Batch, Objective


class Imitation(Objective):
    def __init__(self, recipe: Recipe, updates: int):
        super().__init__(recipe, updates)
        self.temperature = 1.0

    def loss(self, actions: Actions) -> Tensor:
        return likelihood(actions)

    def minibatches(self, batch: Batch) -> list[list[Sample]]:
        return [batch.weighted(batch.episodes)]

    def learning_rate(self, done: int) -> float:
        # Ending near zero leaves the policy at the demonstrations' mean, not at a batch's.
        return self.recipe.imitation_rate * rate_factor("cosine", done, self.updates)
