"""The pictures in a run folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from apprentice.core.files import atomically
from apprentice.runs.run import Run
from apprentice.tasks import Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRETCHES = 10


@contextmanager
def _picture(file: Path, xlabel: str, ylabel: str) -> Iterator[Axes]:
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
    with _picture(run.plot_file, "update", "mean per episode") as axes:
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
        _draw_baselines(axes, places, [summary["after"]] * 2)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_advice_rate(run: Run, streams: Iterable[Sequence[Task]]) -> None:
    positions = {task.id: place for stream in streams for place, task in enumerate(stream)}
    width = max(positions.values()) // _STRETCHES + 1
    with _picture(run.advice_plot_file, "place in the held-out stream", "advice rate") as axes:
        for stage in ("before", "after"):
            stretches: dict[int, list[tuple[int, bool]]] = {}
            for episode in run.evaluation(stage):
                if episode.outcome is not None:
                    place = positions[episode.task_id]
                    point = (place + 1, bool(episode.consultations))
                    stretches.setdefault(place // width, []).append(point)
            means = sorted(tuple(map(fmean, zip(*s, strict=True))) for s in stretches.values())
            axes.plot(*zip(*means, strict=True), marker="o", label=f"{stage} RL")
        axes.set_ylim(-0.02, 1.02)


def plot_cost_curve(run: Run, scores: Sequence[dict[str, Any]]) -> None:
    costs = [score["cost"] for score in scores]
    with _picture(run.cost_plot_file, "cost of advice", "mean per task") as axes:
        axes.plot(costs, [score["outcome"] for score in scores], marker="o", label="score")
        if all(score["low"] is not None for score in scores):
            low, high = ([score[end] for score in scores] for end in ("low", "high"))
            axes.fill_between(costs, low, high, alpha=0.2)
        rates = [score["metrics"]["advice_rate"]["outcome"] for score in scores]
        axes.plot(costs, rates, marker="s", label="advice rate")
        _draw_baselines(axes, costs, scores)


def _draw_baselines(axes: Axes, places: Sequence[float], scores: Sequence[dict[str, Any]]) -> None:
    for name, style in (("always_ask", "--"), ("never_ask", ":")):
        if scores[0].get("baselines", {}).get(name, {}).get("outcome") is not None:
            values = [score["baselines"][name]["outcome"] for score in scores]
            axes.plot(places, values, style, color="0.4", label=name.replace("_", " "))
