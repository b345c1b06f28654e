"""Find out what a simulated customer wants, and do it in a SQLite shop. Needs no data file.

The customer follows rules unless you name a model to play them: `--set customer=openai:NAME`.
"""

import random
import re
import sqlite3
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from apprentice import Recipe, ToolCall
from apprentice.envs import DialogueEnv, ModelUser, User
from apprentice.tasks import Splits

WISHES = {
    "cancelled": [
        "I no longer need it.",
        "Please stop it.",
        "I ordered it by mistake.",
        "Call it off.",
    ],
    "refunded": [
        "It arrived broken.",
        "I want my money back.",
        "It does not work.",
        "Pay me back.",
    ],
    "express": ["I need it sooner.", "Can you hurry?", "It must be here tomorrow.", "Speed it up."],
}
PERSONAS = {
    # What they say unasked, and the replies that they will sit through.
    "forthcoming": (("order", "wish"), 3),
    "hurried": (("wish",), 3),
    "vague": (("order",), 4),
    "shy": ((), 4),
}
QUESTIONS = {"order": "Which order is it?", "wish": "What do you need?"}


def make_task(seed: int) -> dict[str, Any]:
    chance = random.Random(seed)
    orders, status = chance.sample(range(10, 100), 3), chance.choice(list(WISHES))
    wish, persona = chance.choice(WISHES[status]), chance.choice(list(PERSONAS))
    return {"orders": orders, "status": status, "wish": wish, "persona": persona}


class Customer(User):
    def __init__(self, task: dict[str, Any], is_served: Callable[[], bool]):
        self.facts = {"order": f"It is order {task['orders'][0]}.", "wish": task["wish"]}
        self.unasked, self.patience = PERSONAS[task["persona"]]
        self.is_served, self.replies = is_served, 0

    def respond(self, heard: str | None) -> str | None:
        if heard is None:
            return " ".join(["Hello.", *(self.facts[name] for name in self.unasked)])
        self.replies += 1
        if self.is_served() or self.replies == self.patience or "?" not in heard:
            self.satisfaction = self.is_served() * (1 - (self.replies - 1) / self.patience)
            return None
        return str(self.facts["order" if re.search("order|number", heard.lower()) else "wish"])


class Shop(DialogueEnv):
    def __init__(self, customer: str | None, task: dict[str, Any]):
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, status TEXT)")
        self.db.executemany("INSERT INTO orders VALUES (?, 'open')", [[n] for n in task["orders"]])
        self.wanted = dict.fromkeys(task["orders"], "open") | {task["orders"][0]: task["status"]}
        user: User = Customer(task, self.is_served)
        if customer:
            goal = f"have order {task['orders'][0]} marked {task['status']}. {task['wish']}"
            user = ModelUser(customer, f"You are {task['persona']}.", goal)
        super().__init__(user, [self.mark], outcome=self.is_served, unfinished_cost=0.2)

    def mark(self, order: int, status: str) -> str:
        """Mark an open order cancelled, refunded or express."""
        query = "UPDATE orders SET status = ? WHERE id = ? AND status = 'open'"
        is_done = status in WISHES and self.db.execute(query, [status, order]).rowcount
        return "OK" if is_done else "Refused."

    def is_served(self) -> bool:
        return dict(self.db.execute("SELECT id, status FROM orders")) == self.wanted

    def close(self) -> None:
        self.db.close()


def demonstrator(task: dict[str, Any]) -> Iterator[str | ToolCall]:
    yield from (QUESTIONS[name] for name in QUESTIONS if name not in PERSONAS[task["persona"]][0])
    yield ToolCall("mark", {"order": task["orders"][0], "status": task["status"]})
    yield "Done."


class Support(Recipe):
    customer: str | None = None

    def prepare(self, splits: Splits) -> Self:
        return self.with_settings(env=partial(Shop, self.customer))


recipe = Support(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks=[make_task(seed) for seed in range(2000)],
    eval_tasks=[make_task(seed) for seed in range(10_000, 10_150)],
    demonstrator=demonstrator,
    imitation_examples=96,
    imitation_batch_size=4,
    imitation_learning_rate=1e-3,
    updates=20,
    tasks_per_update=10,
    group_size=6,
    learning_rate=5e-5,
    max_turns=5,
    max_turn_tokens=56,
)
