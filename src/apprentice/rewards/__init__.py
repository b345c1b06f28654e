"""Ready ways to score an answer."""

from apprentice.rewards.citations import Cited, read_citations
from apprentice.rewards.code_blocks import code_in
from apprentice.rewards.constraints import constrained
from apprentice.rewards.judge import Judge
from apprentice.rewards.matching import exact_match, f1
from apprentice.rewards.maths import math_match
from apprentice.rewards.programs import Case, failures
from apprentice.rewards.spelling import normalize
from apprentice.rewards.squad import squad_exact_match, squad_f1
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
    "squad_exact_match",
    "squad_f1",
]
