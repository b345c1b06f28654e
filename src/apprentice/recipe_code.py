"""Running a recipe file as a script is run, and telling whether its code has changed."""

from __future__ import annotations

import ast
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from apprentice.errors import UserError
from apprentice.recipe import SOURCE_SETTINGS
from apprentice.seeds import digest
from apprentice.settings import Settings

_folders: dict[Path, set[str]] = {}
"""Each recipe's folder, with the modules that had been imported before it was first used."""


def run_file(file: Path, source: bytes, has_neighbours: bool) -> object:
    spec = importlib.util.spec_from_file_location(f"recipe_{digest(str(file))}", file)
    if spec is None:
        raise UserError(f"{file} is not a Python file, so it cannot be a recipe.")
    if has_neighbours:
        _import_from(file.parent)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose bytecode cache misses an edit made within a second.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{file}{lines[-1] if lines else ''}: {kind}{error}") from error
    return module


def _import_from(folder: Path) -> None:
    """Two projects may each have a `grading.py`, and each recipe must get its own."""
    for name, module in list(sys.modules.items()):
        origin = getattr(getattr(module, "__spec__", None), "origin", None) or ""
        for other, earlier in _folders.items() if origin else ():
            if other != folder and name not in earlier and Path(origin) in _files(other, name):
                del sys.modules[name]
                _forget_namespace(name.partition(".")[0])
    _folders.setdefault(folder, set(sys.modules))
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def _forget_namespace(package: str) -> None:
    """A folder without `__init__.py` has no origin, but holds its modules as attributes."""
    if package in sys.modules and not getattr(sys.modules[package], "__file__", None):
        del sys.modules[package]


def code_digest(file: Path, source: bytes) -> str:
    """Of a recipe and the files beside it that it imports, without comments or plain settings."""
    trees, waiting = {file: ast.parse(source)}, [file]
    while waiting:
        for found in _imported(trees[own := waiting.pop()], own, file.parent):
            if found not in trees:
                with suppress(OSError, SyntaxError, ValueError):
                    trees[found] = ast.parse(found.read_bytes())
                    waiting.append(found)
    return digest([ast.unparse(_without_settings(tree)) for tree in trees.values()])


def _imported(tree: ast.Module, file: Path, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            start = file.parents[min(level, len(file.parents)) - 1] if level else folder
            for alias in node.names:
                parts = f"{package}.{alias.name}".strip(".").split(".")
                for count in range(1, len(parts) + 1):
                    yield from _files(start, ".".join(parts[:count]))


def _files(folder: Path, module: str) -> tuple[Path, Path]:
    path = module.replace(".", "/")
    return folder / f"{path}.py", folder / path / "__init__.py"


def _without_settings(tree: ast.Module) -> ast.Module:
    """A run stores these itself, so editing them changes nothing in how it is played."""
    plain = {*Settings.model_fields, *SOURCE_SETTINGS}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("Recipe", "with_settings")
        ):
            node.keywords = [
                k
                for k in node.keywords
                if not (k.arg in plain and isinstance(k.value, ast.Constant))
            ]
    return tree
