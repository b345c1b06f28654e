"""`apprentice settings`, which shows the declarations as the manual does."""

import inspect
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.markdown import Markdown
from rich.padding import Padding

from apprentice.algorithms.catalogue import ALGORITHMS
from apprentice.errors import UserError
from apprentice.recipe import Recipe
from apprentice.settings import FIXED_BY_TRAINING, FREE_ON_RESUME
from apprentice.settings.declaration import Idle, declared
from apprentice.settings.learning import WITH_ALGORITHM


def show_settings(
    word: Annotated[str, typer.Argument(help="A setting, a group, or a word to look for.")] = "",
) -> None:
    """List the settings that a recipe and --set take, with their defaults and meanings."""
    word, console = word.lower(), Console()
    found = {n for title, _, names in groups() for n in names if word in f"{n} {title.lower()}"}
    found = found or {n for n in Recipe.model_fields if word in meaning(n).lower()}
    if not found:
        raise UserError(f"No setting mentions {word!r}. `apprentice settings` lists them all.")
    for title, introduction, names in groups():
        if shown := [name for name in names if name in found]:
            console.print(Markdown(f"**{title}.** {introduction}", hyperlinks=False), "")
        for name in shown:
            text = meaning(name) + " It may change when a run resumes." * (name in FREE_ON_RESUME)
            console.print(f"  [bold]{name}[/] = {default(name)}", highlight=False)
            console.print(Padding(Markdown(text, hyperlinks=False), (0, 0, 1, 6)))


def groups() -> Iterator[tuple[str, str, list[str]]]:
    """Each group's title, introduction and settings."""
    for group in reversed(Recipe.__mro__):
        if names := [n for n in inspect.get_annotations(group) if n in Recipe.model_fields]:
            title, _, introduction = " ".join(str(group.__doc__).split()).partition(". ")
            yield title, introduction, names


def default(name: str) -> str:
    """As `--set` would take it."""
    if (field := Recipe.model_fields[name]).is_required():
        return "required"
    value = None if field.default == () else field.default
    return value if isinstance(value, str) else str(value).lower()


def meaning(name: str) -> str:
    """Its description, and when it applies, in Markdown."""
    text = " ".join(str(Recipe.model_fields[name].description).split())
    for idle in (idle for own, idle in declared(Recipe, Idle) if own == name):
        if idle.reason == WITH_ALGORITHM:
            using = (a for a in ALGORITHMS if not idle.when(Recipe.model_construct(algorithm=a)))
            text += f" Only for {', '.join(f'`{algorithm}`' for algorithm in using)}."
        else:
            text += f" {'It is refused' if idle.refused else 'No effect if'} {idle.reason}."
    return text + " Evaluation and serving cannot change it." * (name in FIXED_BY_TRAINING)
