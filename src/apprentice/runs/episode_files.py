"""Episodes as JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from apprentice.core.files import atomically, explaining_damage
from apprentice.episode import Blame, Consultation, Ending, Episode, Step, shared_length
from apprentice.runs.format1 import upgraded_episode
from apprentice.runs.schema import from_record, to_record


def write_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    """A prompt is stored as what it adds to the step before, which keeps long episodes linear."""
    with atomically(path) as partial, partial.open("w", encoding="utf-8") as file:
        for episode in episodes:
            record: dict[str, Any] = to_record(Episode, episode) | {"steps": []}
            record["consultations"] = [to_record(Consultation, c) for c in episode.consultations]
            previous: list[int] = []
            for step in episode.steps:
                kept = shared_length(previous, step.prompt_ids)
                added = {"kept": kept, "prompt_ids": step.prompt_ids[kept:]}
                record["steps"].append(to_record(Step, step) | added)
                previous = step.prompt_ids + step.action_ids
            file.write(json.dumps(record, default=str) + "\n")


def read_episodes(path: Path) -> Iterator[Episode]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            yield parse_episode(line, f"Line {number} of {path}")


def parse_episode(line: str | bytes, where: str = "A stored episode") -> Episode:
    with explaining_damage(where):
        record = upgraded_episode(json.loads(line))
        steps = []
        previous: list[int] = []
        for fields in record["steps"]:
            fields["prompt_ids"] = previous[: fields.pop("kept")] + fields["prompt_ids"]
            steps.append(from_record(Step, fields))
            previous = steps[-1].prompt_ids + steps[-1].action_ids
        record["consultations"] = [from_record(Consultation, c) for c in record["consultations"]]
        record["blame"] = record["blame"] and Blame(record["blame"])
        return from_record(Episode, record | {"steps": steps, "ending": Ending(record["ending"])})
