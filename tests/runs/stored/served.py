"""An agent that has learned to ask, with a memory. It has been served."""

from apprentice import Recipe, ToolEnv
from apprentice.rewards import exact_match


def tasks(*things):
    return [{"question": thing, "answer": f"{len(thing)}", "lesson": "ok"} for thing in things]


recipe = Recipe(
    model="./model",
    env=lambda task: ToolEnv(task["question"], outcome=lambda a: exact_match(a, task["answer"])),
    demonstrator=lambda task: [task["answer"]],
    tasks=tasks("red", "green", "blue", "black", "white", "red hat", "blue coat", "green shoe"),
    eval_tasks=tasks("hat", "coat", "shoe"),
    expert="dataset",
    advice_cost=0.1,
    memory=True,
    memory_encoder="./encoder",
    imitation_epochs=400,
    imitation_learning_rate=0.02,
    updates=1,
    tasks_per_update=2,
    group_size=2,
    max_turn_tokens=24,
    lora_rank=0,
    device="cpu",
)
