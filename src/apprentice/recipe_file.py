"""Recipes from files and built-in names, and settings from the command line."""

from __future__ import annotations

import importlib.util
import json
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from apprentice.errors import UserError
from apprentice.recipe import SOURCE_SETTINGS, Recipe
from apprentice.seeds import digest

_MODELS = ("model", "memory_encoder")  # a Hub id or a folder
_PATHS = ("start_from", "start_memory")
_SCHEME = re.compile(r"\w\w+:")  # hf:, or a scheme for the recipe's own reader; not a drive letter


def built_in() -> dict[str, Path]:
    folder = Path(__file__).resolve().parent / "recipes"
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
    recipe = getattr(_run_file(file, source), "recipe", None)
    if not isinstance(recipe, Recipe):
        raise UserError(f"{file} must define `recipe = Recipe(...)`.")
    recipe = anchored(recipe, file.parent)
    recipe._file, recipe._source, recipe._changed = file, source, frozenset()
    return recipe


def anchored(recipe: Recipe, folder: Path) -> Recipe:
    """The recipe with every relative path made absolute, from `folder`."""
    paths = {name: getattr(recipe, name) for name in (*_MODELS, *_PATHS, *SOURCE_SETTINGS)}
    return recipe.with_settings(**_anchor(paths, folder))


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """`key=value` pairs as settings. Values stay text, for each setting's own type to read."""
    settings: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UserError(f"--set takes key=value, not {assignment!r}.")
        if text.lower() in ("none", "null"):
            settings[key] = None
        elif text.startswith("[") and not Path(text).exists():
            try:
                settings[key] = json.loads(text)
            except ValueError:
                raise UserError(f"The value of {key} is not a JSON list: {text}") from None
        elif key in SOURCE_SETTINGS:
            settings[key] = [text] if Path(text).exists() else text.split(",")
        else:
            settings[key] = text
    return _anchor(settings, Path.cwd())


def _anchor(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    def absolute(path: str) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    result = dict(settings)
    for name in _MODELS:
        model = result.get(name)
        if (
            isinstance(model, str)
            and model
            and (model[0] in ".~" or Path(absolute(model)).is_dir())
        ):
            result[name] = absolute(model)
    for name in _PATHS:
        if result.get(name):
            result[name] = absolute(result[name])
    for name in SOURCE_SETTINGS:
        if result.get(name):
            result[name] = [
                absolute(item) if isinstance(item, str) and not _SCHEME.match(item) else item
                for item in result[name]
            ]
    return result


def _run_file(file: Path, source: bytes) -> object:
    spec = importlib.util.spec_from_file_location(f"recipe_{digest(str(file))}", file)
    if spec is None:
        raise UserError(f"{file} is not a Python file, so it cannot be a recipe.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if file not in built_in().values() and str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))  # as for a script, so it can import its neighbours
    try:
        # Not through the loader, whose bytecode cache misses an edit made within a second.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{file}{lines[-1] if lines else ''}: {kind}{error}") from error
    return module
