"""A writer and an editor, each with an adapter."""

from statistics import fmean

from apprentice import Recipe, Score


async def agent(policy, task):
    draft = await policy.act([{"role": "user", "content": task["question"]}])
    edit = await policy.act([{"role": "user", "content": "Edit."}], role="editor")
    written, edited = (1 - fmean(reply.step.action_ids) / 259 for reply in (draft, edit))
    return Score((written + edited) / 2, roles={"agent": written, "editor": edited})


recipe = Recipe(
    model="./model",
    agent=agent,
    tasks=[{"id": word, "question": f"Say {word}."} for word in "abcd"],
    eval_tasks=[{"id": word, "question": f"Say {word}."} for word in "efgh"],
    role_adapters=["editor"],
    updates=3,
    tasks_per_update=2,
    group_size=6,
    max_turn_tokens=6,
    lora_rank=1,
    learning_rate=0.6,
    device="cpu",
)
