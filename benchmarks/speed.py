"""Time one update on a CPU, beside TRL and plain Transformers, and against the floor."""

import argparse
import random
from dataclasses import replace
from functools import partial
from itertools import islice

from common import MODEL, machine
from comparison import PEERS, Workload, compare
from support_agent import support_agent

from apprentice import Recipe, ToolCall, ToolEnv
from apprentice.recipes import multihop, quickstart


def one_turn(model, source, prompts=4, samples=8):
    """HotpotQA's gold paragraphs and question, and replies of 24 tokens."""

    def env(task):
        gold = "\n".join(": ".join(task["paragraphs"][number]) for number in task["evidence"])
        return ToolEnv(f"{gold}\n\nQuestion: {task['question']}", outcome=lambda _: random.random())

    tasks = list(islice(multihop.read_questions(source), prompts))
    return Recipe(
        model=model,
        env=env,
        tasks=tasks,
        eval_tasks=tasks,
        algorithm="grpo" if samples > 1 else "reinforce++",
        tasks_per_update=prompts,
        group_size=samples,
        max_turn_tokens=24,
        device="cpu",
    )


def short_agent(model):
    return quickstart.recipe.with_settings(model=model, device="cpu")


class ThreeSearches(multihop.QuestionEnv):
    """Each of the first three replies is taken as a query, so an untrained model can play."""

    searches = 0

    async def step(self, reply):
        self.searches += 1
        calls = [ToolCall("search", {"query": reply.text})] if self.searches <= 3 else []
        return replace(await super().step(replace(reply, calls=calls)), outcome=random.random())


class LongAgent(multihop.Multihop):
    def prepare(self, splits):
        env = super().prepare(splits).env
        return self.with_settings(env=partial(ThreeSearches, *env.args))


def long_agent(model, source):
    tasks = list(islice(multihop.read_questions(source), 1000))
    return LongAgent(
        model=model,
        tasks=tasks,
        eval_tasks=tasks[:1],
        tasks_per_update=4,
        group_size=6,
        max_turns=4,
        max_turn_tokens=16,
        device="cpu",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", default="hf:hotpotqa/hotpot_qa:distractor:validation")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", default="", help="Only the workloads whose name has this text.")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    given = options.model, options.tasks
    workloads = [
        Workload("One turn", partial(one_turn, *given), trl=((1, False), (4, False), (1, True))),
        Workload("Short agent", partial(short_agent, options.model), scales=True),
        Workload("Long agent", partial(long_agent, *given), warm_up=1),
        Workload("Nothing shared", partial(one_turn, *given, prompts=8, samples=1), warm_up=6),
        Workload("Support agent", partial(support_agent, options.model), warm_up=1, plain_share=4),
    ]
    print(machine())
    chosen = [replace(one, dtype=options.dtype) for one in workloads if options.only in one.name]
    compare(chosen, options.peers)
