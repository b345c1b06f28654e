"""The `apprentice` command. Heavy modules load inside the commands that need them."""

import ast
import json
import logging
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import apprentice
from apprentice.errors import UserError
from apprentice.memory_cli import memory_app
from apprentice.recipe_file import built_in, load_recipe, parse_overrides
from apprentice.report import show_audit, show_run, show_scores
from apprentice.runs.run import Run
from apprentice.settings import READ_BY_EVALUATION, Settings
from apprentice.terminal import plain

app = typer.Typer(
    help="Train LLM agents by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(memory_app, name="memory")

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
]
Best = Annotated[bool, typer.Option("--best", help="Use the best checkpoint on validation tasks.")]


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A recipe file or a built-in name.")],
    out: Annotated[Path, typer.Option(help="The run folder.")],
    overrides: Overrides = None,
) -> None:
    """Evaluate, train, and evaluate again. The same command resumes."""
    loaded = load_recipe(recipe).with_settings(**parse_overrides(overrides or []))
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as schedulers send it
    try:
        run = apprentice.train(loaded, out)
    except KeyboardInterrupt:
        saved = Run(out).checkpoints()
        where = f" Update {max(saved)} is saved in {out}." if saved else ""
        typer.echo(f"\nStopped.{where} Run the same command to resume.", err=True)
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)
    show_run(Console(), run)


@app.command()
def check(
    recipe: Annotated[str, typer.Argument(help="A recipe file or a built-in name.")],
    overrides: Overrides = None,
    sample: Annotated[int, typer.Option(min=1, help="How many tasks to probe.")] = 20,
    try_model: Annotated[bool, typer.Option("--try-model", help="Let the model play too.")] = False,
) -> None:
    """Test tasks, tools and rewards with policies that solve nothing. Exits 1 on a fault."""
    typer.echo("This calls the recipe's real tools and graders, with made-up arguments.", err=True)
    loaded = load_recipe(recipe).with_settings(**parse_overrides(overrides or []))
    from apprentice.checks.audit import audit

    result = audit(loaded, sample, try_model)
    show_audit(Console(), result)
    raise typer.Exit(1 if result.findings else 0)


@app.command("eval")
def evaluate(
    target: Annotated[str, typer.Argument(help="A run folder, recipe file or built-in name.")],
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    recipe: Annotated[str | None, typer.Option(help="The recipe file of a run.")] = None,
    best: Best = False,
    costs: Annotated[
        str | None, typer.Option(metavar="0.1,0.3", help="Score a run at these costs of advice.")
    ] = None,
) -> None:
    """Score a run against its starting policy, or a recipe's model as it is."""
    settings = parse_overrides(overrides or [])
    is_run = Path(target).is_dir() and (target not in built_in() or Run(Path(target)).checkpoints())
    if is_run and target in built_in():
        typer.echo(f"Scoring the run in ./{target}, not the built-in recipe.", err=True)
    if not is_run and (recipe or best or costs):
        raise UserError(f"--recipe, --best and --costs need a run folder, which {target} is not.")
    read = READ_BY_EVALUATION - {"start_from"} if is_run else READ_BY_EVALUATION
    for name in sorted(settings.keys() & Settings.model_fields.keys() - read):
        hint = " Set eval_temperature." if name == "temperature" else ""
        typer.echo(f"{name} has no effect on this evaluation.{hint}", err=True)
    with redirect_stdout(sys.stderr):  # what a recipe prints must not spoil the JSON
        source = Run.open(target) if is_run else load_recipe(target)
        from apprentice.training.scoring import evaluate_costs, evaluate_recipe, evaluate_run

        score: dict[str, Any]
        if isinstance(source, Run) and costs:
            score = {"costs": evaluate_costs(source, _numbers(costs), settings, recipe, best)}
            rows = {f"Cost {one['cost']:g}": one for one in score["costs"]}
            typer.echo(f"Score against cost: {source.cost_plot_file}")
        elif isinstance(source, Run):
            score = evaluate_run(source, settings, recipe, best)
            rows = {"Before RL": score["before"], "After RL": score, "Gain from RL": score["gain"]}
        else:
            score = evaluate_recipe(source, settings)
            rows = {"Model": score}
    if as_json:
        typer.echo(json.dumps(score, indent=2))
    else:
        show_scores(Console(), rows)


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise UserError(f"--costs takes numbers with commas between, not {text!r}.") from None


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    best: Best = False,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the LoRA adapter alone.")
    ] = False,
) -> None:
    """Write a run's weights, tokenizer and chat template for plain Transformers."""
    typer.echo(f"Exported to {Run.open(run).export(folder, best=best, adapter=adapter)}")


@app.command()
def recipes() -> None:
    """List the built-in recipes."""
    for name, file in built_in().items():
        summary = ast.get_docstring(ast.parse(file.read_bytes())) or ""
        typer.echo(f"{name:<16} {summary.splitlines()[0]}")


@app.command()
def new(
    name: Annotated[str, typer.Argument(help="A built-in recipe, or a name for your own.")],
    file: Annotated[
        Path | None, typer.Argument(help="Where to write it. By default NAME.py.")
    ] = None,
) -> None:
    """Copy a built-in recipe to start from. Any other name starts from quickstart."""
    source = built_in().get(name, built_in()["quickstart"])
    file = file or Path(name.removesuffix(".py") + ".py")
    if file.exists():
        raise UserError(f"{file} already exists.")
    file.write_bytes(source.read_bytes())
    typer.echo(
        f"Copied {source.stem} to {file}. Next: apprentice train {file} --out runs/{file.stem}"
    )


def main() -> None:
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="apprentice")
    except (UserError, OSError) as error:
        Console(stderr=True).print(plain(f"Error: {error}"), soft_wrap=True)
        sys.exit(1)
