"""The learning curve, as a picture in the run folder."""

from __future__ import annotations

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from apprentice.runs.files import atomically
from apprentice.runs.run import Run


def plot_learning_curve(run: Run) -> None:
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    metrics, summary = run.metrics, run.summary
    for key, label, style in (
        ("reward", "training reward", {"color": "0.7", "linewidth": 1}),
        ("outcome", "training outcome", {"color": "tab:blue"}),
        ("validation", "validation outcome", {"color": "tab:green", "marker": "s"}),
    ):
        if points := [(row["update"], row[key]) for row in metrics if row.get(key) is not None]:
            axes.plot(*zip(*points, strict=True), label=label, **style)
    ends = [summary["before"], summary["after"]]
    axes.errorbar(
        [0, len(metrics)],
        [end["outcome"] for end in ends],
        [
            [max(0, end["outcome"] - end["low"]) if end["low"] is not None else 0 for end in ends],
            [max(0, end["high"] - end["outcome"]) if end["low"] is not None else 0 for end in ends],
        ],
        fmt="o",
        capsize=4,
        color="tab:orange",
        label="held-out outcome, 95% interval",
    )
    axes.set(xlabel="update", ylabel="mean per episode")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    with atomically(run.plot_file) as partial:
        figure.savefig(partial, format="png")
