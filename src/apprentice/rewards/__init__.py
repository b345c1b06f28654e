"""Ready ways to score an answer."""

from apprentice.rewards.matching import exact_match, f1, normalize

__all__ = ["exact_match", "f1", "normalize"]
