"""Episodes that failed or could not be scored are shown. Too many stop the run."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from apprentice.episode import Episode
from apprentice.errors import UserError

log = logging.getLogger(__name__)

_WINDOW = 32
_FEWEST_TO_JUDGE = 8
_FEWEST_TO_BLAME = 4
"""In a smaller evaluation, the model's failures say nothing about the recipe."""


class FailureWatch:
    def __init__(self, limit: float):
        self.limit = limit
        self._recent: list[Episode | None] = []
        self._shown: set[tuple[str, bool]] = set()

    def check_update(self, episodes: Sequence[Episode]) -> None:
        """Small batches are judged together with those before, so one bad task stops nothing."""
        self._recent += [episode if episode.has_failed else None for episode in episodes]
        del self._recent[: -max(_WINDOW, len(episodes))]
        if len(self._recent) >= _FEWEST_TO_JUDGE and any(e.has_failed for e in episodes):
            self._stop_if_too_many(list(filter(None, self._recent)), len(self._recent))
        self.show(episodes)

    def check_evaluation(self, episodes: Sequence[Episode]) -> None:
        failed = [episode for episode in episodes if episode.has_failed]
        if all(episode.outcome is None for episode in episodes):
            raise UserError(self._verdict(failed, len(episodes)))
        if len(episodes) < _FEWEST_TO_BLAME:
            failed = [episode for episode in failed if episode.outcome is None]
        self._stop_if_too_many(failed, len(episodes))
        self.show(episodes)

    def show(self, episodes: Sequence[Episode]) -> None:
        """Each type of exception once, with its count."""
        kinds = defaultdict(list)
        for episode in episodes:
            if episode.has_failed:
                kinds[episode.error_type, episode.outcome is None].append(episode)
        for kind in sorted(kinds.keys() - self._shown):
            name, is_unscored = kind
            result = "could not be scored" if is_unscored else "count as the model's failures"
            cause = f"raised {name}, and {result}" if name else result
            own = kinds[kind]
            log.warning(f"{len(own)} of {len(episodes)} episodes {cause}. {_example(own)}")
        self._shown |= kinds.keys()

    def _stop_if_too_many(self, failed: Sequence[Episode], total: int) -> None:
        if len(failed) > self.limit * total:
            raise UserError(self._verdict(failed, total))

    def _verdict(self, failed: Sequence[Episode], total: int) -> str:
        what = "could not be scored" if all(e.outcome is None for e in failed) else "failed"
        limit = f"(max_unscored is {self.limit:g})"
        return f"{len(failed)} of {total} episodes {what} {limit}. {_example(failed)}"


def _example(failed: Sequence[Episode]) -> str:
    episode = next((episode for episode in failed if episode.error), failed[0])
    return f"Task {episode.task_id!r}:\n{episode.error or 'Its outcome was None.'}".strip()
