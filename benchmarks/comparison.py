"""Time one update of each workload on every side, each in a process of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import patch

import peers
from breakdown import PARTS, matrix_rate, operations, timed_parts
from common import in_fresh_process, loop_for, now, peak_gb, print_table

from apprentice import Recipe, Step
from apprentice.algorithms.losses import ppo_clip

PEERS = ["stock", "plain", "trl"]
"""The first is Apprentice on the layers and kernels that Transformers has."""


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
    plain_share: int = 1
    """Plain Transformers plays one in so many of the tasks, and its time is multiplied."""
    dtype: str = "float32"


def ours(workload, with_stock):
    # A loss of the recipe's own trains the episodes with zero advantage too, as the peers do.
    recipe = workload.recipe().with_settings(loss=ppo_clip, dtype=workload.dtype)
    with loop_for(recipe) as loop:
        source, student = loop.stage.source, loop.student

        def update(tasks):
            source.recipe = source.recipe.with_settings(tasks_per_update=tasks)
            if not recipe.imitates:  # these repeat the last one's tasks, which would help guesses
                source.last_episodes = []
            source.order = iter(recipe.split_tasks().train * 11)
            with timed_parts(loop) as parts:
                return parts, *loop.update()

        update(workload.warm_up or recipe.tasks_per_update)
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
        if with_stock:
            with patch.object(student.model, "cpu", None):
                stock = update(recipe.tasks_per_update)[0].total()
            sides["Apprentice, on stock layers and kernels"] = stock, peak_gb()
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
    setup = peers.Setup(recipe.model, recipe.device, student.model.dtype, recipe.group_size)
    return sides, facts, played, setup


def compare(workloads, with_peers):
    times, details = [], []
    for workload in workloads:
        sides, facts, played, setup = in_fresh_process(ours, workload, "stock" in with_peers)
        if "plain" in with_peers:
            own = played[: len(played) // workload.plain_share]
            sides |= in_fresh_process(peers.plain, setup, own, workload.plain_share)
        for tuning in workload.trl if "trl" in with_peers else ():
            sides |= in_fresh_process(peers.trl, setup, played, *tuning)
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
