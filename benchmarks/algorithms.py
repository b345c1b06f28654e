"""Compare the algorithms on quickstart, with two ablations. The same command again resumes.

For each seed, every variant starts from one imitated policy and draws the same tasks.
"""

import argparse
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

import apprentice
from apprentice import Step
from apprentice.algorithms.advantages import gae, step_rewards
from apprentice.episode import shared_length
from apprentice.recipe.file import parse_overrides
from apprentice.recipes import quickstart
from apprentice.training.objectives import Advantages, PolicyGradient

LAMBDA = 0.95
SIZE = {"updates": 15, "eval_limit": 100}


def without_process_rewards(task):
    env = quickstart.env(task)
    env.process = None
    return env


class FeedbackValuing(Advantages):
    """Also values the environment's tokens, which only the unmasked ablation has a use for."""

    def annotate(self, batch):
        gaps = []
        for episode in batch.episodes:
            for before, step in zip(episode.steps, episode.steps[1:], strict=False):
                kept = shared_length(before.prompt_ids + before.action_ids, step.prompt_ids)
                gaps.append((step, Step(step.prompt_ids[:kept], step.prompt_ids[kept:])))
        for (step, _), values in zip(
            gaps, self.critic.values([gap for _, gap in gaps]), strict=True
        ):
            FEEDBACK_VALUES[id(step)] = values
        return super().annotate(batch)


class Unmasked(PolicyGradient):
    def __init__(self, recipe, updates):
        super().__init__(recipe, updates)
        self.annotators = [FeedbackValuing]


FEEDBACK_VALUES = {}


def unmasked_gae(group, settings):
    """Ordinary GAE over every token, read off afterwards at the sampled ones."""
    result = []
    for episode in group:
        rewards, values, spans = [], [], []
        for step, reward in zip(episode.steps, step_rewards(episode), strict=True):
            values += FEEDBACK_VALUES.pop(id(step), []) + step.values
            rewards += [0.0] * (len(values) - len(rewards) - 1) + [reward]
            spans.append(slice(len(values) - len(step.values), len(values)))
        advantages = gae(rewards, values, settings.gamma, settings.gae_lambda)
        result.append([advantages[span] for span in spans])
    return result


ALGORITHMS = ["gigpo", "grpo", "rloo", "reinforce++", "reinforce++-baseline", "ppo"]
VARIANTS = {name: {"algorithm": name} for name in ALGORITHMS} | {
    "gigpo, no process rewards": {"env": without_process_rewards},
    f"ppo, lambda {LAMBDA}": {"algorithm": "ppo", "gae_lambda": LAMBDA},
    f"ppo, lambda {LAMBDA}, no advantage mask": {
        "algorithm": "ppo",
        "gae_lambda": LAMBDA,
        "advantage": unmasked_gae,
        "objective": Unmasked,
    },
}


def run_all(recipe, seeds, out):
    runs = {name: [] for name in VARIANTS}
    for seed in seeds:
        start = apprentice.train(recipe.with_settings(seed=seed, updates=0), out / f"start-{seed}")
        imitated = recipe.with_settings(seed=seed, start_from=start.path, imitation_examples=0)
        for name, settings in VARIANTS.items():
            folder = out / f"{name.replace(',', '').replace(' ', '-')}-{seed}"
            runs[name].append(apprentice.train(imitated.with_settings(**settings), folder))
    return runs


def table(runs):
    lines = ["| | Start | Trained | Gain, paired | Mean in training |", "|---|---|---|---|---|"]
    for name, seeds in runs.items():
        summaries = [run.summary for run in seeds]
        cells = [
            " / ".join(f"{s[k]['outcome']:.2f}" for s in summaries) for k in ("before", "after")
        ]
        gains = (
            "{outcome:+.2f} ({low:+.2f} to {high:+.2f})".format(**s["gain"]) for s in summaries
        )
        # Most variants end at the ceiling, so this tells how soon they got there.
        means = (f"{fmean(row['outcome'] for row in run.metrics):.2f}" for run in seeds)
        lines.append(f"| {name} | {' | '.join([*cells, ' / '.join(gains), ' / '.join(means)])} |")
    return "\n".join(lines)


def plot(runs, file):
    names = list(runs)
    panels = {
        "Algorithms": ALGORITHMS,
        "Process rewards": [names[0], names[-3]],
        "Advantage mask": names[-2:],
    }
    figure = Figure(figsize=(12, 3.8), dpi=110, layout="constrained")
    for axes, (title, shown) in zip(
        figure.subplots(1, 3, sharey=True), panels.items(), strict=True
    ):
        for name in shown:
            rows = zip(*(run.metrics for run in runs[name]), strict=True)
            means = [fmean(row["outcome"] for row in seeds) for seeds in rows]
            axes.plot(range(1, len(means) + 1), means, label=name)
        axes.set(title=title, xlabel="update", ylim=(0, 1.02))
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small", loc="lower right")
    figure.axes[0].set_ylabel("training outcome, mean over seeds")
    figure.savefig(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/algorithms"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    recipe = quickstart.recipe.with_settings(**SIZE | parse_overrides(options.set))
    runs = run_all(recipe, options.seeds, options.out)
    plot(runs, options.out / "algorithms.png")
    print(f"{table(runs)}\n\nLearning curves: {options.out / 'algorithms.png'}")
