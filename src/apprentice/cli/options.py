"""Options that several commands take."""

from typing import Annotated

import typer

_SET = "Change a setting, such as updates=20. `apprentice settings` lists and explains them."
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=_SET)]
Best = Annotated[bool, typer.Option("--best", help="Use the best checkpoint on validation tasks.")]
RecipeFile = Annotated[str | None, typer.Option(help="The recipe file of a run.")]
