"""The column `reference`: log-probs under the policy as the stage began, for a KL penalty."""

from statistics import fmean
from typing import Any

import torch

from apprentice.algorithms.losses import kl
from apprentice.engine.learning.learner import Learner
from apprentice.recipe import Recipe
from apprentice.training.objectives.base import Annotator, Batch


class Reference(Annotator):
    def __init__(self, recipe: Recipe, learner: Learner):
        super().__init__(recipe, learner)
        self.weights = {name: weight.clone() for name, weight in learner.model.weights().items()}

    def annotate(self, batch: Batch) -> dict[str, Any]:
        recipe, steps = self.recipe, batch.steps
        with self.learner.model.using(self.weights):
            batch.add("reference", reference := self.learner.logprobs(steps, recipe.temperature))
        # The sampler's log-probs will do for a metric, but not for anything that is trained on.
        own = [step.logprobs for step in steps]
        if in_reward := recipe.kl_in == "reward":
            batch.add("old", own := self.learner.logprobs(steps, recipe.temperature))
        divergences = [
            kl(torch.tensor(ours), torch.tensor(theirs), recipe.chosen_kl_estimator).tolist()
            for ours, theirs in zip(own, reference, strict=True)
        ]
        for step, row in zip(steps, divergences, strict=True) if in_reward else ():
            step.token_rewards = [-recipe.kl_weight * value for value in row]
            step.rewards["kl"] = step.rewards.get("kl", 0.0) + sum(step.token_rewards)
        return {"kl": fmean(value for row in divergences for value in row)}
