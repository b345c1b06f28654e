"""Forward and backward on packed trees. Credit is assigned before: it sees only advantages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from apprentice.algorithms.losses import Actions
from apprentice.engine.batch import action_logprobs, forward
from apprentice.engine.model import Model
from apprentice.episode import Step


@dataclass
class Report:
    loss: float = 0.0
    logprob_gap: float = 0.0
    """The largest difference between the sampler's log-probs and the learner's."""
    tokens_computed: int = 0


class Learner:
    def __init__(self, model: Model, batch_tokens: int):
        self.model = model
        self.batch_tokens = batch_tokens

    def backward(
        self, steps: Sequence[Step], loss: Callable[[Actions], Tensor], temperature: float
    ) -> Report:
        """Accumulate the gradient of the mean loss over all the steps' action tokens."""
        # One denominator, so that neither skipping nor splitting changes the gradient.
        denominator = sum(len(step.action_ids) for step in steps)
        steps = [step for step in steps if any(step.advantages)]
        advantages = [step.advantages for step in steps]
        sampled = [step.logprobs for step in steps]
        report = Report()
        for packed, hidden in forward(self.model, steps, self.batch_tokens):
            logprobs = action_logprobs(self.model, packed, hidden, temperature)
            # The samples are fresh, so the old policy is this one. The sampler's own log-probs
            # would bring in rounding that depends on how it happened to batch.
            actions = Actions(logprobs, logprobs.detach(), packed.spread(advantages))
            share = loss(actions).sum() / denominator
            share.backward()
            report.loss += share.item()
            report.tokens_computed += packed.tree.size
            if all(sampled):
                gap = (logprobs.detach() - packed.spread(sampled)).abs().max().item()
                report.logprob_gap = max(report.logprob_gap, gap)
        return report
