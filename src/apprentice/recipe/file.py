"""Recipes from files and built-in names, and settings from the command line."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from apprentice.errors import UserError
from apprentice.recipe.code import code_digest, run_file
from apprentice.recipe.recipe import SOURCE_SETTINGS, Origin, Recipe
from apprentice.settings import MODEL_SETTINGS, PATH_SETTINGS
from apprentice.settings.values import Typed, read_as

_SCHEME = re.compile(r"\w\w+:")  # hf:, or a scheme for the recipe's own reader; not a drive letter


def built_in() -> dict[str, Path]:
    folder = Path(__file__).resolve().parents[1] / "recipes"
    return {path.stem.replace("_", "-"): path for path in sorted(folder.glob("[!_]*.py"))}


def load_recipe(name_or_file: str | Path) -> Recipe:
    """The `recipe` that a file defines, with its paths taken as relative to that file."""
    file = Path(name_or_file)
    if not file.is_file():
        if str(name_or_file) not in built_in():
            raise UserError(
                f"{name_or_file} is neither a recipe file nor a built-in recipe "
                f"({', '.join(built_in())})."
            )
        file = built_in()[str(name_or_file)]
    return recipe_in(file.resolve(), file.read_bytes())


def recipe_in(file: Path, source: bytes) -> Recipe:
    is_users = file not in built_in().values()
    recipe = getattr(run_file(file, source, is_users), "recipe", None)
    if not isinstance(recipe, Recipe):
        raise UserError(f"{file} must define `recipe = Recipe(...)`.")
    origin = Origin(file, source, code_digest(file, source) if is_users else None)
    return anchored(recipe, file.parent).with_origin(origin)


def anchored(recipe: Recipe, folder: Path) -> Recipe:
    """The recipe with every relative path made absolute, from `folder`."""
    paths = {name: getattr(recipe, name) for name in (*PATH_SETTINGS, *SOURCE_SETTINGS)}
    return recipe.with_settings(**_anchor(paths, folder))


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """`key=value` pairs as settings, each read as its own type."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes key=value, not {assignment!r}.")
        if (name := key.strip()) in SOURCE_SETTINGS:
            is_file = bool(text.strip()) and Path(text).exists()
            settings[name] = [text] if is_file else _sources(text.strip())
        elif field := Recipe.model_fields.get(name):
            settings[name] = read_as(field.annotation, text.strip())
        else:  # spaces belong to the text, unless the sign has one on both sides
            settings[name] = Typed(text if key == name else text.strip())
    return _anchor(settings, Path.cwd())


def _sources(text: str) -> list[Any] | None:
    sources = read_as(list[Any] | None, text)
    return [sources] if isinstance(sources, str) else sources


def _anchor(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def absolute(path: str) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    result = dict(settings)
    for name in filter(result.get, PATH_SETTINGS):
        given = str(result[name])
        if name not in MODEL_SETTINGS or given[0] in ".~" or Path(absolute(given)).is_dir():
            result[name] = absolute(given)
    for name in filter(result.get, SOURCE_SETTINGS):
        result[name] = [
            absolute(item) if isinstance(item, str) and not _SCHEME.match(item) else item
            for item in result[name]
        ]
    return result
