"""`apprentice eval`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from apprentice.cli.options import Best, Overrides, RecipeFile
from apprentice.cli.report import show_scores, stage_labels
from apprentice.errors import UserError
from apprentice.models.openai_client import PREFIX, client_options
from apprentice.recipe import Recipe
from apprentice.recipe.file import built_in, load_recipe, parse_overrides
from apprentice.runs.run import Run
from apprentice.settings import READ_BY_EVALUATION, Settings

if TYPE_CHECKING:
    from apprentice.cli.scoring import Scored

Score = dict[str, Any]


def evaluate(
    targets: Annotated[
        list[str],
        typer.Argument(help="Run folders or recipes, and after the first also openai:MODEL."),
    ],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    recipe: RecipeFile = None,
    best: Best = False,
    k: Annotated[int, typer.Option("--k", min=0, help="Also sample for pass@k.")] = 0,
    costs: Annotated[
        str | None, typer.Option(metavar="0.1,0.3", help="Score a run at these costs of advice.")
    ] = None,
) -> None:
    """Score a run against its starting policy, a recipe's model, or several side by side."""
    settings, first = parse_overrides(overrides or []), targets[0]
    if first.startswith(PREFIX):
        raise UserError(f"{first} needs tasks: name a run or a recipe before it.")
    if costs and (k or len(targets) > 1):
        raise UserError("--costs takes one run, and no --k.")
    with redirect_stdout(sys.stderr):  # what a recipe prints must not spoil the JSON
        sources = {target: _source(target) for target in targets}
        has_run = any(isinstance(source, Run) for source in sources.values())
        if not has_run and (recipe or best or costs):
            raise UserError(
                f"--recipe, --best and --costs need a run folder, which {first} is not."
            )
        _point_out_idle(settings, has_run, k)
        if costs and isinstance(run := sources[first], Run):
            score, rows = _by_cost(run, _numbers(costs), settings, recipe, best)
        else:
            results = _score_each(sources, settings, recipe, best, k)
            alone = _alone(results[first].score, sources[first])
            score, rows = _side_by_side(results) if len(results) > 1 else alone
    if as_json:
        typer.echo(json.dumps(score, indent=2))
    else:
        show_scores(Console(), rows)


def _source(target: str) -> Run | Recipe | None:
    """None stands for a hosted model."""
    if target.startswith(PREFIX):
        client_options(target, None, None)  # a missing key is found before any work
        return None
    is_run = Path(target).is_dir() and (target not in built_in() or Run(Path(target)).checkpoints())
    if is_run and target in built_in():
        typer.echo(f"Scoring the run in ./{target}, not the built-in recipe.", err=True)
    return Run.open(target) if is_run else load_recipe(target)


def _point_out_idle(settings: dict[str, Any], has_run: bool, k: int) -> None:
    read = READ_BY_EVALUATION - {"start_from"} if has_run else READ_BY_EVALUATION
    read |= {"temperature"} if k else set()
    for name in sorted(settings.keys() & Settings.model_fields.keys() - read):
        hint = " Set eval_temperature." if name == "temperature" else ""
        typer.echo(f"{name} has no effect on this evaluation.{hint}", err=True)


def _score_each(
    sources: dict[str, Run | Recipe | None],
    settings: dict[str, Any],
    recipe: str | None,
    best: bool,
    k: int,
) -> dict[str, "Scored"]:
    from apprentice.cli.scoring import evaluate_recipe, evaluate_run

    results: dict[str, Scored] = {}
    for name, source in sources.items():
        if isinstance(source, Run):
            results[name] = evaluate_run(source, settings, recipe, best, k)
        elif source:
            # Loaded again, so that what its code imports is not another target's.
            own = load_recipe(name) if len(sources) > 1 else source
            results[name] = evaluate_recipe(own, settings, k)
        else:
            first = next(iter(results.values()))
            results[name] = evaluate_recipe(first.recipe, {"model": name}, k, first.splits)
    return results


def _alone(score: Score, source: Run | Recipe | None) -> tuple[Score, dict[str, Score]]:
    if not isinstance(source, Run):
        return score, {"Model": score}
    labels, stages = stage_labels(source), score | {"after": score}
    return score, {labels[stage]: stages[stage] for stage in ("before", "after", "gain")}


def _side_by_side(results: dict[str, "Scored"]) -> tuple[Score, dict[str, Score]]:
    from apprentice.evaluation.statistics import paired_gain

    (base, first), *others = results.items()
    rows = {name: result.score for name, result in results.items()}
    for name, result in others:
        if result.splits.evaluation == first.splits.evaluation:
            result.score["difference"] = paired_gain(first.episodes, result.episodes)
            rows[f"Gain of {name} over {base}"] = result.score["difference"]
        else:
            typer.echo(f"{name} and {base} were scored on different tasks.", err=True)
    return {name: result.score for name, result in results.items()}, rows


def _by_cost(
    run: Run, costs: list[float], settings: dict[str, Any], recipe: str | None, best: bool
) -> tuple[Score, dict[str, Score]]:
    from apprentice.cli.scoring import evaluate_costs

    scores = evaluate_costs(run, costs, settings, recipe, best)
    typer.echo(f"Score against cost: {run.cost_plot_file}")
    return {"costs": scores}, {f"Cost {one['cost']:g}": one for one in scores}


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"--costs takes numbers with commas between, not {text!r}.") from None
