"""PPO, with a critic."""

from statistics import fmean

from apprentice import Recipe


async def agent(policy, task):
    reply = await policy.act([{"role": "user", "content": task["question"]}])
    return 1 - fmean(reply.step.action_ids) / 259


recipe = Recipe(
    model="./model",
    agent=agent,
    tasks=[{"id": word, "question": f"Say {word}."} for word in "abcd"],
    eval_tasks=[{"id": word, "question": f"Say {word}."} for word in "efgh"],
    algorithm="ppo",
    updates=3,
    tasks_per_update=2,
    group_size=6,
    max_turn_tokens=6,
    lora_rank=1,
    learning_rate=0.6,
    device="cpu",
)
