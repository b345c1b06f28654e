"""Results as the terminal shows them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table

from apprentice.checks.findings import Audit
from apprentice.core.text import plain
from apprentice.evaluation.transcripts import show_episode
from apprentice.runs.run import Run

Score = Mapping[str, Any]


def show_scores(console: Console, scores: Mapping[str, Score]) -> None:
    table, notes = Table("", "mean", "95% interval", "tasks", box=None, pad_edge=False), []
    for label, score in scores.items():
        sign = "+" if label.startswith("Gain") else ""
        table.add_row(plain(label), *_cells(score, sign))
        notes += [f"{label}{note}" for note in _notes(score)]
        notes += [f"{label}: {score['explanation']}"] if "explanation" in score else []
        notes += score.get("notes", [])
        for name, metric in score.get("metrics", {}).items():
            if metric["outcome"] is not None:
                table.add_row(plain(f"  {name}"), *_cells(metric, sign), style="dim")
        for name, baseline in score.get("baselines", {}).items():
            title = f"Baseline: {name.replace('_', ' ')}"
            table.add_row(plain(f"  {title}"), *_cells(baseline, sign))
            notes += [f"{title}{note}" for note in _notes(baseline)]
    console.print(table)
    for note in notes:
        console.print(plain(note), soft_wrap=True)


def _cells(score: Score, sign: str) -> list[str]:
    if score["outcome"] is None:
        return ["withheld", "", ""]
    span = "" if score["low"] is None else f"{score['low']:{sign}.3f} to {score['high']:{sign}.3f}"
    mean = "incomplete" if score.get("incomplete") else f"{score['outcome']:{sign}.3f}"
    unscored = f" ({score['unscored']} unscored)" if score.get("unscored") else ""
    return [mean, span, f"{score['n']}{unscored}"]


def _notes(score: Score) -> Iterator[str]:
    if "withheld" in score:
        yield f" is withheld: {score['withheld']}."
    if score.get("incomplete"):
        low, high = score["bounds"]
        yield (
            f" is incomplete: {score['unscored']} tasks could not be scored, so its mean lies "
            f"between {low:.3f} and {high:.3f}."
        )
    if score.get("failed"):
        yield f": the model made {score['failed']} episodes fail. They count as {score['floor']:g}."


def by_label(run: Run, stages: Mapping[str, Any]) -> dict[str, Any]:
    """What `stages` has for each of a run's evaluations, under the name that people read."""
    before = "After imitation" if run.evaluation_file("untrained").exists() else "Before RL"
    labels = ["Untrained", before, "After RL", "Gain from RL"]
    named = zip(["untrained", "before", "after", "gain"], labels, strict=True)
    return {label: stages[stage] for stage, label in named if stage in stages}


def show_run(console: Console, run: Run, out: Path) -> None:
    """It shows a task that RL improved, or else one attempt. `out` is the run as it was named."""
    before, after = run.evaluation("before"), run.evaluation("after")
    pairs = ({"before": old, "after": new} for old, new in zip(before, after, strict=True))
    improved = (p for p in pairs if (p["after"].outcome or 0) > (p["before"].outcome or 0))
    for label, episode in by_label(run, next(improved, {"after": after[0]})).items():
        show_episode(console, label, episode)
    console.print()
    scores = by_label(run, run.summary)
    scores.get("Untrained", {}).pop("explanation", None)  # imitation has dealt with that
    show_scores(console, scores)
    if shared := run.summary.get("overlap"):
        console.print(plain(shared["message"], "yellow"), soft_wrap=True)
    errors = sum((Counter(row.get("errors", {})) for row in run.metrics), Counter[str]())
    for name, count in errors.most_common():
        console.print(plain(f"In training, {count} episodes ended with {name}."))
    for finding in run.findings:
        console.print(plain(f"\nAt update {finding['update']}: {finding['message']}", "yellow"))
    console.print(plain(f"\nLearning curve: {out / run.plot_file.name}"), soft_wrap=True)
    for title, file in (
        ("Advice rate", run.advice_plot_file),
        ("Confidence against outcome", run.reliability_plot_file),
        ("Score against cost", run.cost_plot_file),
    ):
        if file.exists():
            console.print(plain(f"{title}: {out / file.name}"), soft_wrap=True)


def show_audit(console: Console, audit: Audit) -> None:
    table = Table("Behaviour", "outcome", "reward", "episodes", box=None, pad_edge=False)
    for name, episodes in audit.policies.items():
        scored = [(e.outcome, e.reward or 0.0) for e in episodes if e.outcome is not None]
        means = [f"{fmean(column):.2f}" for column in zip(*scored, strict=True)] or ["", ""]
        unscored = f" ({len(episodes) - len(scored)} unscored)" * (len(scored) < len(episodes))
        table.add_row(name, *means, f"{len(episodes)}{unscored}")
    console.print(table, "")
    for note in audit.notes:
        console.print(plain(note), soft_wrap=True)
    for finding in audit.findings:
        console.print(plain(f"\nFault: {finding.message}", "bold red"), soft_wrap=True)
        for episode in finding.episodes:
            show_episode(console, "Episode", episode)
    console.print(f"\nFaults found: {len(audit.findings) or 'none'}.", highlight=False)
