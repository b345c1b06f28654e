"""AdamW that refuses a non-finite step, and whose state is plain tensors."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class Optimizer:
    def __init__(self, parameters: Mapping[str, torch.nn.Parameter], max_grad_norm: float):
        self.parameters = parameters
        self.max_grad_norm = max_grad_norm
        self._adam = torch.optim.AdamW(parameters.values(), weight_decay=0.0, fused=True)

    def step(self, learning_rate: float) -> float | None:
        """Apply and clear the gradients. Returns their norm, or None if they were not finite."""
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.max_grad_norm)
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
            self._adam.state[parameter][moment] = tensor.to(parameter.device, copy=True)
