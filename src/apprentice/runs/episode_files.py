"""Episodes as JSON Lines, with what their prompts have in common stored once.

A step's prompt is the first `kept` ids of the step before, and then its `prompt_ids`. A line that
begins with `"like": [LINE, MESSAGES]` takes so many messages from that earlier line, counted from
0, and its first step keeps ids of that line's first prompt.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from apprentice.chat.prompts import Prompts
from apprentice.chat.reuse import same_start
from apprentice.core.files import atomically, explaining_damage
from apprentice.episode import (
    Blame,
    Consultation,
    Draft,
    Ending,
    Episode,
    Message,
    Step,
    shared_length,
)
from apprentice.runs.format1 import upgraded_episode
from apprentice.runs.schema import from_record, to_record

_WORTH_SHARING = 256
"""In tokens. With a shorter prompt, a line stands alone."""
_LIKE = re.compile(rb'\{"like": \[(\d+),')


class _Line(bytes):
    """A stored episode, with the line that it takes its start from."""

    like: _Line | None = None

    @cached_property
    def start(self) -> tuple[list[int], list[Message]]:
        episode = parse_episode(self)
        return episode.steps[0].prompt_ids, episode.messages


def write_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    first_with: dict[tuple[int, ...], tuple[int, list[int], list[Message]]] = {}
    with atomically(path) as partial, partial.open("w", encoding="utf-8") as file:
        for number, episode in enumerate(episodes):
            record: dict[str, Any] = to_record(Episode, episode) | {"steps": []}
            record["consultations"] = [to_record(Consultation, c) for c in episode.consultations]
            previous: list[int] = []
            if episode.steps and len(ids := episode.steps[0].prompt_ids) >= _WORTH_SHARING:
                # A sibling has the same prompt, and another task may have the same instructions.
                own = number, ids, episode.messages
                if (like := first_with.setdefault(tuple(ids), own)) is own:
                    like = first_with.setdefault(tuple(ids[:_WORTH_SHARING]), own)
                if like is not own:
                    previous, said = like[1], same_start(like[2], episode.messages)
                    record = {
                        "like": [like[0], said],
                        **record,
                        "messages": episode.messages[said:],
                    }
            for step in episode.steps:
                fields = to_record(Step, step)
                fields["draft"] = step.draft and to_record(Draft, step.draft)
                kept = shared_length(previous, ids := fields["prompt_ids"])
                record["steps"].append(fields | {"kept": kept, "prompt_ids": ids[kept:]})
                previous = ids + step.action_ids
            if (kept := shared_length(previous, episode.next_prompt_ids)) >= _WORTH_SHARING:
                record |= {"next_prompt_ids": episode.next_prompt_ids[kept:], "next_kept": kept}
            file.write(json.dumps(record, default=str) + "\n")


def linked(lines: Iterable[bytes]) -> Iterator[bytes]:
    """A file's lines from its first on, so that any of them can be parsed."""
    earlier: list[_Line] = []
    for line in map(_Line, lines):
        if (like := _LIKE.match(line)) and int(like[1]) < len(earlier):
            line.like = earlier[int(like[1])]
        earlier.append(line)
        yield line


def with_its_start(line: bytes) -> bytes:
    """Bytes that hold all of the episode's text, and may hold more."""
    return with_its_start(line.like) + line if isinstance(line, _Line) and line.like else line


def read_episodes(path: Path) -> Iterator[Episode]:
    with path.open("rb") as file:
        for number, line in enumerate(linked(file), 1):
            yield parse_episode(line, f"Line {number} of {path}")


def parse_episode(line: str | bytes, where: str = "A stored episode") -> Episode:
    with explaining_damage(where):
        record = upgraded_episode(json.loads(line))
        steps, prompts, previous = [], Prompts(), list[int]()
        if isinstance(line, _Line) and line.like:
            (previous, messages), (_, said) = line.like.start, record.pop("like")
            record["messages"][:0] = deepcopy(messages[:said])
        for fields in record["steps"]:
            ids = previous[: fields.pop("kept")] + fields["prompt_ids"]
            fields["draft"] = fields["draft"] and from_record(Draft, fields["draft"])
            steps.append(from_record(Step, fields | {"prompt_ids": prompts.add(ids)}))
            previous = ids + steps[-1].action_ids
        record["next_prompt_ids"][:0] = previous[: record.pop("next_kept", 0)]
        record["consultations"] = [from_record(Consultation, c) for c in record["consultations"]]
        record["blame"] = record["blame"] and Blame(record["blame"])
        return from_record(Episode, record | {"steps": steps, "ending": Ending(record["ending"])})
