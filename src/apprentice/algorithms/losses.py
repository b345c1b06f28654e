"""Losses for each action token. The learner weighs them and adds them up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from apprentice.settings import Settings

DUAL_CLIP = 3.0
VALUE_CLIP = 0.5


@dataclass(frozen=True)
class Actions:
    """The action tokens of some whole replies, one after another."""

    logprobs: Tensor
    old_logprobs: Tensor
    """Under the policy that sampled them."""
    advantages: Tensor
    lengths: list[int]
    """How many tokens each reply has."""
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    """What annotators have added, by name."""
    entropy: Tensor | None = None

    def reply_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its reply."""
        import torch

        return torch.cat([part.mean().expand(len(part)) for part in values.split(self.lengths)])


def likelihood(actions: Actions) -> Tensor:
    """Imitation, in which an advantage is the weight of a demonstrated token."""
    return -actions.advantages * actions.logprobs


def ppo_clip(actions: Actions, settings: Settings, *, high: float = 0.2) -> Tensor:
    ratio = (actions.logprobs - actions.old_logprobs).exp()
    return _clipped(ratio, actions.advantages, settings.clip_low or 0.2, settings.clip_high or high)


def gspo(actions: Actions, settings: Settings) -> Tensor:
    """PPO's clip on one ratio for each reply: the geometric mean of its tokens' ratios."""
    log_ratio = actions.reply_mean(actions.logprobs - actions.old_logprobs)
    # The same value and, for one advantage a reply, the same gradient. This form also gives
    # each token its own credit when advantages differ within a reply.
    ratio = (log_ratio.detach() + actions.logprobs - actions.logprobs.detach()).exp()
    low, high = settings.clip_low or 3e-4, settings.clip_high or 4e-4
    return _clipped(ratio, actions.advantages, low, high)


def cispo(actions: Actions, settings: Settings) -> Tensor:
    """Caps the ratio but, unlike a clip, keeps every token's gradient."""
    ratio = (actions.logprobs - actions.old_logprobs).exp().detach()
    return ratio.clamp(max=1 + (settings.clip_high or 4.0)) * likelihood(actions)


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    loss = (-ratio * advantages).maximum(-ratio.clamp(1 - low, 1 + high) * advantages)
    return loss.where(advantages >= 0, loss.minimum(-DUAL_CLIP * advantages))


def kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference**2 / 2
    return (-difference).expm1() + difference


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-VALUE_CLIP, VALUE_CLIP)
    return 0.5 * ((values - targets) ** 2).maximum((clipped - targets) ** 2)
