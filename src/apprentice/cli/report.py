"""Results as the terminal shows them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table

from apprentice.checks.findings import Audit
from apprentice.core.text import plain
from apprentice.evaluation.transcripts import show_episode
from apprentice.runs.run import Run


def show_scores(console: Console, scores: Mapping[str, Mapping[str, Any]]) -> None:
    table, notes = Table("", "", "mean", "95% interval", "tasks", box=None, pad_edge=False), []
    for label, score in _with_baselines(scores):
        sign = "+" if label.startswith("Gain") else ""
        notes += [f"{label.strip()}{note}" for note in _notes(score)]
        for name, value in {"outcome": score, **score.get("metrics", {})}.items():
            if value["outcome"] is not None or value is score:
                table.add_row(
                    plain(label if value is score else ""),
                    plain(name),
                    *_cells(value, sign),
                    style="" if value is score else "dim",
                )
    console.print(table)
    for note in notes:
        console.print(plain(note), soft_wrap=True)


def _cells(score: Mapping[str, Any], sign: str) -> list[str]:
    if score["outcome"] is None:
        return ["withheld", "", ""]
    span = "" if score["low"] is None else f"{score['low']:{sign}.3f} to {score['high']:{sign}.3f}"
    mean = "incomplete" if score.get("incomplete") else f"{score['outcome']:{sign}.3f}"
    unscored = f" ({score['unscored']} unscored)" if score.get("unscored") else ""
    return [mean, span, f"{score['n']}{unscored}"]


def _notes(score: Mapping[str, Any]) -> Iterator[str]:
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
    if "explanation" in score:
        yield f": {score['explanation']}"


def _with_baselines(
    scores: Mapping[str, Mapping[str, Any]],
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for label, score in scores.items():
        yield label, score
        for name, baseline in score.get("baselines", {}).items():
            yield (
                f"  {name.replace('_', ' ')}",
                {k: v for k, v in baseline.items() if k not in ("metrics", "explanation")},
            )


def show_run(console: Console, run: Run) -> None:
    pairs = list(zip(run.evaluation("before"), run.evaluation("after"), strict=True))
    improved = (p for p in pairs if (p[1].outcome or 0) > (p[0].outcome or 0))
    for label, episode in zip(("Before RL", "After RL"), next(improved, pairs[0]), strict=True):
        show_episode(console, label, episode)
    console.print()
    labels = {
        "untrained": "Untrained",
        "before": "After imitation" if "untrained" in run.summary else "Before RL",
        "after": "After RL",
        "gain": "Gain from RL",
    }
    scores = {labels[key]: run.summary[key] for key in labels if key in run.summary}
    scores.get("Untrained", {}).pop("explanation", None)  # imitation has dealt with that
    show_scores(console, scores)
    if shared := run.summary.get("overlap"):
        console.print(plain(shared["message"], "yellow"), soft_wrap=True)
    errors = sum((Counter(row.get("errors", {})) for row in run.metrics), Counter[str]())
    for name, count in errors.most_common():
        console.print(plain(f"In training, {count} episodes ended with {name}."))
    for finding in run.findings:
        console.print(plain(f"\nAt update {finding['update']}: {finding['message']}", "yellow"))
    console.print(plain(f"\nLearning curve: {run.plot_file}"), soft_wrap=True)
    if run.advice_plot_file.exists():
        console.print(plain(f"Advice rate: {run.advice_plot_file}"), soft_wrap=True)


def show_audit(console: Console, audit: Audit) -> None:
    table = Table("Policy", "outcome", "reward", "episodes", box=None, pad_edge=False)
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
