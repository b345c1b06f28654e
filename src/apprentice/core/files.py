"""Writes that a crash leaves either whole or absent."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from apprentice.errors import UserError


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def explaining_a_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Libraries that are not written in Python give the cause only as text.
        causes = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "disk is full"]
        if not any(cause in str(error) for cause in causes):
            raise
        raise UserError(
            f"There is no room to write to {folder} ({error}). What was saved is intact: "
            "free some space, and the same command goes on from the last checkpoint."
        ) from None


@contextmanager
def explaining_damage(where: str | Path) -> Iterator[None]:
    """Around the parsing of stored JSON, which may be gone, be cut short or have another shape."""
    try:
        yield
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{where} is damaged ({type(error).__name__}: {error}).") from None


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or folder, which then becomes `path` in one step."""
    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        for written in partial.iterdir() if partial.is_dir() else [partial]:
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
