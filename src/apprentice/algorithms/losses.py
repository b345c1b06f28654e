"""Losses for each action token. The learner adds them up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Actions:
    """The action tokens of some whole replies, one after another."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor


def likelihood(actions: Actions) -> Tensor:
    """Imitation, when every advantage is 1."""
    return -actions.advantages * actions.logprobs


def ppo_clip(actions: Actions, low: float = 0.2, high: float = 0.2, dual: float = 3.0) -> Tensor:
    ratio, advantages = (actions.logprobs - actions.old_logprobs).exp(), actions.advantages
    loss = (-ratio * advantages).maximum(-ratio.clamp(1 - low, 1 + high) * advantages)
    return loss.where(advantages >= 0, loss.minimum(-dual * advantages))
