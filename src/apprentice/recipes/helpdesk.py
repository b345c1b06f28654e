"""Learn to ask an expert only what is not yet in memory. Needs no data file.

Each office has its own random facts, and its questions recur in other words. No fact can be
guessed or learned, so the only way to beat always asking is to remember.
"""

import random
from typing import Any

from apprentice import Recipe, ToolEnv
from apprentice.rewards import exact_match

THINGS = "printer projector ladder kettle scanner toolbox camera whiteboard shredder fan".split()
WORDINGS = {
    "place": ["Where is the {} kept?", "Where can I find the {}?", "Which room has the {}?"],
    "keeper": [
        "Who looks after the {}?",
        "Who is in charge of the {}?",
        "Who do I ask about the {}?",
    ],
}
ANSWERS = {
    "place": "basement kitchen lobby attic garage library studio workshop".split(),
    "keeper": "Anna Ben Clara David Emma Frank Grace Henry".split(),
}
NEW_ANSWERS = {
    "place": "atrium,cellar,desk 31,foyer,laundry room,loading dock,north tower,vault".split(","),
    "keeper": "Anneliese,Farouk,Hui Min,Kwame,Leopold,Ms Adeyemi,Saoirse,Tariq".split(","),
}
"""For the held-out offices. Training never sees these words, so they can only be copied."""


def make_stream(
    office: str, length: int = 20, answers: dict[str, list[str]] = ANSWERS
) -> list[dict[str, Any]]:
    rng = random.Random(office)
    facts = [
        (thing, wordings, rng.choice(answers[kind]))
        for thing in rng.sample(THINGS, 4)
        for kind, wordings in WORDINGS.items()
    ]
    tasks = []
    for number, (thing, wordings, answer) in enumerate(rng.choices(facts, k=length)):
        place = {"id": f"{office}-{number}", "office": office}
        tasks.append(place | {"question": rng.choice(wordings).format(thing), "answer": answer})
    return tasks


def env(task: dict[str, Any]) -> ToolEnv:
    return ToolEnv(task["question"], outcome=lambda answer: exact_match(answer, task["answer"]))


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    env=env,
    tasks=[task for number in range(200) for task in make_stream(f"train-{number}")],
    eval_tasks=[
        task for number in range(12) for task in make_stream(f"test-{number}", 20, NEW_ANSWERS)
    ],
    expert="dataset",
    memory=True,
    stream_field="office",
    memory_entries=3,
    reflection=False,  # one fact says nothing about another
    demonstrator=lambda task: [task["answer"]],
    imitation_examples=1000,
    imitation_batch_size=4,
    imitation_learning_rate=1e-3,
    updates=10,
    tasks_per_update=8,
    group_size=4,
    max_turn_tokens=16,
)
