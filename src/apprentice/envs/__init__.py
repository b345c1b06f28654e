"""Ready environments, and parts for your own."""

from apprentice.envs.browser import Browser, Page
from apprentice.envs.dialogue import DialogueEnv, ModelUser, User
from apprentice.envs.games import play_game
from apprentice.envs.gym import GymEnv
from apprentice.envs.pool import Pool
from apprentice.envs.world_model import WorldModel, transition_prompt

__all__ = [
    "Browser",
    "DialogueEnv",
    "GymEnv",
    "ModelUser",
    "Page",
    "Pool",
    "User",
    "WorldModel",
    "play_game",
    "transition_prompt",
]
