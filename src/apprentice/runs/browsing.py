"""Finding episodes in a run of any size, with no index to build or to keep up to date."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from apprentice.episode import Ending, Episode
from apprentice.runs.episode_files import parse_episode
from apprentice.runs.run import Run
from apprentice.terminal import message_text

PAGE = 50
_SECONDS_A_PAGE = 0.3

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
            _escaped(self.task) in line
            and (not self.ending or f'"ending": "{self.ending}"'.encode() in line)
            and (self.outcome != "unscored" or b'"outcome": null' in line)
            and (not self.text or _escaped(self.text).lower() in line.lower())
        )

    def matches(self, episode: Episode) -> bool:
        result = "unscored" if episode.outcome is None else "failed"
        result = "solved" if (episode.outcome or 0) > 0 else result
        texts = (*map(message_text, episode.messages), *(step.text for step in episode.steps))
        return (
            self.task in ("", str(episode.task_id))
            and self.ending in (None, episode.ending)
            and self.outcome in (None, result)
            and any(self.text.lower() in text.lower() for text in (*texts, episode.error or ""))
        )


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
    try:
        with file.open("rb") as lines:
            yield from lines
    except FileNotFoundError:
        return


def _escaped(text: str) -> bytes:
    return json.dumps(text)[1:-1].encode()
