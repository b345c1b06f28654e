"""The files that a path, a folder or a pattern stands for."""

from __future__ import annotations

import glob
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from apprentice.errors import UserError

log = logging.getLogger(__name__)

_MOST_NAMED = 50
_HIDDEN = (".", "~$")  # the second is Office's lock on an open file


def files_at(source: Path) -> list[Path]:
    """Every file in a folder and below it, or that a pattern matches, once and in name order."""
    if os.path.exists(source):
        return list(_walk(source, set()))
    # Only the part that does not exist is a pattern: a folder's name may have brackets.
    folder = next(parent for parent in source.parents if os.path.exists(parent))
    pattern = str(source.relative_to(folder))
    matches = sorted(folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))
    seen: set[str] = set()
    visible = (match for match in matches if not match.name.startswith(_HIDDEN))
    if not (files := [file for match in visible for file in _walk(match, seen)]):
        is_pattern = glob.escape(pattern) != pattern
        raise UserError(f"No file matches {source}." if is_pattern else f"No file {source}.")
    return files


def _walk(path: Path, seen: set[str]) -> Iterator[Path]:
    if (real := os.path.realpath(path)) in seen:  # a link can lead back to its own folder
        return
    seen.add(real)
    if not path.is_dir():
        yield path
        return
    try:
        children = sorted(child for child in path.iterdir() if not child.name.startswith(_HIDDEN))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    for child in children:
        yield from _walk(child, seen)


def name_left_out(source: Path, files: Sequence[Path]) -> None:
    if files:
        names = [str(f.relative_to(source) if f.is_relative_to(source) else f) for f in files]
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        listed = ", ".join(names[:_MOST_NAMED]) + more
        log.warning("%s: left out, as not of a kind that is read here: %s.", source, listed)
