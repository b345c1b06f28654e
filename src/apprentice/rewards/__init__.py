"""Ready ways to score an answer."""

from apprentice.rewards.citations import Cited, read_citations
from apprentice.rewards.judge import Judge
from apprentice.rewards.matching import exact_match, f1, normalize
from apprentice.rewards.maths import math_match
from apprentice.rewards.objectives import constrained
from apprentice.rewards.programs import Case, code_in, failures
from apprentice.rewards.votes import majority_vote

__all__ = [
    "Case",
    "Cited",
    "Judge",
    "code_in",
    "constrained",
    "exact_match",
    "f1",
    "failures",
    "majority_vote",
    "math_match",
    "normalize",
    "read_citations",
]
