"""An adapter for each role, in one model and one batch.

The adapters lie side by side in one LoRA of their joint rank, and a token uses only its role's
part. A role's tokens get ids of their own, so trees and caches never share them with another's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from apprentice.engine.weights.lora import is_plain_lora
from apprentice.errors import UserError

_SPAN = 2**24
"""More than any vocabulary."""


class RoleAdapters:
    def __init__(self, roles: Sequence[str]):
        """Every role that is not named shares the first part."""
        self.roles = list(dict.fromkeys(roles))
        self.count = len(self.roles) + 1
        self._parts = torch.zeros(0)

    def part(self, role: str) -> int:
        return self.roles.index(role) + 1 if role in self.roles else 0

    def marked(self, role: str, ids: list[int]) -> list[int]:
        shift = _SPAN * self.part(role)
        return [token + shift for token in ids] if shift else ids

    def attach(self, network: nn.Module, decoder: nn.Module) -> None:
        layers = [layer for layer in network.modules() if isinstance(layer, LoraLayer)]
        if not all(map(is_plain_lora, layers)):
            raise UserError("role_adapters needs a model whose layers are ordinary linear ones.")
        decoder.register_forward_pre_hook(self._unmark, with_kwargs=True)
        for layer in layers:
            vars(layer)["own_part"] = self._own_part

    def _unmark(self, _: nn.Module, arguments: Any, inputs: dict[str, Any]) -> tuple[Any, Any]:
        self._parts = inputs["input_ids"].flatten() // _SPAN
        return arguments, inputs | {"input_ids": inputs["input_ids"] % _SPAN}

    def _own_part(self, low_rank: Tensor) -> Tensor:
        rank = low_rank.shape[1]
        parts = torch.arange(rank, device=low_rank.device) // (rank // self.count)
        return low_rank * (parts == self._parts[:, None])

    @torch.no_grad()
    def keep_only(self, role: str, weights: dict[str, Tensor]) -> None:
        """Zero the other parts, which leaves an ordinary adapter."""
        for weight in (weight for name, weight in weights.items() if ".lora_B." in name):
            for part, columns in enumerate(weight.chunk(self.count, 1)):
                columns *= part == self.part(role)
