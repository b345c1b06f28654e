"""The pictures in a run folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from apprentice.core.files import atomically
from apprentice.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BASELINE_STYLES = {"always_ask": "--", "never_ask": ":"}


@contextmanager
def picture(file: Path, xlabel: str, ylabel: str) -> Iterator[Axes]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    yield axes
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    with atomically(file) as partial:
        figure.savefig(partial, format="png")


def plot_learning_curve(run: Run) -> None:
    from matplotlib.ticker import MaxNLocator

    metrics, summary = run.metrics, run.summary
    rows = [{"update": 0, "validation": summary["before"].get("validation")}, *metrics]
    places, ends = [0, len(metrics)], [summary["before"], summary["after"]]
    below = [max(0, end["outcome"] - end["low"]) if end["low"] is not None else 0 for end in ends]
    above = [max(0, end["high"] - end["outcome"]) if end["low"] is not None else 0 for end in ends]
    with picture(run.plot_file, "update", "mean per episode") as axes:
        for key, label, style in (
            ("reward", "training reward", {"color": "0.7", "linewidth": 1}),
            ("outcome", "training outcome", {"color": "tab:blue"}),
            ("validation", "validation outcome", {"color": "tab:green", "marker": "s"}),
        ):
            if points := [(row["update"], row[key]) for row in rows if row.get(key) is not None]:
                axes.plot(*zip(*points, strict=True), label=label, **style)
        means, label = [end["outcome"] for end in ends], "held-out outcome, 95% interval"
        axes.errorbar(
            places, means, [below, above], fmt="o", capsize=4, color="tab:orange", label=label
        )
        for name, score in summary["after"].get("baselines", {}).items():
            if (level := score["outcome"]) is not None:
                dashes, label = BASELINE_STYLES.get(name, "-."), name.replace("_", " ")
                axes.plot(places, [level] * 2, dashes, color="0.4", label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
