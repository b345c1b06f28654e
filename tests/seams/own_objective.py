"""Online DPO, from outside the package: a group's best episode is preferred to its worst."""

import math

from apprentice.episode import by_group
from apprentice.training.objectives import Annotator, Objective, Reference

BETA = 0.5


class Preferences(Annotator):
    """A first pass finds each pair's slope, so the gradient is exact in any split of the batch."""

    def annotate(self, batch):
        own = self.learner.logprobs(batch.steps, self.recipe.temperature)
        gains = {
            id(sample.step): sum(row) - sum(sample.columns["reference"])
            for sample, row in zip(batch.samples, own, strict=True)
        }
        slopes, groups = {}, by_group(batch.episodes)
        for group in groups:
            worst, *_, best = sorted(group, key=lambda episode: episode.reward)
            if best.reward > worst.reward:
                ours, theirs = (sum(gains[id(s)] for s in e.steps) for e in (best, worst))
                slope = BETA / (1 + math.exp(BETA * (ours - theirs))) / len(groups)
                slopes |= {id(step): slope for step in best.steps}
                slopes |= {id(step): -slope for step in worst.steps}
        batch.add("slope", ([slopes.get(id(s), 0.0)] * len(s.action_ids) for s in batch.steps))
        return {"preferred_steps": sum(slope > 0 for slope in slopes.values())}


class OnlineDpo(Objective):
    annotators = (Reference, Preferences)

    def minibatches(self, batch):
        for sample in batch.samples:
            sample.weight = 1.0
        return [[sample for sample in batch.samples if any(sample.columns["slope"])]]

    def loss(self, actions):
        return -actions.columns["slope"] * actions.logprobs
