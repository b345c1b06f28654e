"""Steps packed into a tree, and its pieces run forward one by one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from apprentice.engine.learning.trunk import Trunk
from apprentice.engine.model import Model
from apprentice.engine.tree import Piece, TokenTree, dealt, rows
from apprentice.episode import Step


@dataclass(frozen=True)
class PackedSteps:
    """The steps that end in one piece. A fork has several next tokens, so targets are a table."""

    indices: list[int]
    """Which of the batch's steps these are. Their action tokens follow each other in this order."""
    lengths: list[int]
    nodes: Tensor
    """For each action token, the row of hidden states that predicts it."""
    tokens: Tensor

    def join(self, rows: Iterable[Sequence[float]]) -> Tensor:
        """A list for each of these steps, as one tensor."""
        values = [value for row in rows for value in row]
        return torch.tensor(values, dtype=torch.float32, device=self.nodes.device)


Reader = Callable[[PackedSteps, Tensor], Tensor]
"""Takes some steps, and the hidden states that predict their actions."""


@dataclass(frozen=True)
class _Round:
    piece: Piece
    trunk: Iterable[Piece]
    """The part of the piece's trunk that the next piece does not have. It is made when read."""
    steps: PackedSteps | None = None

    def read(self, model: Model, hidden: Tensor, reader: Reader) -> Tensor:
        assert self.steps
        used, nodes = self.steps.nodes.unique(return_inverse=True)
        finished = model.finished(hidden.index_select(0, used))
        return reader(replace(self.steps, nodes=nodes), finished)


_IDLE = _Round(next(TokenTree([[0]]).pieces(1)), [])


@torch.no_grad()
def for_each_step(
    model: Model, steps: Sequence[Step], budget: int, values: Reader
) -> list[list[float]]:
    """The `values` of the action tokens, as a list for each step in the batch's order."""
    rounds = list(_rounds(model, steps, budget))
    trunk = Trunk(model, [one.piece for one in rounds])
    found: dict[int, list[float]] = {}
    with model.prepared():
        for one in _in_step(model, rounds, _IDLE):
            hidden = trunk.hidden(one.piece)
            if one.steps:
                own = one.read(model, hidden, values).split(one.steps.lengths)
                found.update(zip(one.steps.indices, map(Tensor.tolist, own), strict=True))
    model.finish_passes()
    found = {index: row for part in model.team.gather(found) for index, row in part.items()}
    return [found[index] for index in range(len(found))]


def backward(
    model: Model, steps: Sequence[Step], budget: int, loss: Reader, *, uses_head: bool = True
) -> tuple[float, int]:
    """Accumulate the gradient of the pieces' `loss`. Returns its sum, and the tokens computed."""
    if not steps:  # preparing the model would be wasted
        return 0.0, 0
    rounds = list(_rounds(model, steps, budget))[::-1]
    trunk, total = Trunk(model, [one.piece for one in rounds]), 0.0
    with model.prepared():
        for one in _in_step(model, rounds, _IDLE):
            with torch.no_grad():
                for piece in _in_step(model, list(one.trunk), _IDLE.piece):
                    trunk.hidden(piece)
            # Only a row can be too long. Then only each layer's input is kept for later.
            # Transformers' own switch for that would also turn dropout on.
            layers = model.layers() if one.piece.size > budget else []
            recomputed = {m: partial(checkpoint, m.forward, use_reentrant=False) for m in layers}
            with model.running(recomputed):
                hidden = trunk.hidden(one.piece)
            if one.steps:
                share = one.read(model, hidden, loss)
            else:  # its gradient comes from later pieces, or other ranks need this one's zeros
                share = 0 * (model.logprobs(hidden[-1:]) if uses_head else hidden[-1]).sum()
            share.backward()
            total += share.item()
    model.finish_passes()
    parts = model.team.gather((total, sum(one.piece.size for one in rounds)))
    return sum(own for own, _ in parts), sum(tokens for _, tokens in parts)


def sequence_of(model: Model, step: Step) -> list[int]:
    """An action's last token is a target only: nothing is predicted from it."""
    return model.roles.marked(step.role, step.prompt_ids + step.action_ids[:-1])


def _rounds(model: Model, steps: Sequence[Step], budget: int) -> Iterator[_Round]:
    """This rank's, in depth-first order."""
    sequences, lengths = _sequences(model, steps)
    own = dealt(sequences, model.team.size)[model.team.rank]
    for members in [own] if model.shares_prefixes and own else rows(sequences, own):
        tree = TokenTree([sequences[member] for member in members])
        ends = {
            index: path[length - len(steps[index].action_ids) : length]
            for member, path in zip(members, tree.paths, strict=True)
            for index, length in lengths[member].items()
        }
        indices, last_nodes = np.array([(index, nodes[-1]) for index, nodes in ends.items()]).T
        for piece in tree.pieces(budget if model.shares_prefixes else tree.size):
            ends_here = (piece.nodes[0] <= last_nodes) & (last_nodes <= piece.nodes[-1])
            packed = None
            if here := indices[ends_here].tolist():
                actions = [steps[index].action_ids for index in here]
                table = tree.rows_in(piece, np.hstack([ends[n] for n in here])), np.hstack(actions)
                nodes, tokens = (torch.from_numpy(column).to(model.device) for column in table)
                packed = PackedSteps(here, list(map(len, actions)), nodes, tokens)
            yield _Round(piece, tree.trunk_of(piece, budget), packed)


def _sequences(model: Model, steps: Sequence[Step]) -> tuple[list[list[int]], list[dict[int, int]]]:
    """With the length of each step in them, by its index. A growing episode is one sequence."""
    sequences: list[list[int]] = []
    lengths: list[dict[int, int]] = []
    for index, step in enumerate(steps):
        sequence = sequence_of(model, step)
        if not sequences or sequence[: len(sequences[-1])] != sequences[-1]:
            sequences.append([])
            lengths.append({})
        sequences[-1], lengths[-1][index] = sequence, len(sequence)
    return sequences, lengths


def _in_step[T](model: Model, passes: list[T], idle: T) -> list[T]:
    """Ranks need each other's shards, so one that has fewer passes adds idle ones."""
    return passes + [idle] * (max(model.team.gather(len(passes))) - len(passes))
