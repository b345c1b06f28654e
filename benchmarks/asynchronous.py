"""Episodes a second at several `max_staleness`, when a tool's delay has a long tail."""

import argparse
import asyncio
import random

from common import MODEL, in_fresh_process, loop_for, machine, now, print_table

from apprentice import Recipe


async def agent(policy, task):
    """A reply, a tool, and a reply. Every side waits the same times for the same tasks."""
    messages = [{"role": "user", "content": f"Think of a word for {task['id']}."}]
    first = await policy.act(messages)
    await asyncio.sleep(task["delay"])
    await policy.act([*messages, first.message, {"role": "user", "content": "Result: none."}])
    return random.random()


def rate(model, staleness, updates):
    draw = random.Random(0)
    tasks = [{"id": n, "delay": min(60, draw.lognormvariate(1.1, 1.2))} for n in range(999)]
    recipe = Recipe(
        model=model,
        agent=agent,
        tasks=tasks,
        updates=updates,
        max_staleness=staleness,
        tasks_per_update=4,
        group_size=2,
        max_turn_tokens=4,
    )
    with loop_for(recipe) as loop:
        started = now()
        episodes = sum(len(loop.update()[1]) for _ in range(updates))
        return episodes / (now() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--updates", type=int, default=15)
    options = parser.parse_args()
    rates = {s: in_fresh_process(rate, options.model, s, options.updates) for s in (0, 2, 4)}
    print(machine())
    print_table(
        [
            {"max_staleness": s, "Episodes a second": f"{r:.2f}", "Times": f"{r / rates[0]:.1f}"}
            for s, r in rates.items()
        ]
    )
