"""`apprentice check`."""

from functools import partial
from typing import Annotated

import typer
from rich.console import Console

from apprentice.checks.findings import Audit, Finding
from apprentice.checks.overlap import overlap
from apprentice.cli.collector import preload
from apprentice.cli.options import Overrides, RecipeName
from apprentice.cli.report import show_audit
from apprentice.recipe import Recipe
from apprentice.recipe.file import load_recipe, parse_overrides
from apprentice.recipe.splitting import split_tasks


def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    sample: Annotated[int, typer.Option(min=1, help="How many tasks to probe.")] = 20,
    try_model: Annotated[bool, typer.Option("--try-model", help="Let the model play too.")] = False,
) -> None:
    """Test tasks, tools and rewards with scripted ways to cheat. Exits 1 on a fault."""
    typer.echo("This calls the recipe's real tools and graders, with made-up arguments.", err=True)
    loaded = load_recipe(recipe).with_settings(**parse_overrides(overrides or []))
    preload()
    result = audit_recipe(loaded, sample, try_model)
    show_audit(Console(), result)
    raise typer.Exit(1 if result.findings else 0)


def audit_recipe(recipe: Recipe, count: int, try_model: bool = False) -> Audit:
    from apprentice import launch
    from apprentice.checks.audit import audit

    splits, sides = split_tasks(recipe)
    splits.fingerprints()  # it refuses tasks that are no JSON
    with launch.without_model(recipe, splits) as player:
        launch.check_tasks(player, splits)
        with_model = partial(launch.at_its_start, player) if try_model else None
        result = audit(player, splits, count, with_model)
    if shared := overlap(splits, sides.trained_keys if recipe.start_from else ()):
        result.findings.insert(0, Finding("shared tasks", shared["message"]))
    return result
