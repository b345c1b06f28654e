"""A value model on the policy's own network and token tree.

It is a second copy of the trainable weights, which under LoRA is a second adapter, and a head.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apprentice.algorithms.losses import value_loss
from apprentice.engine.learning.batch import PackedSteps, backward, for_each_step
from apprentice.engine.model import Model, Trainable
from apprentice.episode import Step


@dataclass(frozen=True)
class ValueTarget:
    step: Step
    returns: list[float]
    """For the step's first tokens: all of them, or only one if values are by step."""


class Critic(Trainable):
    def __init__(self, model: Model, batch_tokens: int):
        self.model = model
        self.batch_tokens = batch_tokens
        self.body = {name: nn.Parameter(weight.clone()) for name, weight in model.weights().items()}
        # Zeros make the first advantages plain returns, not the noise of a random head.
        self.weight = nn.Parameter(torch.zeros(1, model.head.weight.shape[1], device=model.device))
        self.bias = nn.Parameter(torch.zeros(1, device=model.device))
        self.head = {"value_head.weight": self.weight, "value_head.bias": self.bias}
        """Every rank holds all of it."""
        self.trainable = self.body | self.head

    def values(self, steps: Sequence[Step]) -> list[list[float]]:
        """For each action token, the value of the context just before it."""
        with self.model.using(self.body):
            return for_each_step(self.model, steps, self.batch_tokens, self._values)

    def backward(self, targets: Sequence[ValueTarget]) -> float:
        """Accumulate the gradient of the mean value loss over the targets, and return the loss."""
        count = sum(len(target.returns) for target in targets)
        steps = [replace(t.step, action_ids=t.step.action_ids[: len(t.returns)]) for t in targets]

        def share_of_loss(packed: PackedSteps, hidden: Tensor) -> Tensor:
            own = [targets[index] for index in packed.indices]
            old = packed.join([target.step.values[: len(target.returns)] for target in own])
            returns = packed.join([target.returns for target in own])
            return value_loss(self._values(packed, hidden), old, returns).sum() / count

        with self.model.using(self.body):
            total, _ = backward(
                self.model, steps, self.batch_tokens, share_of_loss, uses_head=False
            )
        for part in self.head.values():
            gradient = torch.zeros_like(part) if part.grad is None else part.grad
            part.grad = self.model.team.add_up(gradient)
        return total

    def _values(self, packed: PackedSteps, hidden: Tensor) -> Tensor:
        return F.linear(hidden.index_select(0, packed.nodes).float(), self.weight, self.bias)[:, 0]
