"""Forward and backward on packed trees. Credit is assigned before: it sees only advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from apprentice.algorithms.losses import Actions
from apprentice.engine.learning.batch import for_each_step, forward
from apprentice.engine.learning.head import action_logprobs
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
    columns: dict[str, list[float]] = field(default_factory=dict)
    """Values for each of its action tokens. `old` has the log-probs from before the update, and is
    left out while the weights are still those."""
    is_stale: bool = False


@dataclass
class Report:
    loss: float = 0.0
    logprob_gap: float = 0.0
    """The largest difference between the sampler's log-probs and the learner's, if fresh."""
    tokens_computed: int = 0


class Learner:
    def __init__(self, model: Model, batch_tokens: int):
        self.model = model
        self.batch_tokens = batch_tokens

    @torch.no_grad()
    def logprobs(self, steps: Sequence[Step], temperature: float) -> list[list[float]]:
        trees = forward(self.model, steps, self.batch_tokens)
        scored = ((p, action_logprobs(self.model, p, h, temperature)[0]) for p, h in trees)
        return for_each_step(self.model.team, scored)

    def backward(
        self,
        samples: Sequence[Sample],
        loss: Callable[[Actions], Tensor],
        temperature: float,
        *,
        with_entropy: bool = False,
        importance_cap: float | None = None,
    ) -> Report:
        """Accumulate the gradient of the weighted sum of `loss` over the action tokens.

        With a cap, each token also weighs its chance to the learner over that to the sampler.
        """
        report, model = Report(), self.model
        for packed, hidden in forward(model, [s.step for s in samples], self.batch_tokens):
            own = [samples[index] for index in packed.indices]
            logprobs, entropy = action_logprobs(model, packed, hidden, temperature, with_entropy)
            columns = {name: packed.join([s.columns[name] for s in own]) for name in own[0].columns}
            # Never the sampler's log-probs, whose rounding depends on how it happened to batch.
            old = columns.get("old", logprobs.detach())
            advantages = packed.join([sample.step.advantages for sample in own])
            losses = loss(Actions(logprobs, old, advantages, packed.lengths, columns, entropy))
            if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
                raise UserError("A loss function must return a tensor with a value for each token.")
            weights = packed.join([[s.weight] * len(s.step.action_ids) for s in own])
            if all(s.step.logprobs for s in own):
                drift = old - packed.join([s.step.logprobs for s in own])
                if importance_cap:
                    weights = weights * drift.exp().clamp(max=importance_cap)
                fresh = packed.join([[not s.is_stale] * len(s.step.action_ids) for s in own])
                report.logprob_gap = max(report.logprob_gap, (drift * fresh).abs().max().item())
            share = losses @ weights
            share.backward()
            report.loss += share.item()
            report.tokens_computed += packed.tree.size
        reports = model.team.gather(report)
        return Report(
            sum(one.loss for one in reports),
            max(one.logprob_gap for one in reports),
            sum(one.tokens_computed for one in reports),
        )
