"""Score a `productqa` run at five costs, and with each of its parts switched off.

It plays the first 500 questions of every group, each from an empty memory. Episodes are kept in the
run's folder, so that it can be stopped and started again.
"""

import argparse
from dataclasses import replace

from common import print_table

from apprentice import Run, launch
from apprentice.advice.confidence.report import calibration_error, reliability
from apprentice.evaluation.evaluate import calibrate, for_evaluation, played
from apprentice.evaluation.statistics import paired_gain, summarize
from apprentice.recipe.reopening import as_trained
from apprentice.runs.episode_files import read_episodes, write_episodes
from apprentice.tasks.streams import by_stream

QUESTIONS, COST = 500, 0.3


class Study:
    def __init__(self, run, player, splits, folder):
        self.run, self.player, self.splits, self.folder = run, player, splits, folder
        streams = by_stream(splits.evaluation, "group").values()
        self.tasks = [task for stream in streams for task in stream[:QUESTIONS]]

    def play(self, name, **changes):
        """The episodes, and the drafts that they began with. Another memory is calibrated anew."""
        files = [self.folder / f"{name}{kind}.jsonl" for kind in ("", ", drafts")]
        if not files[-1].exists():
            folder = (
                self.run.checkpoint_folder(0) if name == "Without RL" else self.run.checkpoint()
            )
            recipe = self.player.recipe.with_settings(**changes)
            player = replace(self.player, recipe=recipe, abilities=launch.abilities_of(recipe))
            calibrate(
                player, self.splits.validation, update := launch.load_checkpoint(player, folder)
            )
            (own,) = (player := for_evaluation(player, self.tasks)).abilities
            write_episodes(files[0], played(player, self.tasks, update, name))
            write_episodes(files[1], own.drafts(player, self.tasks, update))
        return [list(read_episodes(file)) for file in files]


def figure(score, sign=""):
    return f"{score['outcome']:{sign}.3f} ({score['low']:{sign}.3f} to {score['high']:{sign}.3f})"


def row(name, episodes, drafts):
    score, alone = summarize(episodes), summarize(drafts)["metrics"]
    pairs = [(e.steps[-1].draft.confidence, e.outcome) for e in drafts if e.steps[-1].draft]
    return {
        "": name,
        "Score": figure(score),
        "Advice rate": f"{score['metrics']['advice_rate']['outcome']:.3f}",
        "Calibration error": f"{calibration_error(reliability(pairs)):.3f}",
        **{
            f"Drafts, {key}": f"{value['outcome']:.3f}"
            for key, value in alone.items()
            if "accuracy" in key
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("groups", help="A product group's folder, or a folder of them.")
    parser.add_argument("--costs", type=float, nargs="*", default=[0.1, 0.2, 0.4, 0.5])
    parser.add_argument("--recipe")
    options = parser.parse_args()
    run = Run.open(options.run)
    recipe, splits = as_trained(
        run, {"eval_tasks": options.groups, "eval_limit": None}, options.recipe
    )
    with launch.evaluator_for(recipe, splits, run) as player:
        folder = run.path / "study" / splits.fingerprints()["eval_tasks"] / run.checkpoint().name
        study = Study(run, player.remembering(), splits, folder)
        costs = {c: study.play(f"Cost {c}", advice_cost=c) for c in [COST, *options.costs]}
        parts = {
            "Without memory": study.play("Without memory", memory=False),
            "Without lessons": study.play("Without lessons", reflection=False),
        }
        study.player = player.remembering()  # the weights change
        parts["Without RL"] = study.play("Without RL")
    never, (episodes, drafts) = parts["Without memory"][1], costs[COST]
    print(f"Never asking: {figure(summarize(never))}")
    print_table(
        [
            row(f"Cost {cost}", *own)
            | {"Over never asking": figure(paired_gain(never, own[0]), "+")}
            for cost, own in sorted(costs.items())
        ]
    )
    reasoning = "reasoning_qa/accuracy"
    print_table(
        [
            row(name, *own)
            | {"It adds": figure(paired_gain(own[0], episodes), "+")}
            | {
                "To reasoning drafts": figure(
                    paired_gain(own[1], drafts)["metrics"][reasoning], "+"
                )
            }
            for name, own in parts.items()
        ]
    )
