"""The `apprentice` command. Heavy modules load inside the commands that need them."""

import ast
import atexit
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

import apprentice
from apprentice.cli import serve as serving
from apprentice.cli.check import check
from apprentice.cli.collector import before_exit, preload
from apprentice.cli.evaluate import evaluate
from apprentice.cli.memory import memory_app
from apprentice.cli.options import Best, Overrides, RecipeName, RunFolder
from apprentice.cli.report import show_run
from apprentice.cli.settings import show_settings
from apprentice.core.text import plain
from apprentice.errors import UserError
from apprentice.recipe.file import built_in, load_recipe, parse_overrides
from apprentice.runs.run import Run

app = typer.Typer(
    help="Train LLM agents by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(memory_app, name="memory")

Out = Annotated[Path, Option(help="The run folder.")]


@app.command()
def train(recipe: RecipeName, out: Out, overrides: Overrides = None) -> None:
    """Evaluate, train, and evaluate again. The same command resumes."""
    loaded = load_recipe(recipe).with_settings(**parse_overrides(overrides or []))
    with serving.until_stopped():
        preload()
        return show_run(Console(), apprentice.train(loaded, out), out)
    saved = Run(out).checkpoints()
    where = f" Update {max(saved)} is saved in {out}." if saved else ""
    typer.echo(f"\nStopped.{where} Run the same command to resume.", err=True)
    raise typer.Exit(130)


app.command()(check)
app.command("eval")(evaluate)
app.command("settings")(show_settings)
for command in (serving.view, serving.serve, serving.chat, serving.harvest):
    app.command()(command)


@app.command()
def export(
    run: RunFolder,
    folder: Annotated[Path, Argument(help="A new or empty folder.")],
    best: Best = False,
    adapter: Annotated[bool, Option("--adapter", help="Write the LoRA adapter alone.")] = False,
    role: Annotated[str | None, Option(help="Whose weights, with role_adapters.")] = None,
    overrides: Overrides = None,
) -> None:
    """Write a run's weights, tokenizer and chat template for plain Transformers."""
    settings = parse_overrides(overrides or [])
    if settings.keys() - {"model"}:
        raise UserError("An export takes only --set model=PATH, for a base model that has moved.")
    source = Run.open(run)
    preload("apprentice.runs.export")
    source.export(folder, best=best, adapter=adapter, role=role, **settings)
    typer.echo(f"Exported to {folder}")


@app.command()
def recipes() -> None:
    """List the built-in recipes."""
    for name, file in built_in().items():
        summary = ast.get_docstring(ast.parse(file.read_bytes())) or ""
        typer.echo(f"{name:<16} {summary.splitlines()[0]}")


@app.command()
def new(
    name: Annotated[str, Argument(help="A built-in recipe, or a name for your own.")],
    file: Annotated[Path | None, Argument(help="Where to write it. By default NAME.py.")] = None,
) -> None:
    """Copy a built-in recipe to start from. Any other name starts from quickstart."""
    source = built_in().get(name, built_in()["quickstart"])
    # A file called code.py would hide Python's own module from every library.
    stem = name.removesuffix(".py")
    file = file or Path(stem + "_recipe" * (stem in sys.stdlib_module_names) + ".py")
    if file.exists():
        raise UserError(f"{file} already exists.")
    file.write_bytes(source.read_bytes())
    command = f"apprentice train {file} --out runs/{file.stem}"
    typer.echo(f"Copied {source.stem} to {file}. Next: {command}")


def main() -> None:
    atexit.register(before_exit)
    logging.basicConfig(format="%(message)s")
    try:
        app(prog_name="apprentice")
    except (UserError, OSError) as error:
        Console(stderr=True).print(plain(f"Error: {error}"), soft_wrap=True)
        sys.exit(1)
