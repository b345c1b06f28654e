"""Train LLM agents by reinforcement learning. Importing this package does not load torch."""

from pathlib import Path

from apprentice.agents.ability import Ability
from apprentice.agents.env import Env, Transition
from apprentice.agents.policy import Policy, PolicyWrapper, Reply
from apprentice.agents.tool import Tool
from apprentice.agents.tool_env import ToolEnv
from apprentice.chat.messages import ToolCall
from apprentice.episode import Ending, Episode, Score, Step
from apprentice.errors import InfrastructureError, UserError, require
from apprentice.recipe import Recipe
from apprentice.recipe.file import load_recipe
from apprentice.runs.run import Run

__all__ = [
    "Ability",
    "Ending",
    "Env",
    "Episode",
    "InfrastructureError",
    "Policy",
    "PolicyWrapper",
    "Recipe",
    "Reply",
    "Run",
    "Score",
    "Step",
    "Tool",
    "ToolCall",
    "ToolEnv",
    "Transition",
    "UserError",
    "load_recipe",
    "require",
    "train",
]


def train(recipe: Recipe, out: str | Path) -> Run:
    """Evaluate, train and evaluate again, in the folder `out`. The same call again resumes."""
    from apprentice import launch

    return launch.train(recipe, Path(out))
