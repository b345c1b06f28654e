"""Learning-rate schedules."""

import math


def rate_factor(schedule: str, done: int, total: int, warmup: int = 0) -> float:
    """The share of the learning rate for the step that follows `done` of `total`."""
    if done < warmup:
        return (done + 1) / (warmup + 1)
    progress = (done - warmup) / max(1, total - warmup)
    return {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[schedule]
