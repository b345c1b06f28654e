"""Recall from a memory of 100,000 entries, as a share of the time of the episodes that it serves.

All entries are in the one stream and scope that is searched. To build it in seconds, they are the
vectors of 1,000 generated questions, each with noise added.
"""

import time

import numpy as np
from common import machine

from apprentice.advice.advisor import Advisor
from apprentice.advice.memory import Entry, Memory
from apprentice.agents.ability import brief
from apprentice.launch import evaluator_for
from apprentice.recipes import helpdesk

ENTRIES, TASKS = 100_000, 16


def filled(recipe):
    memory, rng = Memory(recipe.memory_encoder), np.random.default_rng(0)
    tasks = recipe.tasks[:1000]
    vectors = memory.vectors([task["question"] for task in tasks])
    for number in range(ENTRIES):
        task = tasks[number % len(tasks)]
        vector = vectors[number % len(tasks)] + rng.normal(0, 0.02, vectors.shape[1])
        entry = Entry(["answer", "lesson"][number % 2], task["question"], task["lesson"])
        memory._write(entry, vector / np.linalg.norm(vector))
    return memory


if __name__ == "__main__":
    recipe = helpdesk.recipe.with_settings(stream_field=None, eval_limit=TASKS, device="cpu")
    splits = recipe.split_tasks()
    print(f"{machine()}\n\n| Tasks at once | Recall, ms a task | Episode, ms | Share |")
    print("|---|---|---|---|")
    with evaluator_for(recipe, splits) as player:
        player.abilities[0].advisor = Advisor(recipe, splits.evaluation, filled(recipe))
        player.backend.sampler.stop_ids = ()  # one reply of 16 tokens, whatever the model would say
        for size in (1, TASKS):
            recall = []

            def batches(size=size, recall=recall):
                for start in range(0, TASKS, size):
                    started = time.perf_counter()
                    briefed = brief(player.abilities, splits.evaluation[start : start + size])
                    recall.append(time.perf_counter() - started)
                    yield briefed

            started = time.perf_counter()
            player.collect(batches(), key=0, attempts=1, temperature=1.0, version=0)
            whole, part = (time.perf_counter() - started) / TASKS, sum(recall) / TASKS
            print(f"| {size} | {part * 1e3:.1f} | {whole * 1e3:.0f} | {part / whole:.1%} |")
