"""The recipe of the stored runs beside it, which released versions wrote."""

from apprentice import Recipe, ToolEnv

recipe = Recipe(
    model="./model",
    env=lambda task: ToolEnv("Go.", outcome=lambda answer: sum(map(str.isalpha, answer)) / 4),
    tasks=[{"id": 1}, {"id": 2}],
    eval_tasks=[{"id": 3}, {"id": 4}],
    algorithm="ppo",
    updates=1,
    tasks_per_update=1,
    group_size=4,
    max_turn_tokens=4,
    lora_rank=1,
    device="cpu",
)
