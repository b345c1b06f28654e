"""One reply being sampled, and the draw of its next token."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from apprentice.engine.sampling.params import SamplingParams
from apprentice.episode import Step


@dataclass(eq=False)
class Request:
    step: Step
    params: SamplingParams
    forced: Sequence[int] = ()
    """If given, the reply is these tokens, and only their log-probs are wanted."""
    is_complete: bool = False
    result: Future[Step] = field(default_factory=Future)
    draft: list[int] = field(default_factory=list)
    """Guesses at its next tokens, which the coming pass computes too."""

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.params.seed)

    @property
    def tokens_left(self) -> int:
        return self.params.max_tokens - len(self.step.action_ids)


def next_tokens(logprobs: Tensor, rows: Tensor, requests: Sequence[Request]) -> Tensor:
    """For requests that are all forced, all greedy or all drawn."""
    if requests[0].forced:
        return rows.new_tensor([r.forced[len(r.step.action_ids)] for r in requests])
    if requests[0].params.temperature:
        return draw(logprobs, rows, requests)
    return logprobs.argmax(-1)[rows]


def draw(logprobs: Tensor, rows: Tensor, requests: Sequence[Request]) -> Tensor:
    """One token for each request, from its row of `logprobs` and its own random stream.

    Gumbel-max hardly ever changes its choice when batching changes a logit's last bits, where an
    inverse CDF often does. Choosing a bucket first, and then a token within it, is the same
    distribution for the square root of the random numbers.
    """
    count, size = logprobs.shape
    width = math.isqrt(size - 1) + 1
    padded = logprobs.new_empty(count, width * width)
    torch.exp(logprobs, out=padded[:, :size])
    padded[:, size:] = 0
    buckets = padded.view(count, width, width)
    gumbel = np.stack([request.random.gumbel(size=(2, width)) for request in requests])
    noise = torch.from_numpy(gumbel.astype(np.float32)).to(logprobs.device)
    bucket = (buckets.sum(-1)[rows].log() + noise[:, 0]).argmax(-1)
    return bucket * width + (buckets[rows, bucket].log() + noise[:, 1]).argmax(-1)


def nucleus(logprobs: Tensor, top_p: float) -> Tensor:
    """Only the likeliest tokens, as many as it takes to reach `top_p`. `draw` needs no sum of 1."""
    ordered, tokens = logprobs.sort(descending=True)
    beyond = ordered.exp().cumsum(-1)[:, :-1] >= top_p
    return logprobs.scatter(1, tokens[:, 1:], ordered[:, 1:].masked_fill(beyond, -math.inf))
