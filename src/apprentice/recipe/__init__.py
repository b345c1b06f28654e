"""A recipe, the file that it comes from, and what a run records of it."""

from apprentice.recipe.recipe import Recipe

__all__ = ["Recipe"]
