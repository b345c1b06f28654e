"""How a reply is sampled, by whichever backend."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0
    """0 always takes the likeliest token, and reports log-probs at temperature 1."""
    seed: int = 0
    top_p: float = 1.0
    """For serving only: the log-probs stay those of the whole distribution."""
    watch: Callable[[list[int]], bool | None] | None = None
    """Sees the reply after each token, on the sampler's thread, and may say that it is complete."""
