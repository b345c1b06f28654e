"""The text of a file in Unicode or Windows-1252."""

import codecs
import json
import logging
import re
from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from pathlib import Path

from apprentice.errors import UserError
from apprentice.tasks.files import check_unpacked_size, is_compressed, open_bytes
from apprentice.tasks.records import MAX_RECORD, too_big

log = logging.getLogger(__name__)

_SAMPLE_BYTES = 4_000_000
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252".split()
# Nearly any bytes are valid Windows-1252. Another script, or damaged UTF-8, then looks like this.
_GARBLED = re.compile(r"[^\x00-\x7f]{4}|Ã[\xa0-\xbf]|â€|ðŸ|í[\xa0-\xbf]{2}")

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
                raise too_big(f"{self.path}, line {number}")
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
                if self.encoding == "cp1252":
                    line = _GARBLED.sub(_UNDECODABLE, line, count=1)
                if _UNDECODABLE in line:
                    raise self._undecodable(number, line)
                yield number, line

    def _undecodable(self, number: int, line: str) -> UserError:
        before = line.partition(_UNDECODABLE)[0][-30:]
        what = f"what follows {before!r}" if before else "its start"
        name = "UTF-16" if "16" in self.encoding else "UTF-8"
        return UserError(
            f"{self.path}, line {number}: {what} is not {name} text. It is in "
            "another encoding, or is half of a character. Save the file as UTF-8."
        )


def _encoding(head: bytes) -> str:
    import chardet

    found = chardet.detect(
        head, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False
    )
    # With none, the text is damaged, and reading names the line. ASCII may go on as UTF-8.
    return (found["encoding"] or json.detect_encoding(head)).replace("ascii", "utf-8")
