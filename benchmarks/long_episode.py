"""Time and memory of one update on episodes of 3 and of 30 steps that only append.

Memory is what the forward pass keeps for the backward pass.
"""

import random

from common import MODEL, in_fresh_process, loop_for, machine
from torch.autograd.graph import saved_tensors_hooks

from apprentice import Env, Recipe, Transition
from apprentice.tasks import Task


class Appending(Env):
    def __init__(self, task):
        self.left = task["steps"]
        self.messages = [{"role": "system", "content": "Go."}, {"role": "user", "content": "Go."}]

    def reset(self):
        return self.messages

    def step(self, reply):
        self.left -= 1
        seen = {"role": "user", "content": f"You see door {random.randrange(1000, 10_000)}."}
        self.messages = [*self.messages, reply.message, seen]
        return Transition(self.messages, terminated=not self.left, outcome=random.random())


def measure(steps):
    recipe = Recipe(
        model=MODEL,
        env=Appending,
        tasks=[{}, {}],
        tasks_per_update=1,
        group_size=2,
        max_turns=steps,
        max_turn_tokens=8,
        batch_tokens=8192,  # one tree, so that the memory budget hides nothing
        device="cpu",
    )
    with loop_for(recipe) as loop:
        loop.stage.source.order = iter([Task(0, {"steps": 1}), Task(1, {"steps": steps})])
        loop.update()
        # The process's peak would hide a short episode behind what loading and sampling took.
        weights = {p.untyped_storage().data_ptr() for p in loop.student.model.network.parameters()}
        kept = {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with saved_tensors_hooks(note, lambda tensor: tensor):
            metrics, _ = loop.update()
        return metrics, sum(size for place, size in kept.items() if place not in weights) / 1e9


if __name__ == "__main__":
    print(f"{machine()}\n")
    print("| Steps | Flat tokens | Distinct tokens | Seconds | Kept GB | ms a token | MB a token |")
    print("|---|---|---|---|---|---|---|")
    for steps in (3, 30):
        metrics, memory = in_fresh_process(measure, steps)
        tokens, seconds = metrics["tokens_computed"], metrics["seconds"]
        print(
            f"| {steps} | {metrics['tokens_flat']} | {tokens} | {seconds:.1f} | {memory:.2f} "
            f"| {seconds / tokens * 1e3:.1f} | {memory / tokens * 1e3:.1f} |"
        )
