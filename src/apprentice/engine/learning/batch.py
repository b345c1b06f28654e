"""Steps packed into trees, and the log-probs of their actions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from apprentice.engine.model import Model
from apprentice.engine.team import Team
from apprentice.engine.tree import TokenTree, distinct_tokens, split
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


def for_each_step(team: Team, results: Iterable[tuple[PackedSteps, Tensor]]) -> list[list[float]]:
    """The trees' values for their action tokens, as a list for each step in the batch's order."""
    rows = {
        index: row.tolist()
        for packed, values in results
        for index, row in zip(packed.indices, values.split(packed.lengths), strict=True)
    }
    rows = {index: row for part in team.gather(rows) for index, row in part.items()}
    return [rows[index] for index in range(len(rows))]


def pack(model: Model, steps: Sequence[Step], budget: int) -> list[PackedSteps]:
    # An action's last token is a target only: nothing is predicted from it.
    sequences = [model.roles.marked(s.role, s.prompt_ids + s.action_ids[:-1]) for s in steps]
    if model.team.size > 1 and steps:  # a small batch is still cut into a tree for each rank
        share = distinct_tokens(sequences) // model.team.size
        budget = min(budget, share + max(map(len, sequences)))
    packs = []
    for indices in split(sequences, budget, forks=model.shares_prefixes):
        tree = TokenTree([sequences[index] for index in indices])
        actions = [steps[index].action_ids for index in indices]
        ends = [path[-len(action) :] for path, action in zip(tree.paths, actions, strict=True)]
        nodes, tokens = (
            torch.from_numpy(np.concatenate(rows)).to(model.device) for rows in (ends, actions)
        )
        packs.append(PackedSteps(indices, list(map(len, actions)), tree, nodes, tokens))
    return packs


def deal(trees: Sequence[PackedSteps], team: Team) -> list[PackedSteps | None]:
    """This rank's tree in each round. Ranks move in step, so a round has trees of like size."""
    if team.size > 1:
        trees = sorted(trees, key=lambda packed: -packed.tree.size)
    places = range(team.rank, len(trees) + team.rank, team.size)
    return [trees[place] if place < len(trees) else None for place in places]


def forward(
    model: Model, steps: Sequence[Step], budget: int, *, uses_head: bool = True
) -> Iterator[tuple[PackedSteps, Tensor]]:
    """This rank's trees with their hidden states. Run one's backward pass before the next."""
    for packed in deal(pack(model, steps, budget), model.team):
        if packed is None:
            _idle_pass(model, uses_head)
            continue
        too_long = packed.tree.size > budget and torch.is_grad_enabled()
        # Then only each layer's input is kept for the backward pass. Transformers' own switch for
        # that works in training mode only, which would also turn dropout on.
        layers = model.layers() if too_long else []
        recomputed = {m: partial(checkpoint, m.forward, use_reentrant=False) for m in layers}
        with model.running(recomputed):
            hidden = model.hidden(packed.tree.branches)
        yield packed, hidden
    model.finish_passes()


def _idle_pass(model: Model, uses_head: bool) -> None:
    """The other ranks need this one's shards, and its zeros for the same gradients."""
    hidden = model.hidden(TokenTree([[0]]).branches)
    if torch.is_grad_enabled():
        (0 * (model.logprobs(hidden) if uses_head else hidden)).sum().backward()
