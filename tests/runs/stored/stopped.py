"""LoRA, with tasks that the run splits itself. It was stopped after two of its four updates."""

from apprentice import Recipe, ToolEnv


def env(task):
    return ToolEnv(task["question"], outcome=lambda answer: sum(map(str.isalpha, answer)) / 6)


recipe = Recipe(
    model="./model",
    env=env,
    tasks=[{"question": f"Say {word}."} for word in "abcdefghijklmnopqrst"],
    eval_share=0.2,
    eval_every=2,
    validation_share=0.2,
    updates=4,
    tasks_per_update=2,
    group_size=4,
    max_turn_tokens=6,
    lora_rank=1,
    learning_rate=0.3,
    seed=3,
    device="cpu",
)
