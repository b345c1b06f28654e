"""One reply being sampled, and the draw of its next token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from apprentice.episode import Step


@dataclass(eq=False)
class Request:
    step: Step
    max_tokens: int
    temperature: float
    """0 always takes the likeliest token, and reports log-probs at temperature 1."""
    seed: int
    result: Future[Step] = field(default_factory=Future)
    draft: list[int] = field(default_factory=list)
    """Guesses at its next tokens, which the coming pass computes too."""

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.seed)

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.step.action_ids)


def draw(logprobs: Tensor, rows: Tensor, requests: Sequence[Request]) -> Tensor:
    """One token for each request, from its row of `logprobs` and its own random stream.

    Gumbel-max hardly ever changes its choice when batching changes a logit's last bits, where an
    inverse CDF often does. Choosing a bucket first, and then a token within it, is the same
    distribution for the square root of the random numbers.
    """
    width = math.isqrt(logprobs.shape[1] - 1) + 1
    padded = F.pad(logprobs, (0, width * width - logprobs.shape[1]), value=-math.inf)
    buckets = padded.view(-1, width, width)
    gumbel = np.stack([request.random.gumbel(size=(2, width)) for request in requests])
    noise = torch.from_numpy(gumbel.astype(np.float32)).to(logprobs.device)
    bucket = (buckets.logsumexp(-1)[rows] + noise[:, 0]).argmax(-1)
    return bucket * width + (buckets[rows, bucket] + noise[:, 1]).argmax(-1)
