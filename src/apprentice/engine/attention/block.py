"""Tree attention on any device and in any precision.

A dense mask over the whole tree would cost its size squared. Instead, neighbouring queries form
blocks, and each block attends only to the nodes on its own paths.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from apprentice.engine.tree import Branch, common_start

# Costs in query-key pairs. They steer speed only: any grouping gives the same result.
CALL_COST = 3000
GATHER_COST = 8
_SHORTEST_PIECE = 192


class BlockPlan:
    def __init__(self, branches: Sequence[Branch], device: torch.device):
        self.device = device
        self.blocks = blocks_of([piece for branch in branches for piece in _pieces(branch)])
        self.nodes = [np.unique(np.concatenate([b.path for b in block])) for block in self.blocks]
        self.query_counts = [sum(len(b.tokens) for b in block) for block in self.blocks]
        self.key_counts = [len(nodes) for nodes in self.nodes]
        self.gather = torch.from_numpy(np.concatenate(self.nodes)).to(device)
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        if (window, dtype) not in self._masks:
            self._masks[window, dtype] = [
                torch.from_numpy(mask_of(block, nodes, window)).to(self.device, dtype)
                for block, nodes in zip(self.blocks, self.nodes, strict=True)
            ]
        return self._masks[window, dtype]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scaling: float | None
    ) -> Tensor:
        # Key heads serve as the batch, so that grouped queries share them without a copy.
        queries = query.unflatten(0, (key.shape[1], -1)).split(self.query_counts, 2)
        keys, values = (
            # One gather for all blocks makes one scatter on the way back.
            nodes.index_select(0, self.gather).transpose(0, 1)[:, None].split(self.key_counts, 2)
            for nodes in (key, value)
        )
        shape = (-1, queries[0].shape[1], -1, -1)
        masks = self.masks(window, query.dtype)
        outputs = [
            F.scaled_dot_product_attention(q, k.expand(shape), v.expand(shape), mask, scale=scaling)
            .flatten(0, 1)
            .transpose(0, 1)
            for q, k, v, mask in zip(queries, keys, values, masks, strict=True)
        ]
        return torch.cat(outputs)


def _pieces(branch: Branch) -> Iterator[Branch]:
    """A long branch in pieces, whose early queries skip its later keys."""
    done = 0
    while done < len(branch.tokens):
        # Each piece gathers its ancestors. Growing with depth keeps that linear in the tokens.
        size = max(_SHORTEST_PIECE, (branch.start + done) // 4)
        tokens = branch.tokens[done : done + size]
        done += len(tokens)
        yield Branch(branch.path[: branch.start + done], tokens)


def blocks_of(pieces: Sequence[Branch]) -> list[list[Branch]]:
    """Join neighbours while the masked-out pairs cost less than a call of their own would."""
    blocks: list[list[Branch]] = []
    queries = keys = 0
    for piece in pieces:
        shared = common_start(blocks[-1][-1].path, piece.path) if blocks else 0
        wasted = queries * (len(piece.path) - shared) + len(piece.tokens) * (keys - shared)
        if blocks and wasted <= CALL_COST + GATHER_COST * shared:
            blocks[-1].append(piece)
            queries, keys = queries + len(piece.tokens), keys + len(piece.path) - shared
        else:
            blocks.append([piece])
            queries, keys = len(piece.tokens), len(piece.path)
    return blocks


def mask_of(block: Sequence[Branch], nodes: np.ndarray, window: int | None) -> np.ndarray:
    mask = np.full((sum(len(b.tokens) for b in block), len(nodes)), -np.inf, np.float32)
    row = 0
    for branch in block:
        depths = np.arange(len(branch.path))
        distance = depths[branch.start :, None] - depths
        visible = (distance >= 0) & (distance < (window or len(depths)))
        columns = np.searchsorted(nodes, branch.path)
        mask[row : row + len(visible), columns] = np.where(visible, 0.0, -np.inf)
        row += len(visible)
    return mask
