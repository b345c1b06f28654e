"""Log-probs of a tree's action tokens. Nothing as wide as the vocabulary is kept for later."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from apprentice.engine.attention.cascade import merge_softmax
from apprentice.engine.learning.batch import PackedSteps
from apprentice.engine.model import Model
from apprentice.engine.weights.loading import gpu_size

_LOGITS_AT_ONCE = 2**23
_BLOCK = 1024, 2048
"""Rows and tokens whose logits fit in a processor's cache."""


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
        with _used_at_once():
            scores = score(fixed, tokens)
        (slopes,) = torch.autograd.grad(scores.sum(), fixed)
        return _with_slopes(scores, rows, slopes)

    recomputed = partial(checkpoint, score, use_reentrant=False)
    trains_head = any(weight.requires_grad for weight in model.head.parameters())
    pairs, places = (packed.nodes * model.vocabulary + packed.tokens).unique(return_inverse=True)
    scorer: Callable[[Tensor, Tensor], Tensor] = score
    size = _rows_at_once(model)
    if model.cpu and not (trains_head or with_entropy):
        scorer, size = partial(_score_in_blocks, model, temperature), _BLOCK[0]
    elif hidden.requires_grad:
        scorer = recomputed if trains_head or with_entropy else score_with_slopes
    # Unlike indexing, index_select adds up repeated targets' gradients in a fixed order.
    chunks = hidden.index_select(0, pairs // model.vocabulary).split(size)
    targets = (pairs % model.vocabulary).split(size)
    parts = map(scorer, chunks, targets)
    scores = torch.cat(list(parts)).index_select(0, places)
    return scores[:, 0], scores[:, 1] if with_entropy else None


def _score_in_blocks(model: Model, temperature: float, rows: Tensor, tokens: Tensor) -> Tensor:
    """A softmax's log-sum and its slope, gathered over blocks of the vocabulary."""
    assert model.cpu
    weight, bias = model.head.weight[: model.vocabulary], model.head.bias
    fixed = rows.detach().requires_grad_(rows.requires_grad)
    total, slopes = torch.full((len(rows),), -torch.inf), torch.zeros_like(rows)
    for start in range(0, len(weight), _BLOCK[1]):
        block = slice(start, min(start + _BLOCK[1], len(weight)))
        with _used_at_once():
            outputs = model.cpu.multiply(fixed, weight[block])
            outputs = outputs if bias is None else outputs + bias[block]
            logits = model.logits(outputs, temperature, block)
        chances = logits.detach().softmax(1)
        own = torch.autograd.grad(logits, fixed, chances)[0] if rows.requires_grad else slopes
        merge_softmax(slopes, total, own, logits.detach().amax(1) - chances.amax(1).log())
    outputs = (rows * weight[tokens]).sum(1) + (0 if bias is None else bias[tokens])
    logits = model.logits(outputs, temperature, tokens)
    return logits[:, None] - _with_slopes(total[:, None], rows, slopes)


def _with_slopes(values: Tensor, rows: Tensor, slopes: Tensor) -> Tensor:
    return values.detach() + ((rows - rows.detach()) * slopes).float().sum(1, keepdim=True)


def _used_at_once() -> saved_tensors_hooks:
    """Hooks that offload what is kept for the backward pass must not move these tensors."""
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _rows_at_once(model: Model) -> int:
    logits = _LOGITS_AT_ONCE
    if model.device.type == "cuda":  # where a small chunk spends its time on launches
        logits *= max(1, int(16 * gpu_size(model.device)))
    return max(1, logits // model.vocabulary)
