"""A stage of training: where its episodes come from, and what is learned from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from apprentice.episode import Episode
from apprentice.runs.run import Run
from apprentice.training.objectives import Objective

Metrics = dict[str, Any]


class Source(ABC):
    @abstractmethod
    def episodes(self, done: int) -> tuple[list[Episode], list[Episode]]:
        """The episodes of the update after `done` others: all of them, and those to learn from."""

    def trained_on(self, episodes: list[Episode], done: int) -> Metrics:
        """The weights have learned from these episodes."""
        return {}

    def state(self) -> dict[str, Any]:
        """JSON for a checkpoint."""
        return {}

    def restore(self, state: dict[str, Any], run: Run) -> None:
        """Go on from a checkpoint's state."""


@dataclass(frozen=True)
class Stage:
    name: str
    """One of the run folder's `STAGES`."""
    title: str
    updates: int
    source: Source
    objective: type[Objective] | None = None
    """It names the annotators that it needs. By default it is the recipe's, for RL."""
    checkpoint_every: int = 0
    """In updates. With 0, every few minutes."""
    validate_every: int = 0
    record: Callable[[Metrics, list[Episode]], None] = lambda *_: None
    """Adds to an update's metrics, and writes them down, before its checkpoint."""
    dashboards: Sequence[Callable[[Metrics], None]] = ()

    def is_due(self, every: int, update: int) -> bool:
        return every > 0 and (update % every == 0 or update == self.updates)
