"""The pictures of a run that has an expert."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from apprentice.runs.plot import BASELINE_STYLES, picture
from apprentice.runs.run import Run
from apprentice.tasks import Task

_STRETCHES = 10


def plot_advice_rate(run: Run, streams: Iterable[Sequence[Task]]) -> None:
    positions = {task.id: place for stream in streams for place, task in enumerate(stream)}
    width = max(positions.values()) // _STRETCHES + 1
    with picture(run.advice_plot_file, "place in the held-out stream", "advice rate") as axes:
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


def plot_cost_curve(run: Run, points: Sequence[Mapping[str, Any]]) -> None:
    """Each has a `cost`, an `outcome` and an `advice_rate`, and may have an interval."""
    column: dict[str, list[Any]] = {
        name: [point.get(name) for point in points] for name in points[0]
    }
    with picture(run.cost_plot_file, "cost of advice", "mean per task") as axes:
        axes.plot(costs := column["cost"], column["outcome"], marker="o", label="score")
        if None not in column.get("low", [None]):
            axes.fill_between(costs, column["low"], column["high"], alpha=0.2)
        axes.plot(costs, column["advice_rate"], marker="s", label="advice rate")
        for name, style in BASELINE_STYLES.items():
            if None not in column[name]:
                axes.plot(costs, column[name], style, color="0.4", label=name.replace("_", " "))


def plot_reliability(run: Run, bins: Sequence[Mapping[str, float]], error: float) -> None:
    confidences, outcomes, counts = ([b[k] for b in bins] for k in ("confidence", "outcome", "n"))
    with picture(run.reliability_plot_file, "confidence", "mean outcome of those drafts") as axes:
        axes.axline((0, 0), (1, 1), linestyle="--", color="0.4", label="perfect calibration")
        axes.plot(confidences, outcomes, label=f"held-out drafts, off by {error:.3f} on average")
        axes.scatter(confidences, outcomes, [10 + 400 * count / sum(counts) for count in counts])
