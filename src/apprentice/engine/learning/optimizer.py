"""AdamW that refuses a non-finite step, and whose state is plain tensors."""

import logging
import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from apprentice.engine.team import Team

log = logging.getLogger(__name__)


class Optimizer:
    def __init__(
        self,
        parameters: Mapping[str, torch.nn.Parameter],
        max_grad_norm: float,
        team: Team | None = None,
        unsharded: Collection[str] = (),
    ):
        """Each member of the `team` has a part of every parameter, or all of an `unsharded` one."""
        self.parameters, self.max_grad_norm = parameters, max_grad_norm
        self.team, self.unsharded = team or Team(), unsharded
        self._adam = torch.optim.AdamW(parameters.values(), weight_decay=0.0, fused=True)

    def step(self, learning_rate: float) -> float | None:
        """Apply and clear the gradients. Returns their norm, or None if they were not finite."""
        counted = (
            p for n, p in self.parameters.items() if not (self.team.rank and n in self.unsharded)
        )
        own = torch.nn.utils.get_total_norm([p.grad for p in counted if p.grad is not None])
        norm = torch.tensor(math.hypot(*self.team.gather(own.item())))
        torch.nn.utils.clip_grads_with_norm_(self.parameters.values(), self.max_grad_norm, norm)
        if not norm.isfinite():
            log.warning("The gradient was not finite, so this step was not applied.")
        elif norm > 0:  # with no gradient, momentum alone would move the weights
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
        self._adam.zero_grad()
        return float(norm) if norm.isfinite() else None

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{moment}": tensor
            for name, parameter in self.parameters.items()
            for moment, tensor in self._adam.state.get(parameter, {}).items()
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            name, moment = key.rsplit("/", 1)
            parameter = self.parameters[name]
            tensor = tensor.reshape(()) if moment == "step" else tensor
            self._adam.state[parameter][moment] = tensor.to(parameter.device, copy=True)
