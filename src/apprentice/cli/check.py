"""`apprentice check`."""

from typing import Annotated

import typer
from rich.console import Console

from apprentice.cli.options import Overrides
from apprentice.cli.report import show_audit
from apprentice.recipe.file import load_recipe, parse_overrides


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
