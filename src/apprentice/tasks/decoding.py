"""The text of a file in Unicode or Windows-1252."""

from __future__ import annotations

import codecs
import json
import logging
import re
from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from pathlib import Path

from apprentice.errors import UserError
from apprentice.tasks.records import MAX_RECORD, too_large
from apprentice.tasks.unpacking import check_unpacked_size, is_compressed, open_bytes

log = logging.getLogger(__name__)

_SAMPLE_BYTES = 4_000_000
_WIDE = ("utf-16-le", "utf-16-be")
# Nearly any bytes are valid Windows-1252. These are candidates so that a file in one of them is
# refused and not misread. On a short file they are too often a wrong guess to be read as such.
_REFUSED = """cp874 cp932 cp949 cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 gb18030 big5hkscs
mac-roman""".split()
_NOT_ASCII = re.compile(rb"[^\x01-\x7f]")
# No Western word is spelt with these bytes: a file that has them is UTF-8, even if damaged.
_UTF_8_CHARACTER = re.compile(
    rb"[\xc2\xc3][\x80-\xbf] | \xe2\x80 | \xf0\x9f | \xed[\xa0-\xbf][\x80-\xbf]"
    rb"| (?:[\xc4-\xef][\x80-\xbf]{1,2}){2}",
    re.VERBOSE,
)

# A decoder reads ahead, so its own error would not tell the line. No valid text holds this mark.
_UNDECODABLE = "\udcff"
codecs.register_error("apprentice.mark", lambda error: (_UNDECODABLE, error.end))


class TextFile:
    """A file that may be compressed. Its line ends are kept as they are."""

    def __init__(self, path: Path):
        self.path = path
        with open_bytes(path) as file:
            self.encoding = _encoding(file.read(_SAMPLE_BYTES))
        if self.encoding == "cp1252":
            log.warning("%s is not UTF-8, so it is read as Windows-1252.", path)

    def lines(self) -> Iterator[str]:
        """For files of records, in which no line may be longer than a record."""
        for number, line in self._pieces():
            if len(line) > MAX_RECORD + 1:
                raise too_large(f"{self.path}, line {number}")
            yield line

    def start(self) -> str:
        """The first line with text, as far as a record may reach."""
        return next((line for _, line in self._pieces() if not line.isspace()), "")

    def read(self) -> str:
        pieces, size = [], 0
        for _, piece in self._pieces():
            pieces.append(piece)
            if is_compressed(self.path):
                check_unpacked_size(self.path, size := size + len(piece))
        return "".join(pieces)

    def _pieces(self) -> Iterator[tuple[int, str]]:
        with open_bytes(self.path) as file:
            text = TextIOWrapper(file, self.encoding, "apprentice.mark", newline="")
            for number, line in enumerate(iter(partial(text.readline, MAX_RECORD + 2), ""), 1):
                if _UNDECODABLE in line:
                    raise self._undecodable(number, line)
                yield number, line

    def _undecodable(self, number: int, line: str) -> UserError:
        before = line.partition(_UNDECODABLE)[0][-30:]
        what = f"what follows {before!r}" if before else "its start"
        name = self.encoding.removesuffix("-sig").upper()
        return UserError(
            f"{self.path}, line {number}: {what} is not {name} text. It is in "
            "another encoding, or is half of a character. Save the file as UTF-8."
        )


def _encoding(head: bytes) -> str:
    if (marked := json.detect_encoding(head)) != "utf-8":  # chardet distrusts a damaged file's mark
        return marked
    if not (first := _NOT_ASCII.search(head)):
        return "utf-8"
    import chardet

    sample = head[max(0, first.start() - 20) :]  # plain English before it would drown the evidence
    ranked = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=len(sample),
        include_encodings=["utf-8", *_WIDE, "cp1252", *_REFUSED],
        no_match_encoding=None,
        compat_names=False,
    )
    if (best := ranked[0]["encoding"] or "utf-8") in ("utf-8", *_WIDE):
        return best
    # A few accents say little, so a narrow lead over the commonest code page is noise.
    least = 0.9 * ranked[0]["confidence"] - 0.006
    is_western = any(r["encoding"] == "cp1252" and r["confidence"] >= least for r in ranked)
    # Code pages share many letters, so another's name may stand for the same text.
    is_western |= sample.decode(best, "replace") == sample.decode("cp1252", "replace")
    return "cp1252" if is_western and not _UTF_8_CHARACTER.search(sample) else "utf-8"
