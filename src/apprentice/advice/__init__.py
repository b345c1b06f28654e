"""Memory, an expert and reflection, for any recipe (AGILE)."""

from apprentice.advice.experts import Advice, OpenAIExpert, Question

__all__ = ["Advice", "OpenAIExpert", "Question"]
