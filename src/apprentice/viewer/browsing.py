"""Finding episodes in a run of any size, with no index to build or to keep up to date."""

import json
import re
import time
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from apprentice.episode import Ending, Episode
from apprentice.runs.episode_files import linked, parse_episode, with_its_start
from apprentice.runs.run import Run
from apprentice.viewer.transcripts import labels, texts, unescaped

PAGE = 50
_SECONDS_A_PAGE = 0.3
_FIGURE = re.compile(r" [+\N{MINUS SIGN}]?\d+\.\d\d$")
_LOOSE = r'\s\x08\u0300-\u036f"\\,:_'
"""What a file spells differently from the page, and accents, which an escape's letter can take."""
_GAP = rf"(?:[{_LOOSE}]|(?<=\\)[bfnrt])*"
_BREAK = re.compile(rf" {{|(?<![^{_LOOSE}])[bfnrt](?![^{_LOOSE}])")
"""In a file, a call's name is not next to its arguments. A word that a gap could hold would make
the search quadratic."""

Place = tuple[int, int]
"""An update, and an episode's place in it."""


@dataclass(frozen=True)
class Filter:
    update: int | None = None
    task: str = ""
    ending: Ending | None = None
    outcome: Literal["solved", "failed", "unscored"] | None = None
    text: str = ""

    def may_match(self, line: bytes) -> bool:
        """A look at the bytes, which is a hundred times as quick as parsing them."""
        return (
            json.dumps(self.task)[1:-1].encode() in line
            and (not self.ending or f'"ending": "{self.ending}"'.encode() in line)
            and (self.outcome != "unscored" or b'"outcome": null' in line)
            and (not self.text or self._may_be_said_in(with_its_start(line)))
        )

    def matches(self, episode: Episode) -> bool:
        result = "unscored" if episode.outcome is None else "failed"
        result = "solved" if (episode.outcome or 0) > 0 else result
        return (
            self.task in ("", str(episode.task_id))
            and self.ending in (None, episode.ending)
            and self.outcome in (None, result)
            and any(self._needle in _plain(text) for text in self._searched(episode))
        )

    def _searched(self, episode: Episode) -> Iterator[str]:
        """A figure is computed, so a file shows only its name, and it is found only with that."""
        yield from texts(episode)
        is_whole = _FIGURE.search(self._needle)
        yield from (label if is_whole else _FIGURE.sub("", label) for label in labels(episode))

    def _may_be_said_in(self, line: bytes) -> bool:
        folded = _folded(unescaped(line)) if b"\\u" in line else line.lower().decode()
        return all(phrase.search(folded) for phrase in self._phrases)

    @cached_property
    def _needle(self) -> str:
        return _plain(self.text)

    @cached_property
    def _phrases(self) -> list[re.Pattern[str]]:
        parts = _BREAK.split(_FIGURE.sub("", self._needle))
        words = (re.findall(f"[^{_LOOSE}]+", part) for part in parts)
        return [re.compile(_GAP.join(map(re.escape, phrase))) for phrase in words]


def search(
    run: Run, wanted: Filter, start: Place | None = None
) -> tuple[list[tuple[Place, Episode]], Place | None]:
    """A page of matches from the latest update back, and where to go on. It may be short."""
    found: list[tuple[Place, Episode]] = []
    latest = run.metrics_file.read_bytes().count(b"\n") if run.metrics_file.exists() else 0
    first, skipped = start or (wanted.update or latest, 0)
    deadline = time.monotonic() + _SECONDS_A_PAGE
    for update in range(min(first, latest), (wanted.update or 1) - 1, -1):
        for place, line in enumerate(lines_of(run.episodes_file(update))):
            if update == first and place < skipped:
                continue
            if wanted.may_match(line) and wanted.matches(episode := parse_episode(line)):
                found.append(((update, place), episode))
            if len(found) == PAGE or time.monotonic() > deadline:
                return found, (update, place + 1)
    return found, None


def lines_of(file: Path) -> Iterator[bytes]:
    """None if a resume has just removed the file."""
    with suppress(FileNotFoundError), file.open("rb") as lines:
        yield from linked(lines)


def _plain(text: str) -> str:
    return " ".join(_folded(text).split())


def _folded(text: str) -> str:
    """One spelling for all letter cases, the Turkish i included."""
    folded = text.casefold().replace("i\N{COMBINING DOT ABOVE}", "i")
    return unicodedata.normalize("NFC", folded.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i"))
