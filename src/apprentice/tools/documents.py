"""A user's documents as passages to search."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from apprentice.errors import UserError
from apprentice.rewards import normalize
from apprentice.tasks.sources import RECORD_SUFFIXES, read_records

_TEXT_SUFFIXES = (".txt", ".md", ".rst")


class Passage(NamedTuple):
    title: str
    text: str

    @property
    def name(self) -> str:
        """The title as running text would give it: "Mercury" for "Mercury (planet)"."""
        return re.sub(r"\s*\([^()]*\)$", "", self.title)

    def is_named_in(self, text: str) -> bool:
        return bool(self.name) and f" {normalize(self.name)} " in f" {normalize(text)} "


def read_passages(source: str | Path, words: int = 200) -> Iterator[Passage]:
    """Text files, records with `text` and an optional `title`, or a folder of either.

    Longer documents are cut into passages of `words` words.
    """
    for title, text in _documents(source):
        parts = text.split()
        for start in range(0, len(parts), words):
            yield Passage(title, " ".join(parts[start : start + words]))


def _documents(source: str | Path) -> Iterator[tuple[str, str]]:
    path = Path(source)
    if path.is_dir():
        for child in sorted(path.iterdir()):
            readable = child.is_dir() or child.suffix.lower() in (*_TEXT_SUFFIXES, *RECORD_SUFFIXES)
            if readable and not child.name.startswith("."):
                yield from _documents(child)
    elif path.suffix.lower() in _TEXT_SUFFIXES:
        try:
            yield path.stem, path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    else:
        for number, record in enumerate(read_records(source), 1):
            fields = {name.lower(): value for name, value in record.items()}
            if not isinstance(fields.get("text"), str):
                raise UserError(
                    f"{source}, record {number}, has no text. Its fields are: {', '.join(record)}."
                )
            yield str(fields.get("title") or ""), fields["text"]
