"""Solve GSM8K problems with Python in a sandbox, graded by math-verify."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from apprentice import Recipe, ToolCall, ToolEnv, UserError, require
from apprentice.rewards import math_match
from apprentice.tasks import read_records
from apprentice.tools import Sandbox

require("math_verify", "math")
sandbox = cache(Sandbox)


def read_problems(source: str) -> Iterator[dict[str, Any]]:
    for number, record in enumerate(read_records(source), 1):
        if not {"question", "answer"} <= record.keys():
            raise UserError(f"{source}, record {number}, needs a question and an answer.")
        worked, _, answer = str(record["answer"]).rpartition("####")
        sums = re.findall(r"<<([^=>]+)=([^>]+)>>", worked)
        answer = answer.strip().replace(",", "")
        yield {"question": record["question"], "answer": answer, "sums": sums}


def env(task: dict[str, Any]) -> ToolEnv:
    return ToolEnv(
        task["question"],
        [sandbox(seconds=2).python],
        system="Work it out, then reply with the number.",
        outcome=lambda answer: math_match(answer, task["answer"]),
    )


def demonstrator(task: dict[str, Any]) -> Iterator[ToolCall | str]:
    """The worked solution's sums as one expression, in which each result is its own sum."""
    known: dict[str, str] = {}
    code = task["answer"]
    for expression, result in task["sums"]:
        code = re.sub(r"[\d.]+", lambda number: known.get(number[0], number[0]), expression)
        known[result] = f"({code})"
    yield ToolCall("python", {"code": code})
    yield task["answer"]


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks="hf:openai/gsm8k:main:train",
    eval_tasks="hf:openai/gsm8k:main:test",
    reader=read_problems,
    env=env,
    eval_limit=100,
    demonstrator=demonstrator,
    imitation_examples=64,
    imitation_batch_size=4,
    imitation_learning_rate=1e-3,
    updates=6,
    tasks_per_update=6,
    group_size=6,
    temperature=0.7,
    max_turns=3,
    max_turn_tokens=64,
)
