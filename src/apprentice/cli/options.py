"""Options that several commands take."""

from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
]
Best = Annotated[bool, typer.Option("--best", help="Use the best checkpoint on validation tasks.")]
RecipeFile = Annotated[str | None, typer.Option(help="The recipe file of a run.")]
