"""Log-probs of a tree's action tokens. Nothing as wide as the vocabulary is kept for later."""

from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from apprentice.engine.learning.batch import PackedSteps
from apprentice.engine.model import Model
from apprentice.engine.weights.loading import gpu_size

_LOGITS_AT_ONCE = 2**23


def action_logprobs(
    model: Model,
    packed: PackedSteps,
    hidden: Tensor,
    temperature: float,
    with_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The head runs once for each distinct pair of a node and its next token, in chunks."""

    def score(rows: Tensor, tokens: Tensor) -> Tensor:
        logprobs = model.logprobs(rows, temperature)
        columns = [logprobs.gather(1, tokens[:, None])[:, 0]]
        if with_entropy:
            columns.append(-(logprobs.exp() * logprobs).sum(-1))
        return torch.stack(columns, 1)

    def score_with_slopes(rows: Tensor, tokens: Tensor) -> Tensor:
        """A log-prob's gradient is only as wide as its row, so it can be taken now and kept."""
        fixed = rows.detach().requires_grad_()
        # These tensors are used at once, so hooks that offload what is kept must not move them.
        with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            scores = score(fixed, tokens)
        (slopes,) = torch.autograd.grad(scores.sum(), fixed)
        return scores.detach() + ((rows - rows.detach()) * slopes).float().sum(1, keepdim=True)

    recomputed = partial(checkpoint, score, use_reentrant=False)
    trains_head = any(weight.requires_grad for weight in model.head.parameters())
    scorer = recomputed if trains_head or with_entropy else score_with_slopes
    pairs, places = (packed.nodes * model.vocabulary + packed.tokens).unique(return_inverse=True)
    size = _rows_at_once(model)
    # Unlike indexing, index_select adds up repeated targets' gradients in a fixed order.
    chunks = hidden.index_select(0, pairs // model.vocabulary).split(size)
    targets = (pairs % model.vocabulary).split(size)
    parts = map(scorer if hidden.requires_grad else score, chunks, targets)
    scores = torch.cat(list(parts)).index_select(0, places)
    return scores[:, 0], scores[:, 1] if with_entropy else None


def _rows_at_once(model: Model) -> int:
    logits = _LOGITS_AT_ONCE
    if model.device.type == "cuda":  # where a small chunk spends its time on launches
        logits *= max(1, int(16 * gpu_size(model.device)))
    return max(1, logits // model.vocabulary)
