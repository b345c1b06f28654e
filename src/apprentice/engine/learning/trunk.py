"""What passes from one piece of a tree to the next, so that a prefix of any length is shared.

Pieces are consecutive nodes in depth-first order, so all that a piece needs from earlier ones lies
on one path, its trunk. Of that path only keys, values and outputs are kept, by depth. Pieces are
trained last to first. Each adds to its trunk's gradient, and passes on what the later ones added
to its own nodes. So every node goes backward once, and memory holds one piece and one path.
"""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from apprentice.engine.model import Model
from apprentice.engine.tree import Piece


class Trunk:
    def __init__(self, model: Model, pieces: Iterable[Piece]):
        self.model, self.length = model, max((piece.trunk for piece in pieces), default=0)
        self._values: dict[Hashable, Tensor] = {}
        self._gradients: dict[Hashable, Tensor] = {}

    def hidden(self, piece: Piece) -> Tensor:
        """A row for each of the trunk's nodes and then of the piece's."""
        if not (piece.trunk or len(piece.handed_on)):
            return self.model.hidden(piece.branches)
        handed_on = torch.from_numpy(piece.handed_on).to(self.model.device)
        join = partial(self._join, piece, handed_on)

        def store(layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            return join((layer, "key"), key), join((layer, "value"), value)

        return join("hidden", self.model.hidden(piece.branches, store))

    def _join(self, piece: Piece, handed_on: Tensor, name: Hashable, own: Tensor) -> Tensor:
        if name not in self._values:
            self._values[name] = own.new_empty(self.length, *own.shape[1:])
        values, depths = self._values[name], slice(piece.fork, piece.fork + len(handed_on))
        if not torch.is_grad_enabled():
            whole = torch.cat([values[: piece.trunk], own])
            values[depths] = own[handed_on]
            return whole
        if name not in self._gradients:  # a sum over many pieces, which bf16 would round
            self._gradients[name] = torch.zeros_like(values, dtype=torch.float32)
        sums = self._gradients[name]
        joined: Tensor = _Join.apply(own, values[: piece.trunk], sums, depths, handed_on)
        return joined


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, trunk: Tensor, *places: Any) -> Tensor:
        ctx.length, (ctx.sums, ctx.depths, ctx.handed_on) = len(trunk), places
        return torch.cat([trunk, own])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from_later = ctx.sums[ctx.depths]
        own = gradient[ctx.length :].float().index_add(0, ctx.handed_on, from_later)
        from_later.zero_()  # those depths are next the trunk's, whose nodes there are others
        ctx.sums[: ctx.length].add_(gradient[: ctx.length])
        return own, None, None, None, None
