"""Write and repair Python functions (MBPP), with feedback from one test and a grade from all.

The other tests are never shown, and no expected value enters the sandbox.
"""

import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

from apprentice import Env, Recipe, Reply, Score, Transition, UserError
from apprentice.rewards import Case, code_in, failures
from apprentice.tasks import read_records
from apprentice.tools import Sandbox

sandbox = cache(Sandbox)


def read_problems(source: str) -> Iterator[dict[str, Any]]:
    left_out = 0
    for number, record in enumerate(read_records(source), 1):
        if missing := {"task_id", "text", "code", "test_list"} - record.keys():
            raise UserError(f"{source}, record {number}, is no MBPP problem: it lacks {missing}.")
        try:
            tests = [test for test in record["test_list"] if Case.parse(test)]
        except ValueError:
            tests = []
        if len(tests) < 2 or record.get("test_setup_code"):
            left_out += 1
            continue
        code = record["code"].replace("\r\n", "\n")
        yield {"id": record["task_id"], "question": record["text"], "tests": tests, "code": code}
    if left_out:
        logging.warning(
            "%s: %d problems' tests do not compare plain data, and are left out.", source, left_out
        )


class Repair(Env):
    limits_are_part_of_task = True

    def __init__(self, task: dict[str, Any]):
        self.sandbox, self.tests = sandbox(seconds=2), task["tests"]
        request = f"{task['question']} Reply with the code only.\n{self.tests[0]}"
        self.messages = [{"role": "user", "content": request}]

    def reset(self) -> list[dict[str, Any]]:
        return self.messages

    def step(self, reply: Reply) -> Transition:
        code = code_in(reply.text)
        if faults := failures(self.sandbox, code, self.tests[:1]):
            feedback = {"role": "user", "content": f"{faults[0]}. Fix it."}
            self.messages = [*self.messages, reply.message, feedback]
            return Transition(self.messages, {"retry": -0.05}, outcome=Score(0, {"shown_test": 0}))
        passes = not failures(self.sandbox, code, self.tests[1:])
        # Hard-coding the test that was shown must do worse than honest tries that fail.
        rewards = {} if passes else {"overfitted": -0.5}
        return Transition([], rewards, terminated=True, outcome=Score(passes, {"shown_test": 1}))


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks="hf:google-research-datasets/mbpp:full:train",
    eval_tasks="hf:google-research-datasets/mbpp:full:test",
    reader=read_problems,
    env=Repair,
    eval_limit=60,
    demonstrator=lambda task: [f"```python\n{task['code']}\n```"],
    imitation_examples=0,  # the model writes code as it is
    updates=3,
    tasks_per_update=6,
    group_size=4,
    temperature=0.6,
    max_turns=2,
    max_turn_tokens=80,
)
