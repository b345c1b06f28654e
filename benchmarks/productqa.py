"""Score a `productqa` run on the test groups: two costs, the cost curve and the ablations.

The first table plays the first 500 questions of every group, and the second 300 of the first group.
Each part is switched off at evaluation. Results are kept in the run folder, so it can be resumed.
"""

import argparse
from dataclasses import replace
from functools import partial

from common import print_table

from apprentice import Run, launch
from apprentice.advice.policy import NAME, Briefing
from apprentice.agents.ability import with_briefing
from apprentice.evaluation.evaluate import evaluate
from apprentice.evaluation.statistics import summarize
from apprentice.recipes import productqa
from apprentice.runs.episode_files import read_episodes, write_episodes
from apprentice.tasks.streams import by_stream

QUESTIONS, FROM_ONE_GROUP = 500, 300


def played(run, player, recipe, name, tasks, update=None, away=False, **changes):
    file = run.path / "study" / f"{name}.jsonl"
    if not file.exists():
        folder = run.checkpoint() if update is None else run.checkpoint_folder(update)
        recipe = recipe.with_settings(**changes).prepare(None)
        player = replace(player, recipe=recipe, abilities=launch.abilities_of(recipe))
        launch.load_checkpoint(player, folder)
        if away:
            alone = [with_briefing(t, NAME, Briefing(t.data, is_away=True)) for t in tasks]
            episodes = player.collect([alone], key=0, attempts=1, temperature=0, version=0)
        else:
            episodes = evaluate(player, tasks, 0, name)
        write_episodes(file, episodes)
    return list(read_episodes(file))


def row(name, episodes):
    score = summarize(episodes)
    means = {metric: f"{value['outcome']:.3f}" for metric, value in score["metrics"].items()}
    interval = f"{score['outcome']:.3f} ({score['low']:.3f} to {score['high']:.3f})"
    result = {"": name, "Questions": score["n"], "Score": interval, **means}
    print(result, flush=True)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("test_groups")
    options = parser.parse_args()
    run = Run.open(options.run)
    recipe = productqa.recipe.with_settings(
        **run.info["settings"], tasks=options.test_groups, eval_tasks=options.test_groups
    ).with_settings(eval_limit=None)
    splits = recipe.split_tasks()
    streams = [stream[:QUESTIONS] for stream in by_stream(splits.evaluation, "group").values()]
    everything, first = [task for stream in streams for task in stream], streams[0][:FROM_ONE_GROUP]
    with launch.evaluator_for(recipe, splits, run) as player:
        play = partial(played, run, player, recipe)
        whole = {f"Cost {cost}": {"advice_cost": cost} for cost in (0.3, 0.5)}
        whole["Without advice"] = {"away": True}
        print_table([row(name, play(name, everything, **how)) for name, how in whole.items()])
        parts = {f"Cost {cost}": {"advice_cost": cost} for cost in (0.1, 0.2, 0.3, 0.4, 0.5)}
        parts |= {
            "Without memory": {"memory": False},
            "Without reflection": {"reflection": False},
            "Without advice": {"away": True},
            "Without tools": {"sql": False},
            "Without RL": {"update": 0},
        }
        # Streams are independent, so the first table's episodes serve again.
        print_table([row(n, play(n, first, **how)[: len(first)]) for n, how in parts.items()])
