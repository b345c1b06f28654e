"""A limit on the share of a server's requests that go to the expert."""

import math
from collections import deque
from collections.abc import Callable

_RECENT = 200
_MOST_SAVED = 10.0
"""In questions, so that a quiet spell does not pay for a flood."""


class Budget:
    """The share is never passed. Within it, the drafts with the least confidence go first."""

    def __init__(self, share: float):
        self.share, self._saved = share, 0.0
        self._recent: deque[list[float]] = deque(maxlen=_RECENT)

    def for_request(self) -> Callable[[float], bool]:
        """Count a request. The result says whether a draft of that confidence may go."""
        self._saved = min(self._saved + self.share, _MOST_SAVED)
        self._recent.append(own := [math.inf])

        def permits(confidence: float) -> bool:
            own[0] = confidence
            less_sure = sum(other < confidence for (other,) in self._recent)
            is_needy = less_sure < self.share * len(self._recent) or self._saved == _MOST_SAVED
            self._saved -= (is_permitted := is_needy and self._saved >= 1 - 1e-9)
            return is_permitted

        return permits
