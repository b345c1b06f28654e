"""Finding the files that a path or a pattern stands for, and opening them."""

import bz2
import glob
import gzip
import logging
import lzma
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

from apprentice.errors import UserError, first_line

log = logging.getLogger(__name__)

MAX_UNPACKED = 256_000_000
"""In bytes, for a compressed file that cannot be read one record at a time."""

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MOST_NAMED = 50
_HIDDEN = (".", "~$")  # the second is Office's lock on an open file


def files_at(source: Path, is_read: Callable[[Path], object], *quiet: str) -> list[Path]:
    """Those that `is_read` takes. A warning lists the rest, unless a name has a `quiet` prefix."""
    found = _every_file(source)
    files = [*filter(is_read, found)]
    if others := sorted(f for f in {*found} - {*files} if not f.name.startswith(quiet)):
        names = [str(f.relative_to(source) if f.is_relative_to(source) else f) for f in others]
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        listed = ", ".join(names[:_MOST_NAMED]) + more
        log.warning("%s: left out, as not of a kind that is read here: %s.", source, listed)
    return files


def _every_file(source: Path) -> list[Path]:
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


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if is_compressed(path) else path


def format_of(path: Path) -> str:
    """`.jsonl` for `tasks.jsonl` and for `tasks.JSONL.gz`."""
    return unpacked(path).suffix.lower()


@contextmanager
def reading(path: Path, kind: str = "") -> Iterator[None]:
    """Around another library's reader, which raises whatever a damaged file leads it into."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        what = f"{path} as {kind}" if kind else path
        raise UserError(f"Cannot read {what}: {first_line(error)}") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    with reading(path), COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
        yield file


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED:
        raise UserError(f"{path} may unpack to {MAX_UNPACKED:,} bytes at most. Split it up.")


def check_office_file(path: Path) -> None:
    """Word and Excel files are ZIP archives of XML. Their pictures are never unpacked."""
    with ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
    check_unpacked_size(path, sum(part.file_size for part in parts))
