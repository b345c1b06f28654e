"""Forward and backward on packed trees. Credit is assigned before: it sees only advantages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from apprentice.algorithms.losses import Actions
from apprentice.engine.batch import for_each_step, forward
from apprentice.engine.head import action_logprobs
from apprentice.engine.model import Model
from apprentice.episode import Step
from apprentice.errors import UserError


@dataclass
class Sample:
    """A step as the loss sees it."""

    step: Step
    weight: float = 0.0
    """What each of its tokens counts. Weights come from the whole batch, so that neither
    skipping steps nor splitting them into trees changes the gradient."""
    old_logprobs: list[float] | None = None
    """None while the weights are still those that sampled it."""
    reference_logprobs: list[float] | None = None


@dataclass
class Report:
    loss: float = 0.0
    logprob_gap: float = 0.0
    """The largest difference between the sampler's log-probs and the learner's."""
    tokens_computed: int = 0


def token_mean(steps: Sequence[Step]) -> list[Sample]:
    weight = 1 / sum(len(step.action_ids) for step in steps)
    return [Sample(step, weight) for step in steps]


class Learner:
    def __init__(self, model: Model, batch_tokens: int):
        self.model = model
        self.batch_tokens = batch_tokens

    @torch.no_grad()
    def logprobs(self, steps: Sequence[Step], temperature: float) -> list[list[float]]:
        return for_each_step(
            (packed, action_logprobs(self.model, packed, hidden, temperature)[0])
            for packed, hidden in forward(self.model, steps, self.batch_tokens)
        )

    def backward(
        self,
        samples: Sequence[Sample],
        loss: Callable[[Actions], Tensor],
        temperature: float,
        *,
        with_entropy: bool = False,
    ) -> Report:
        """Accumulate the gradient of the weighted sum of `loss` over the action tokens."""
        report = Report()
        for packed, hidden in forward(self.model, [s.step for s in samples], self.batch_tokens):
            own = [samples[index] for index in packed.indices]
            logprobs, entropy = action_logprobs(
                self.model, packed, hidden, temperature, with_entropy
            )
            # Never the sampler's log-probs, whose rounding depends on how it happened to batch.
            old = packed.join_if_given([sample.old_logprobs for sample in own])
            actions = Actions(
                logprobs,
                logprobs.detach() if old is None else old,
                packed.join([sample.step.advantages for sample in own]),
                packed.lengths,
                packed.join_if_given([sample.reference_logprobs for sample in own]),
                entropy,
            )
            losses = loss(actions)
            if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
                raise UserError("A loss function must return a tensor with a value for each token.")
            share = losses @ packed.join([[s.weight] * len(s.step.action_ids) for s in own])
            share.backward()
            report.loss += share.item()
            report.tokens_computed += packed.tree.size
            if (sampled := packed.join_if_given([s.step.logprobs for s in own])) is not None:
                gap = (actions.old_logprobs - sampled).abs().max().item()
                report.logprob_gap = max(report.logprob_gap, gap)
        return report
