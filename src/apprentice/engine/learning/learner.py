"""Forward and backward on packed trees. Credit is assigned before: it sees only advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from apprentice.algorithms.losses import Actions
from apprentice.engine.learning.batch import PackedSteps, backward, for_each_step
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

    def logprobs(self, steps: Sequence[Step], temperature: float) -> list[list[float]]:
        def scored(packed: PackedSteps, hidden: Tensor) -> Tensor:
            return action_logprobs(self.model, packed, hidden, temperature)[0]

        return for_each_step(self.model, steps, self.batch_tokens, scored)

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
        gaps, model = [0.0], self.model

        def share_of_loss(packed: PackedSteps, hidden: Tensor) -> Tensor:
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
                gaps.append((drift * fresh).abs().max().item())
            return losses @ weights

        steps = [sample.step for sample in samples]
        total, tokens = backward(model, steps, self.batch_tokens, share_of_loss)
        return Report(total, max(model.team.gather(max(gaps))), tokens)
