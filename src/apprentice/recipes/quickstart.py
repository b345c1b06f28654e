"""Answer questions about a company directory, with one lookup or two. Needs no data file.

The demonstrations teach only how to call the tool: whether they look up the boss is a coin flip.
Reinforcement learning has to find out when a second lookup is needed. Every task has a directory
of its own, so nothing can be memorised.
"""

import random
from collections.abc import Iterator
from typing import Any

from apprentice import Recipe, ToolCall, ToolEnv
from apprentice.rewards import exact_match

NAMES = """Anna Ben Clara David Emma Frank Grace Henry Irene Jack Kate Leo Maria Nick Olivia Paul
Rose Sam Tina Victor Wendy Adam Laura Mark Nina Oscar Peter Ruth Simon Tom""".split()
FACTS = {
    "city": "Paris Rome Berlin Madrid Vienna Dublin London Boston Tokyo Sydney Cairo".split(),
    "team": "sales design finance legal research support marketing security".split(),
}
QUESTIONS = {"city": "Where does {} live?", "team": "Which team is {} in?"}


def make_task(name: str) -> dict[str, Any]:
    rng = random.Random(name)
    people = rng.sample(NAMES, 6)
    # No two people share a value, so the wrong record never gives the right answer.
    values = {fact: rng.sample(options, len(people)) for fact, options in FACTS.items()}
    records = {
        person: {"boss": people[(i + 1) % len(people)]} | {f: values[f][i] for f in FACTS}
        for i, person in enumerate(people)
    }
    person, boss, fact = people[0], people[1], rng.choice(list(FACTS))
    if rng.random() < 0.5:
        subject, lookups = person, [[person, fact]]
    else:
        subject, lookups = f"{person}'s boss", [[person, "boss"], [boss, fact]]
    return {
        "id": name,
        "question": QUESTIONS[fact].format(subject),
        "answer": records[lookups[-1][0]][fact],
        "person": person,
        "fact": fact,
        "lookups": lookups,
        "records": records,
    }


def env(task: dict[str, Any]) -> ToolEnv:
    def lookup(name: str, field: str) -> str:
        """Read a person's boss, city or team."""
        if name not in task["records"]:
            return "no such person"
        return str(task["records"][name].get(field, "no such field"))

    def is_useful(call: ToolCall) -> bool:
        return [call.arguments["name"], call.arguments["field"]] in task["lookups"]

    return ToolEnv(
        task["question"],
        tools=[lookup],
        outcome=lambda answer: exact_match(answer, task["answer"]),
        process=lambda call, result: 0.2 if is_useful(call) else 0.0,
    )


def demonstrator(task: dict[str, Any]) -> Iterator[ToolCall | str]:
    person = task["person"]
    if random.Random(f"coin {task['id']}").random() < 0.5:
        yield ToolCall("lookup", {"name": person, "field": "boss"})
        person = task["records"][person]["boss"]
    yield ToolCall("lookup", {"name": person, "field": task["fact"]})
    yield task["records"][person][task["fact"]]


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    env=env,
    tasks=[make_task(f"train-{number}") for number in range(2000)],
    eval_tasks=[make_task(f"eval-{number}") for number in range(200)],
    demonstrator=demonstrator,
    task_from_question=lambda question: {"records": make_task("served")["records"]},
    imitation_examples=128,
    imitation_batch_size=4,
    imitation_learning_rate=1e-3,
    updates=60,
    temperature=0.7,
    tasks_per_update=8,
    group_size=8,
    learning_rate=2e-4,
    max_turns=4,
    max_turn_tokens=24,
)
