"""Episodes that could not be scored are left out and shown. Too many stop the run."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from apprentice.episode import Episode
from apprentice.errors import UserError

log = logging.getLogger(__name__)

_WINDOW = 32
_FEWEST_TO_JUDGE = 8


class UnscoredWatch:
    def __init__(self, limit: float):
        self.limit = limit
        self._recent: list[bool] = []
        self._shown = False

    def check_update(self, episodes: Sequence[Episode]) -> None:
        """Small batches are judged together with those before, so one bad task stops nothing."""
        self._recent += [episode.outcome is None for episode in episodes]
        del self._recent[: -max(_WINDOW, len(episodes))]
        enough = len(self._recent) >= _FEWEST_TO_JUDGE
        self._check(
            episodes, self._recent, enough and sum(self._recent) > self._allowed(self._recent)
        )

    def check_evaluation(self, episodes: Sequence[Episode]) -> None:
        flags = [episode.outcome is None for episode in episodes]
        self._check(episodes, flags, all(flags) or sum(flags) > self._allowed(flags))

    def _allowed(self, flags: Sequence[bool]) -> float:
        return self.limit * len(flags)

    def _check(self, episodes: Sequence[Episode], flags: Sequence[bool], too_many: bool) -> None:
        unscored = [episode for episode in episodes if episode.outcome is None]
        if not unscored or (self._shown and not too_many):
            return
        example = next((episode for episode in unscored if episode.error), unscored[0])
        message = (
            f"{sum(flags)} of {len(flags)} episodes could not be scored "
            f"(max_unscored is {self.limit:g}). Task {example.task_id!r}:\n"
            f"{example.error or 'Its outcome was None.'}"
        ).strip()
        if too_many:
            raise UserError(message)
        log.warning(message)
        self._shown = True
