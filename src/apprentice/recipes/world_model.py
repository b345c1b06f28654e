"""Predict what an action leads to in `gridworld`, as in RLVR-World. Needs no data file.

The held-out transitions are ones that training never shows. `imagined` puts the result in the
real environment's place.
"""

import random
from typing import Any

from apprentice import Recipe, ToolEnv
from apprentice.envs import GymEnv, WorldModel, transition_prompt
from apprentice.recipes import gridworld

ARRIVED = "1 ahead"


def transitions(walks: int = 400) -> list[dict[str, Any]]:
    """From random walks. A state does not say where the walls are, so bumps are left out."""
    found, world, chance = {}, gridworld.room(10), random.Random(0)
    for seed in range(walks):
        world.reset(seed=seed)
        for action in chance.choices(list(gridworld.ACTIONS), k=8):
            state = gridworld.describe(world)
            world.step(gridworld.ACTIONS[action])
            if (after := gridworld.describe(world)) != state:
                found[state, action] = {"state": state, "action": action, "answer": after}
    return list(found.values())


def env(task: dict[str, Any]) -> ToolEnv:
    prompt = transition_prompt(task["state"], task["action"])
    return ToolEnv(prompt, outcome=lambda answer: answer == task["answer"])


def imagined(model: str, task: dict[str, Any]) -> GymEnv:
    """A `gridworld` task in which `model` says what happens. Use `env=partial(imagined, model)`."""
    start = gridworld.env(task).reset()[-1]["content"]
    world = WorldModel(model, start, lambda state: (float(state == ARRIVED), state == ARRIVED))
    return GymEnv(world, 0, gridworld.INSTRUCTIONS, str, {name: name for name in gridworld.ACTIONS})


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    env=env,
    tasks=transitions(),
    eval_share=0.33,
    demonstrator=lambda task: [task["answer"]],
    imitation_examples=96,
    imitation_batch_size=4,
    imitation_learning_rate=1e-3,
    updates=25,
    tasks_per_update=12,
    group_size=8,
    learning_rate=2e-4,
    max_turn_tokens=24,
)
