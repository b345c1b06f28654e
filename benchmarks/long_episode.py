"""What an update on episodes of 20 and of 200 steps costs outside the model, and on disk.

Each figure is from a real `train`. The time inside the model's passes is subtracted, so the model
is a tiny random one, with a real tokenizer and chat template. Give another model's name or folder
to use its tokenizer and template.
"""

import random
import sys
import tempfile
import time
from dataclasses import replace
from functools import wraps
from pathlib import Path

import httpx2 as httpx
import torch
import transformers
from common import MODEL, machine, print_table

import apprentice
from apprentice import Env, Recipe, Tool, ToolCall, ToolEnv, Transition
from apprentice.chat.messages import assistant_message
from apprentice.engine.learning import learner
from apprentice.engine.model import Model
from apprentice.server import over_http
from apprentice.training.loop import Loop

PASSES = [
    *((Model, name) for name in ("hidden", "finished", "logprobs")),
    (learner, "action_logprobs"),
    (torch.autograd, "backward"),
]
GROUP, UPDATES = 2, 2
POLICY = " ".join(f"Rule {n}: refund order {n} only with a receipt." for n in range(230))
NUMBER = {"type": "object", "properties": {"door": {"type": "integer", "description": "A door."}}}


def opening(rules="Go."):
    return [{"role": "system", "content": rules}, {"role": "user", "content": "Find the way out."}]


def look(door):
    return f"You see door {door + 1000}."


def seen():
    return {"role": "user", "content": look(random.randrange(9000))}


class Corridor(Env):
    def __init__(self, task):
        self.left, self.messages = task["steps"], opening()

    def reset(self):
        return self.messages

    def step(self, reply):
        self.left -= 1
        self.messages = [*self.messages, reply.message, seen()]
        return Transition(self.messages, terminated=not self.left, outcome=random.random())


class Support(ToolEnv):
    """A long policy and 15 tools. A random model calls none, so each reply is given a call."""

    def __init__(self, task):
        tools = [
            Tool(look, f"look_{n}", "Look behind a door.", parameters=NUMBER) for n in range(15)
        ]
        super().__init__(opening(POLICY), tools, outcome=lambda answer: random.random())
        self.left = task["steps"]

    async def step(self, reply):
        self.left -= 1
        calls = [ToolCall("look_1", {"door": self.left}, f"call{self.left:05d}")] * bool(self.left)
        message = assistant_message(reply.text, calls)
        return await super().step(replace(reply, calls=calls, message=message))


async def agent(policy, task):
    messages = opening()
    for _ in range(task["steps"]):
        messages += [(await policy.act(messages)).message, seen()]
    return random.random()


@over_http
def client(endpoint, task):
    messages, key = opening(), {"Authorization": f"Bearer {endpoint.api_key}"}
    with httpx.Client(base_url=endpoint.base_url, headers=key, verify=False) as http:
        for _ in range(task["steps"]):
            answer = http.post("/chat/completions", json={"messages": messages}).json()
            messages += [answer["choices"][0]["message"], seen()]
    return random.random()


AGENTS = {
    "Env": {"env": Corridor},
    "ToolEnv, long policy": {"env": Support},
    "agent": {"agent": agent},
    "agent over HTTP": {"agent": client},
}


class Clock:
    """The seconds of each update, less those of the model's passes."""

    def __init__(self):
        self.updates, self._inside, self._depth = [], 0.0, 0
        for owner, name in PASSES:
            setattr(owner, name, self._as_pass(getattr(owner, name)))
        Loop.update = self._as_update(Loop.update)

    def _as_pass(self, function):
        @wraps(function)
        def timed(*arguments, **options):
            start, self._depth = time.perf_counter(), self._depth + 1
            try:
                return function(*arguments, **options)
            finally:
                self._depth -= 1
                self._inside += 0 if self._depth else time.perf_counter() - start

        return timed

    def _as_update(self, function):
        def timed(*arguments):
            start, self._inside = time.perf_counter(), 0.0
            result = function(*arguments)
            self.updates.append(time.perf_counter() - start - self._inside)
            return result

        return timed


def save_tiny_model(folder, like):
    (tokenizer := transformers.AutoTokenizer.from_pretrained(like)).save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=32_768, **shape
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def measure(clock, model, steps, **code):
    """Seconds and bytes for one episode, in the quickest update."""
    recipe = Recipe(
        model=model,
        tasks=[{"id": 0, "steps": steps}],
        eval_tasks=[{"id": 1, "steps": 1}],
        algorithm="gigpo",
        updates=UPDATES,
        tasks_per_update=1,
        group_size=GROUP,
        max_turns=steps,
        max_turn_tokens=4,
        batch_tokens=32_768,
        device="cpu",
        **code,
    )
    with tempfile.TemporaryDirectory() as folder:
        run = apprentice.train(recipe, Path(folder) / "run")
        assert all(row["steps"] == GROUP * steps for row in run.metrics)
        return min(clock.updates[-UPDATES:]) / GROUP, run.episodes_file(1).stat().st_size / GROUP


if __name__ == "__main__":
    clock, rows = Clock(), []
    with tempfile.TemporaryDirectory() as model:
        save_tiny_model(model, sys.argv[1] if sys.argv[1:] else MODEL)
        for name, code in AGENTS.items():
            short, long = (measure(clock, model, steps, **code) for steps in (20, 200))
            times = {"ms, 20 steps": f"{short[0] * 1e3:.0f}", "ms, 200": f"{long[0] * 1e3:.0f}"}
            sizes = {"kB, 20 steps": f"{short[1] / 1e3:.0f}", "kB, 200": f"{long[1] / 1e3:.0f}"}
            slower, larger = (f"{b / a:.1f}" for a, b in zip(short, long, strict=True))
            rows.append({"An episode of": name, **times, "Times": slower, **sizes, "times": larger})
    print(machine())
    print_table(rows)
