"""Options that several commands take."""

from collections.abc import Set
from pathlib import Path
from typing import Annotated

import typer

from apprentice.settings import Settings

_SET = "Change a setting, such as updates=20. `apprentice settings` lists and explains them."
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=_SET)]
Best = Annotated[bool, typer.Option("--best", help="Use the best checkpoint on validation tasks.")]
RecipeFile = Annotated[str | None, typer.Option(help="The recipe file of a run.")]
RecipeName = Annotated[str, typer.Argument(help="A recipe file or a built-in name.")]
RunFolder = Annotated[Path, typer.Argument(help="A run folder.")]


def point_out_idle(given: Set[str], read: Set[str], where: str) -> None:
    for name in sorted(given & Settings.model_fields.keys() - read):
        hint = " Set eval_temperature." if name == "temperature" else ""
        typer.echo(f"{name} has no effect on {where}.{hint}", err=True)
