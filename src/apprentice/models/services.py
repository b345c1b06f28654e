"""What a model server's failure means: wait, give up on one request, or stop the run."""

import math
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

from apprentice.errors import InfrastructureError, Refusal, StopRun

FEWEST_FAILURES = 8
PATIENCE = {"never answered": 3.0, "gone": 15.0, "failing": 120.0}
"""Seconds of nothing but failures, after which a server is dead. One that still sends errors gets
longest, because a few requests may be the cause."""

_OVERFLOW = re.compile(r"context.(?:length|size|window)|maximum model length|prompt is too long")
"""OpenAI's code, and the words of vLLM, SGLang, llama.cpp and Anthropic, which have none."""


class PromptOverflow(ValueError):
    """The prompt is longer than the model's context. That is no outage, and trying again fails."""


class Barred(Refusal):
    """The key, the model's name or the account is at fault."""


class Service:
    """One model on one server, as all episodes together find it."""

    def __init__(self, name: str, key: str | None = None):
        """Servers quote a `key` that they refuse, and errors are kept in the run, so it is cut."""
        self.name, self._key, self._lock = name, key, threading.Lock()
        self._has_answered, self._failures, self._since = False, 0, 0.0

    def answered(self) -> None:
        with self._lock:
            self._has_answered, self._failures = True, 0

    def failure(
        self, cause: str, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> Exception:
        """What to raise. A request that had no response has no `status`."""
        shown = cause.replace(self._key, "[key]") if self._key else cause
        message, wait = f"{self.name} failed: {shown}", retry_after(headers or {})
        if status in (400, 413, 422) and _OVERFLOW.search(cause.lower()):
            self.answered()
            return PromptOverflow(message)
        is_barred = status in (401, 404) or "insufficient_quota" in cause
        if not is_barred and (status == 429 or wait is not None):  # alive, but busy
            return InfrastructureError(message, retry_after=wait)
        if self._is_dead(is_gone=is_barred or status is None):
            return StopRun(f"{message}\nEvery recent request has failed, so the run stops.")
        if is_barred:
            return Barred(message)
        return (Refusal if status in (400, 403, 413, 422) else InfrastructureError)(message)

    def _is_dead(self, is_gone: bool) -> bool:
        with self._lock:
            if not self._failures:
                self._since = time.monotonic()
            self._failures += 1
            state = "never answered" if not self._has_answered else "gone" if is_gone else "failing"
            lasted = time.monotonic() - self._since
            return self._failures >= FEWEST_FAILURES and lasted >= PATIENCE[state]


def retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds, from OpenAI's `retry-after-ms`, or from HTTP's seconds or date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if 0 <= (seconds := float(headers.get(name, "")) * unit) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    return None
