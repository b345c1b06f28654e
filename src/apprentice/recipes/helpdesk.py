"""Learn to ask an expert only what is not yet in memory. Needs no data file.

Each office has its own random facts, and its questions recur in other words. No fact can be
guessed or learned, so the only way to beat always asking is to remember.
"""

import random
from typing import Any

from apprentice import Recipe, ToolEnv
from apprentice.rewards import exact_match

THINGS = "printer projector ladder kettle scanner toolbox camera whiteboard shredder fan".split()
FACTS = {
    "place": (
        ["Where is the {} kept?", "Where can I find the {}?", "Which room has the {}?"],
        "basement kitchen lobby attic garage library studio workshop".split(),
    ),
    "keeper": (
        ["Who looks after the {}?", "Who is in charge of the {}?", "Who do I ask about the {}?"],
        "Anna Ben Clara David Emma Frank Grace Henry".split(),
    ),
}


def make_stream(office: str, length: int = 20) -> list[dict[str, Any]]:
    rng = random.Random(office)
    facts = [
        (thing, wordings, rng.choice(answers))
        for thing in rng.sample(THINGS, 4)
        for wordings, answers in FACTS.values()
    ]
    tasks = []
    for number, (thing, wordings, answer) in enumerate(rng.choices(facts, k=length)):
        question, lesson = rng.choice(wordings).format(thing), f"{thing}: {answer}"
        place = {"id": f"{office}-{number}", "office": office}
        tasks.append(place | {"question": question, "answer": answer, "lesson": lesson})
    return tasks


def env(task: dict[str, Any]) -> ToolEnv:
    return ToolEnv(task["question"], outcome=lambda answer: exact_match(answer, task["answer"]))


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    env=env,
    tasks=[task for number in range(200) for task in make_stream(f"train-{number}")],
    eval_tasks=[task for number in range(12) for task in make_stream(f"eval-{number}")],
    expert="dataset",
    memory=True,
    stream_field="office",
    memory_similarity=0.75,
    demonstrator=lambda task: [task["answer"]],
    imitation_examples=400,
    imitation_batch_size=4,
    imitation_learning_rate=1e-3,
    updates=10,
    tasks_per_update=8,
    group_size=4,
    # Near greedy, as in evaluation. A hotter policy guesses, and so learns to always ask.
    temperature=0.3,
    learning_rate=3e-5,
    max_turns=2,
    max_turn_tokens=16,
)
