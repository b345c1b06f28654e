"""The named algorithms. Each is an advantage function, a loss, and how they are averaged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from apprentice.algorithms import advantages as adv
from apprentice.algorithms import losses
from apprentice.algorithms.advantages import Credit, Group
from apprentice.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

Unit = Literal["token", "step"]


@dataclass(frozen=True)
class Algorithm:
    advantage: Callable[[Group, Settings], Sequence[Credit]]
    loss: Callable[[losses.Actions, Settings], Tensor] = losses.ppo_clip
    mean_over: Literal["tokens", "replies", "budget"] = "tokens"
    """`budget` divides by episodes times `max_turn_tokens`, which no reply can change."""
    whiten: Unit | None = None
    critic: Unit | None = None
    dynamic_sampling: bool = False
    """DAPO's two additions: groups without signal are replaced, and long replies pay."""
    reads: tuple[str, ...] = ()
    """Which of `ADVANTAGE_SETTINGS` its advantage function uses."""

    @property
    def clips_below(self) -> bool:
        return self.loss is not losses.cispo


_GAE = ("gamma", "gae_lambda")
_SCALED = ("scale_advantages",)
ADVANTAGE_SETTINGS = (*_GAE, *_SCALED)

ALGORITHMS = {
    "gigpo": Algorithm(adv.gigpo, reads=("gamma", *_SCALED)),
    "grpo": Algorithm(adv.grpo, reads=_SCALED),
    "dr-grpo": Algorithm(adv.group_baseline, mean_over="budget"),
    "rloo": Algorithm(adv.rloo),
    "reinforce++": Algorithm(adv.reward_to_go, whiten="token", reads=("gamma",)),
    "reinforce++-baseline": Algorithm(adv.group_baseline, whiten="token"),
    "ppo": Algorithm(adv.token_gae, whiten="token", critic="token", reads=_GAE),
    "pspo": Algorithm(
        adv.step_gae, losses.gspo, "replies", whiten="step", critic="step", reads=_GAE
    ),
    "gspo": Algorithm(adv.grpo, losses.gspo, "replies", reads=_SCALED),
    "cispo": Algorithm(adv.grpo, losses.cispo, reads=_SCALED),
    "dapo": Algorithm(
        adv.grpo, partial(losses.ppo_clip, high=0.28), dynamic_sampling=True, reads=_SCALED
    ),
}
