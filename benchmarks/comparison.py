"""Time one update of each workload on every side, each in a process of its own."""

from collections.abc import Callable
from dataclasses import dataclass

import peers
from breakdown import PARTS, matrix_rate, operations, timed_parts
from common import in_fresh_process, loop_for, now, peak_gb, print_table

from apprentice import Recipe, Step
from apprentice.algorithms.losses import ppo_clip


@dataclass(frozen=True)
class Workload:
    name: str
    recipe: Callable[[], Recipe]
    trl: tuple[tuple[int, bool], ...] = ()
    """The micro-batches to time TRL at, each with or without continuous batching."""
    warm_up: int = 0
    """The tasks of the update before the timed one, if fewer will do."""
    scales: bool = False
    """Whether to time ten times the tasks as well."""


def ours(workload):
    # A loss of the recipe's own trains the episodes with zero advantage too, as the peers do.
    recipe = workload.recipe().with_settings(loss=ppo_clip)
    with loop_for(recipe) as loop:
        source, student = loop.stage.source, loop.student

        def update(tasks):
            source.recipe = source.recipe.with_settings(tasks_per_update=tasks)
            with timed_parts(loop) as parts:
                return parts, *loop.update()

        update(workload.warm_up or recipe.tasks_per_update)
        if not recipe.imitates:  # these repeat the warm-up's tasks, which would help our guesses
            source.last_episodes = []
        source.order = iter(recipe.split_tasks().train * 11)
        parts, metrics, episodes = update(recipe.tasks_per_update)
        assert not metrics["unscored"]
        steps = [step for episode in episodes for step in episode.steps]
        memory, (tokens, work) = peak_gb(), operations(student.model, steps)
        rate, seconds = matrix_rate(student.model), parts.total()
        facts = {
            "Episodes": len(episodes),
            "Distinct tokens": tokens,
            **{name: f"{parts[name]:.2f}" for name in PARTS},
            "GFLOP/s": f"{rate / 1e9:.0f}",
            "Floor": f"{work / rate:.2f}",
            "Share of its speed": f"{work / rate / seconds:.0%}",
        }
        sides = {"Apprentice": (seconds, memory)}
        if idle := sum(not any(any(s.advantages) for s in e.steps) for e in episodes):
            student.objective.recipe = student.recipe.with_settings(loss=None)
            started = now()
            student.update(episodes, loop.done)
            skipping = metrics["seconds_sampling"] + now() - started
            sides[f"Apprentice, skipping {idle} with zero advantage"] = skipping, peak_gb()
            student.objective.recipe = student.recipe
        if workload.scales:
            more = update(10 * recipe.tasks_per_update)[0].total()
            sides["Apprentice, ten times the episodes"] = more, peak_gb()
    played = [[Step(s.prompt_ids, s.action_ids) for s in episode.steps] for episode in episodes]
    return sides, facts, played, (recipe.model, recipe.device, recipe.group_size)


def compare(workloads, with_peers=("plain", "trl")):
    times, details = [], []
    for workload in workloads:
        sides, facts, played, (model, device, group_size) = in_fresh_process(ours, workload)
        if "plain" in with_peers:
            sides |= in_fresh_process(peers.plain, model, played, device)
        for tuning in workload.trl if "trl" in with_peers else ():
            sides |= in_fresh_process(peers.trl, model, played, device, group_size, *tuning)
        print(workload.name, sides, facts, flush=True)  # so that a later failure loses nothing
        details.append({"Workload": workload.name, **facts})
        times += [
            {
                "Workload": workload.name,
                "Side": side,
                "Seconds": f"{seconds:.1f}",
                "Times ours": f"{seconds / sides['Apprentice'][0]:.1f}",
                "Peak GB": f"{memory:.1f}",
            }
            for side, (seconds, memory) in sides.items()
        ]
    print_table(times)
    print_table(details)
