"""A user's documents as passages to search."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from apprentice.errors import UserError
from apprentice.tasks.files import check_office_file, files_at, format_of, reading, unpacked
from apprentice.tasks.sources import HUB_PREFIX, holds_records, read_records
from apprentice.tasks.text_files import TextFile
from apprentice.tools.words import cut, phrase

log = logging.getLogger(__name__)

# Tags that may stand within a word. Any other separates words.
_INLINE = """a abbr b bdi bdo big cite code data del dfn em font i ins kbd mark nobr q ruby s samp
small span strike strong sub sup time tt u var wbr""".split()
_UNSEEN = ["script", "style", "template", "rp", "rt"]  # the last two spell out a word's sound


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
    for file in files_at(source, lambda f: holds_records(f) or (f.is_file() and _text_reader(f))):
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
    if reader := _text_reader(path):
        if not (text := reader(path)).strip():
            log.warning("%s has no text.", path)
        # A name need not be UTF-8.
        yield os.fsencode(unpacked(path).stem).decode(errors="replace"), text
    elif holds_records(path):
        yield from _records(path)
    else:
        raise UserError(
            f"Cannot read {path}: its name must end in {', '.join(_READERS)}, "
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


def _text_reader(path: Path) -> Callable[[Path], str] | None:
    """Only plain text may be compressed."""
    reader = _READERS.get(format_of(path))
    return reader if reader is _plain or unpacked(path) == path else None


def _plain(path: Path) -> str:
    return TextFile(path).read()


def _web_page(path: Path) -> str:
    with reading(path, "HTML"):
        text = _visible(path.read_bytes())
        # A page saved by a Windows editor may name no encoding, or one that it is not in.
        return _visible(_plain(path)) if "\N{REPLACEMENT CHARACTER}" in text else text


def _visible(html: str | bytes) -> str:
    from selectolax.lexbor import LexborHTMLParser

    page = LexborHTMLParser(html, encoding=True)
    page.strip_tags(_UNSEEN)
    page.unwrap_tags(_INLINE, delete_empty=True)
    page.merge_text_nodes()
    return page.root.text(separator=" ") if page.root else ""


def _word(path: Path) -> str:
    import mammoth

    with reading(path, "a Word document"), path.open("rb") as file:
        check_office_file(path)
        # Its plain text would lack the footnotes.
        return _visible(mammoth.convert_to_html(file, convert_image=lambda _: []).value)


def _pdf(path: Path) -> str:
    import pypdf

    with reading(path, "PDF"):
        pages = [page.extract_text() for page in pypdf.PdfReader(path).pages]
    blank = [number for number, text in enumerate(pages, 1) if not text.strip()]
    if len(blank) == len(pages):
        raise UserError(f"{path} has no text. A scan needs text recognition (OCR) first.")
    if blank:
        log.warning("%s: these pages have no text, and may be scans: %s.", path, blank)
    # A font's table of characters may give half of one.
    return "\n".join(pages).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


_READERS: dict[str, Callable[[Path], str]] = {
    # Models read Markdown well, and its marks carry the tables and the links.
    **dict.fromkeys((".txt", ".md", ".markdown", ".mdx", ".rst"), _plain),
    **dict.fromkeys((".html", ".htm"), _web_page),
    ".docx": _word,
    ".pdf": _pdf,
}
