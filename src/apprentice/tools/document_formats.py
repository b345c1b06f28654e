"""The text of a document, by its format."""

import logging
from collections.abc import Callable
from pathlib import Path

from apprentice.errors import UserError
from apprentice.tasks.files import check_office_file, format_of, is_compressed, reading
from apprentice.tasks.text_files import TextFile

log = logging.getLogger(__name__)

# Tags that may stand within a word. Any other separates words.
_INLINE = """a abbr b bdi bdo big cite code data del dfn em font i ins kbd mark nobr q ruby s samp
small span strike strong sub sup time tt u var wbr""".split()
_UNSEEN = ["script", "style", "template", "rp", "rt"]  # the last two spell out a word's sound


def text_reader(path: Path) -> Callable[[Path], str] | None:
    reader = _READERS.get(format_of(path))
    return reader if reader is _plain or not is_compressed(path) else None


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
    ".html": _web_page,
    ".htm": _web_page,
    ".docx": _word,
    ".pdf": _pdf,
}
DOCUMENT_SUFFIXES = tuple(_READERS)
