"""The bytes of files that may be compressed."""

from __future__ import annotations

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

from apprentice.errors import UserError, first_line

MAX_UNPACKED = 256_000_000
"""In bytes, for a compressed file that cannot be read one record at a time."""

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def format_of(path: Path) -> str:
    """`.jsonl` for `tasks.jsonl` and for `tasks.JSONL.gz`."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Around another library's parser, which raises whatever a damaged file leads it into."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot read {path} as {kind}: {first_line(error)}") from None


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED:
        raise UserError(f"{path} may unpack to {MAX_UNPACKED:,} bytes at most. Split it up.")


def check_office_file(path: Path) -> None:
    """Word and Excel files are ZIP archives of XML. Their pictures are never unpacked."""
    with ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
    check_unpacked_size(path, sum(part.file_size for part in parts))
