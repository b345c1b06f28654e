"""Episodes as JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from apprentice.core.files import atomically
from apprentice.episode import Blame, Consultation, Ending, Episode, Step, shared_length


def write_episodes(path: Path, episodes: Iterable[Episode]) -> None:
    """A prompt is stored as what it adds to the step before, which keeps long episodes linear."""
    with atomically(path) as partial, partial.open("w", encoding="utf-8") as file:
        for episode in episodes:
            steps = []
            previous: list[int] = []
            for step in episode.steps:
                kept = shared_length(previous, step.prompt_ids)
                steps.append(vars(step) | {"kept": kept, "prompt_ids": step.prompt_ids[kept:]})
                previous = step.prompt_ids + step.action_ids
            parts = {"steps": steps, "consultations": [vars(c) for c in episode.consultations]}
            file.write(json.dumps(vars(episode) | parts, default=str) + "\n")


def read_episodes(path: Path) -> Iterator[Episode]:
    with path.open(encoding="utf-8") as file:
        yield from map(parse_episode, file)


def parse_episode(line: str | bytes) -> Episode:
    record = json.loads(line)
    steps = []
    previous: list[int] = []
    for fields in record["steps"]:
        fields["prompt_ids"] = previous[: fields.pop("kept")] + fields["prompt_ids"]
        steps.append(Step(**fields))
        previous = steps[-1].prompt_ids + steps[-1].action_ids
    record["consultations"] = [Consultation(**c) for c in record.get("consultations", [])]
    record["blame"] = record.get("blame") and Blame(record["blame"])
    return Episode(**record | {"steps": steps, "ending": Ending(record["ending"])})
