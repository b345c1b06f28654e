"""`apprentice eval`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from apprentice.cli.collector import preload
from apprentice.cli.options import Best, Overrides, RecipeFile, point_out_idle
from apprentice.cli.report import show_scores
from apprentice.errors import UserError
from apprentice.models.openai_client import PREFIX, client_options
from apprentice.recipe import Recipe
from apprentice.recipe.file import built_in, load_recipe, parse_overrides
from apprentice.runs.run import Run
from apprentice.settings import READ_BY_EVALUATION

_TARGETS = "Run folders or recipes, and after the first also openai:MODEL."
_COSTS = "Score a run at these costs of advice."


def evaluate(
    targets: Annotated[list[str], typer.Argument(help=_TARGETS)],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    recipe: RecipeFile = None,
    best: Best = False,
    k: Annotated[int, typer.Option("--k", min=0, help="Also sample for pass@k.")] = 0,
    costs: Annotated[str | None, typer.Option(metavar="0.1,0.3", help=_COSTS)] = None,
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
            raise UserError(f"--recipe, --best and --costs need a run folder. {first} is not one.")
        read = READ_BY_EVALUATION - {"start_from"} if has_run else READ_BY_EVALUATION
        point_out_idle(settings.keys(), read | {"temperature"} if k else read, "this evaluation")
        preload()
        from apprentice.cli import scoring

        if costs and isinstance(run := sources[first], Run):
            scores = scoring.evaluate_costs(run, _numbers(costs), settings, recipe, best)
            typer.echo(f"Score against cost: {Run(Path(first)).cost_plot_file}")
            score, rows = {"costs": scores}, {f"Cost {one['cost']:g}": one for one in scores}
        else:
            score, rows = scoring.evaluate_all(sources, settings, recipe, best, k, as_json)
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


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"--costs takes numbers with commas between, not {text!r}.") from None
