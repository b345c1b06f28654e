"""A user's documents as passages to search."""

import logging
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from apprentice.errors import UserError
from apprentice.tasks.files import files_at, format_of, name_left_out, unpacked
from apprentice.tasks.sources import HUB_PREFIX, holds_records, read_records
from apprentice.tools.document_formats import DOCUMENT_SUFFIXES, text_reader
from apprentice.tools.words import cut, phrase

log = logging.getLogger(__name__)


class Passage(NamedTuple):
    title: str
    text: str

    @property
    def name(self) -> str:
        """The title as running text would give it: "Mercury" for "Mercury (planet)"."""
        return re.sub(r"(?<!\s)\s*\([^()]*\)$", "", self.title)

    def is_named_in(self, text: str) -> bool:
        name = phrase(self.name)
        return not name.isspace() and name in phrase(text)


def read_passages(source: str | Path, words: int = 200) -> Iterator[Passage]:
    """Documents, records with `text` and an optional `title`, or a folder or pattern of either.

    Longer documents are cut into passages of `words` words.
    """
    if str(source).startswith(HUB_PREFIX):
        documents = _records(source)
    else:
        documents = _file(Path(source)) if os.path.isfile(source) else _files(Path(source))
    for title, text in documents:
        for part in cut(text, words):
            yield Passage(title, part)


def _files(source: Path) -> Iterator[tuple[str, str]]:
    found = files_at(source)
    files = [
        file for file in found if holds_records(file) or (file.is_file() and text_reader(file))
    ]
    name_left_out(source, sorted({*found} - {*files}))
    for file in files:
        # A shared folder often has a scan, a locked file or a budget, which must not stop the rest.
        documents = _file(file)
        try:
            yield from islice(documents, 1)
        except UserError as error:
            if format_of(file) == ".jsonl":  # the usual form of a corpus, and so no stray
                raise
            log.warning("Left out: %s", error)
        yield from documents


def _file(path: Path) -> Iterator[tuple[str, str]]:
    if reader := text_reader(path):
        if not (text := reader(path)).strip():
            log.warning("%s has no text.", path)
        # A name need not be UTF-8.
        yield os.fsencode(unpacked(path).stem).decode(errors="replace"), text
    elif holds_records(path):
        yield from _records(path)
    else:
        raise UserError(
            f"Cannot read {path}: its name must end in {', '.join(DOCUMENT_SUFFIXES)}, "
            "or it must be a file of records, such as .jsonl or .csv."
        )


def _records(source: str | Path) -> Iterator[tuple[str, str]]:
    for number, record in enumerate(read_records(source), 1):
        fields = {name.lower(): value for name, value in record.items()}
        if not isinstance(fields.get("text"), str):
            raise UserError(
                f"{source}, record {number}, has no text. Its fields are: {', '.join(record)}."
            )
        yield str(fields.get("title") or ""), fields["text"]
