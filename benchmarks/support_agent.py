"""A shop's support agent: a long policy and 15 tools for all tasks, and six turns an episode."""

import json
import random
from dataclasses import replace
from itertools import product

from apprentice import Recipe, Tool, ToolCall, ToolEnv

TURNS = 6
THINGS = "order", "refund", "delivery", "account", "voucher"
ACTIONS = {"find": "Look up", "change": "Change a field of", "close": "Close"}
GOODS = (
    "shoes coats lamps chairs books phones kettles tents clocks rugs toys paints hats cups".split()
)
CASES = "arrived damaged", "never arrived", "were the wrong size", "are no longer wanted"


def policy():
    numbers = random.Random(0)
    return "You work in a shop's support team. Follow these rules.\n" + "\n".join(
        f"If {goods} {case} and the customer writes within {numbers.randrange(7, 90)} days, "
        f"confirm the order's number, and refund up to {numbers.randrange(20, 500)} euros."
        for goods, case in product(GOODS, CASES)
    )


def tool(action, thing):
    def call(number, **_):
        record = {thing: number, "goods": random.choice(GOODS), "euros": random.randrange(500)}
        return json.dumps(record | {"status": random.choice(["open", "sent", "closed"])})

    fields = {
        "number": f"The {thing}'s number, exactly as the customer gave it.",
        "reason": "Why this is needed, in one sentence, for the shop's records.",
        "note": "Anything else that the next member of staff should know.",
    }
    properties = {name: {"type": "string", "description": text} for name, text in fields.items()}
    schema = {"type": "object", "properties": properties, "required": ["number"]}
    description = f"{ACTIONS[action]} a customer's {thing}, and return its record."
    return Tool(call, f"{action}_{thing}", description, parameters=schema)


class Support(ToolEnv):
    """Each reply but the last is taken as a call, so an untrained model can play."""

    turns = 0

    def __init__(self, task):
        tools = [tool(*pair) for pair in product(ACTIONS, THINGS)]
        super().__init__(task["message"], tools, system=policy(), outcome=lambda _: random.random())

    async def step(self, reply):
        self.turns += 1
        call = ToolCall(f"find_{random.choice(THINGS)}", {"number": str(random.randrange(10**5))})
        return await super().step(replace(reply, calls=[call] * (self.turns < TURNS)))


def support_agent(model):
    tasks = [
        {"message": f"Hello, the {goods} of my order {7310 + number} {case}. What can you do?"}
        for number, (goods, case) in enumerate(zip(GOODS, CASES, strict=False))
    ]
    return Recipe(
        model=model,
        env=Support,
        tasks=tasks,
        eval_tasks=tasks,
        tasks_per_update=4,
        group_size=8,
        max_turns=TURNS,
        max_turn_tokens=16,
        device="cpu",
    )
