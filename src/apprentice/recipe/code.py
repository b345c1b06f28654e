"""Running a recipe file as a script is run, and telling whether its code has changed."""

import ast
import importlib.util
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from apprentice.core.seeds import digest
from apprentice.errors import UserError
from apprentice.recipe.recipe import SOURCE_SETTINGS
from apprentice.settings import Settings


@dataclass
class _Project:
    """The folder of a recipe that this process has loaded."""

    roots: list[str]
    """The folder, and what its recipes have added to the import path."""
    earlier: set[str] = field(default_factory=lambda: set(sys.modules))
    loaded: float = 0.0

    def modules(self) -> dict[str, Path]:
        origins = {
            name: Path(getattr(getattr(sys.modules[name], "__spec__", None), "origin", None) or "")
            for name in sys.modules.keys() - self.earlier
        }
        return {
            name: origin
            for name, origin in origins.items()
            if any(origin in _files(Path(root), name) for root in self.roots)
        }


_projects: dict[Path, _Project] = {}


def has_run_users_code() -> bool:
    return bool(_projects)


def run_file(file: Path, source: bytes, has_neighbours: bool) -> object:
    spec = importlib.util.spec_from_file_location(f"recipe_{digest(str(file))}", file)
    if spec is None:
        raise UserError(f"{file} is not a Python file, so it cannot be a recipe.")
    project, known = _enter(file.parent) if has_neighbours else _Project([]), list(sys.path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose bytecode cache misses an edit made within a second.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{file}{lines[-1] if lines else ''}: {kind}{error}") from error
    project.roots += [entry for entry in sys.path if entry not in {*known, *project.roots}]
    return module


def _enter(folder: Path) -> _Project:
    """Two projects may each have a `grading.py`. A recipe gets its own, as it is now."""
    for other, project in _projects.items():
        files = project.modules()
        edited = [f for f in files.values() if f.exists() and f.stat().st_mtime > project.loaded]
        for file in edited:  # its bytecode would miss an edit made within a second
            Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
        for name in files if edited or other != folder else ():
            sys.modules.pop(name, None)
            _forget_namespace(name.partition(".")[0])
    project = _projects.setdefault(folder, _Project([str(folder)]))
    project.loaded, roots = time.time(), project.roots[::-1]
    sys.path[:] = [*roots, *(entry for entry in sys.path if entry not in roots)]
    importlib.invalidate_caches()
    return project


def _forget_namespace(package: str) -> None:
    """A folder without `__init__.py` has no origin, but holds its modules as attributes."""
    if package in sys.modules and not getattr(sys.modules[package], "__file__", None):
        del sys.modules[package]


def code_digest(file: Path, source: bytes) -> str:
    """Of a recipe and the files beside it that it imports, without comments or plain settings."""
    trees, waiting = {file: ast.parse(source)}, [file]
    while waiting:
        own, roots = waiting.pop(), map(Path, _projects[file.parent].roots)
        for found in (path for root in roots for path in _imported(trees[own], own, root)):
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
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if ast.unparse(call.func).endswith(("Recipe", "with_settings")):
            ours = [
                k for k in call.keywords if k.arg in plain and isinstance(k.value, ast.Constant)
            ]
            call.keywords = [k for k in call.keywords if k not in ours]
    return tree
