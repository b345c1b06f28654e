"""Walk up to an object in BabyAI, a Gymnasium environment. Needs no data file.

Steps that face the same state share their credit, as in GiGPO.
"""

import re
from collections.abc import Generator
from typing import Any

from apprentice import Recipe, require
from apprentice.envs import GymEnv

gymnasium, minigrid = require("gymnasium", "gridworld"), require("minigrid", "gridworld")

ACTIONS = {"left": 0, "right": 1, "forward": 2}
INSTRUCTIONS = "You are told where a goal is. Walk up to it and face it."


def room(size: int = 8) -> Any:
    return gymnasium.make("BabyAI-GoToObj-v0", room_size=size, disable_env_checker=True)


def describe(world: Any) -> str:
    """The object, as seen from the agent."""
    level = world.unwrapped
    offset = [a - b for a, b in zip(level.instrs.desc.obj_poss[0], level.agent_pos, strict=True)]
    ahead, right = level.dir_vec @ offset, level.right_vec @ offset
    parts = [(ahead, "ahead", "behind"), (right, "right", "left")]
    return ", ".join(f"{abs(n)} {plus if n > 0 else minus}" for n, plus, minus in parts if n)


def env(task: dict[str, Any]) -> GymEnv:
    world = room()
    return GymEnv(world, task["seed"], INSTRUCTIONS, lambda _: describe(world), ACTIONS)


def best_action(state: str) -> str:
    side = re.search("left|right", state)
    return "forward" if "ahead" in state else side[0] if side else "left"


def demonstrator(task: dict[str, Any], messages: list[dict[str, Any]]) -> Generator[str, Any, None]:
    while True:
        messages = yield best_action(messages[-1]["content"])


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    env=env,
    tasks=[{"seed": seed} for seed in range(2000)],
    eval_tasks=[{"seed": seed} for seed in range(10_000, 10_200)],
    demonstrator=demonstrator,
    imitation_examples=4,
    imitation_batch_size=1,
    imitation_learning_rate=1e-3,
    updates=15,
    tasks_per_update=6,
    group_size=6,
    gamma=0.9,
    learning_rate=2e-4,
    max_turns=12,
    max_turn_tokens=3,
)
