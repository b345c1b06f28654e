"""What a stage learns from its episodes: annotators add columns, and an objective makes a loss."""

from apprentice.training.objectives.advantages import Advantages
from apprentice.training.objectives.base import Annotator, Batch, Objective
from apprentice.training.objectives.imitation import Imitation
from apprentice.training.objectives.policy_gradient import PolicyGradient
from apprentice.training.objectives.reference import Reference

__all__ = [
    "Advantages",
    "Annotator",
    "Batch",
    "Imitation",
    "Objective",
    "PolicyGradient",
    "Reference",
]
