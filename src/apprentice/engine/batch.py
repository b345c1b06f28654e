"""Steps packed into trees, and the log-probs of their actions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from apprentice.engine.model import Model
from apprentice.engine.patching import recomputing_layers
from apprentice.engine.tree import TokenTree, split
from apprentice.episode import Step


@dataclass(frozen=True)
class PackedSteps:
    """One tree's worth of steps. A fork has several next tokens, so targets are a table."""

    indices: list[int]
    """Which of the batch's steps these are. Their action tokens follow each other in this order."""
    lengths: list[int]
    tree: TokenTree
    nodes: Tensor
    """For each action token, the node that predicts it."""
    tokens: Tensor

    def join(self, rows: Iterable[Sequence[float]]) -> Tensor:
        """A list for each of this tree's steps, as one tensor."""
        values = [value for row in rows for value in row]
        return torch.tensor(values, dtype=torch.float32, device=self.nodes.device)

    def join_if_given(self, rows: Sequence[Sequence[float] | None]) -> Tensor | None:
        return self.join(filter(None, rows)) if all(rows) else None


def for_each_step(results: Iterable[tuple[PackedSteps, Tensor]]) -> list[list[float]]:
    """The trees' values for their action tokens, as a list for each step in the batch's order."""
    rows = {
        index: row.tolist()
        for packed, values in results
        for index, row in zip(packed.indices, values.split(packed.lengths), strict=True)
    }
    return [rows[index] for index in range(len(rows))]


def pack(model: Model, steps: Sequence[Step], budget: int) -> list[PackedSteps]:
    # An action's last token is a target only: nothing is predicted from it.
    sequences = [step.prompt_ids + step.action_ids[:-1] for step in steps]
    packs = []
    for indices in split(sequences, budget, forks=model.shares_prefixes):
        tree = TokenTree([sequences[index] for index in indices])
        actions = [steps[index].action_ids for index in indices]
        nodes = [path[-len(action) :] for path, action in zip(tree.paths, actions, strict=True)]
        packs.append(
            PackedSteps(
                indices,
                [len(action) for action in actions],
                tree,
                torch.from_numpy(np.concatenate(nodes)).to(model.device),
                torch.from_numpy(np.concatenate(actions)).to(model.device),
            )
        )
    return packs


def forward(
    model: Model, steps: Sequence[Step], budget: int
) -> Iterator[tuple[PackedSteps, Tensor]]:
    """Each tree with its hidden states. Run one's backward pass before asking for the next."""
    for packed in pack(model, steps, budget):
        too_long = packed.tree.size > budget and torch.is_grad_enabled()
        with recomputing_layers(model) if too_long else nullcontext():
            hidden = model.hidden(packed.tree.branches)
        yield packed, hidden
