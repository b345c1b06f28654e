"""Whose fault a failed episode is, and what the model pays for its own.

Training, evaluation and `apprentice check` all go by this one rule.
"""

import errno
import re
import socket
from collections.abc import Iterator, Sequence
from math import fsum

from apprentice.episode import Blame, Episode, by_group
from apprentice.errors import GraderFailed, InfrastructureError, UserError
from apprentice.settings import Settings

_OUTAGES = (InfrastructureError, ConnectionError, TimeoutError, BlockingIOError, socket.gaierror)
_UNREACHABLE = (errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTUNREACH, errno.EHOSTDOWN)
# HTTP clients and database drivers share no base class, but they agree on words.
_OUTAGE_CLASS = re.compile(
    r"(Connect|Connection|Network|Transport|RateLimit|Lock|SSL)(Error|Exception)$"
    r"|Time[oO]ut|TimedOut|Deadlock|LockNotAvailable|IncompleteRead"
)
_DATABASE_OUTAGE = re.compile(
    r"database (table |schema )?is (locked|busy)|connection |could not connect|server closed"
)


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that its traceback would show."""
    waiting, seen = [error], set()
    while waiting:
        if id(error := waiting.pop()) not in seen:
            seen.add(id(error))
            yield error
            behind = error.__cause__ if error.__suppress_context__ else error.__context__
            waiting += [behind] if behind else []
            waiting += error.exceptions if isinstance(error, BaseExceptionGroup) else []


def is_outage(error: BaseException) -> bool:
    return any(map(_is_outage_itself, causes(error)))


def _is_outage_itself(error: BaseException) -> bool:
    classes = [kind.__name__ for kind in type(error).__mro__]
    holders = (error, getattr(error, "response", None))
    statuses = [getattr(own, name, None) for own in holders for name in ("status_code", "status")]
    return (
        isinstance(error, _OUTAGES)
        or (isinstance(error, OSError) and error.errno in _UNREACHABLE)
        or any(map(_OUTAGE_CLASS.search, classes))
        or any(isinstance(code, int) and (code == 429 or 500 <= code < 600) for code in statuses)
        or ("OperationalError" in classes and bool(_DATABASE_OUTAGE.match(str(error))))
    )


def blame_for(error: BaseException, follows_a_reply: bool) -> Blame:
    if is_outage(error):
        return Blame.OUTAGE
    if not follows_a_reply or any(isinstance(cause, UserError) for cause in causes(error)):
        return Blame.RECIPE
    graders = any(isinstance(cause, GraderFailed) for cause in causes(error))
    return Blame.GRADER if graders else Blame.MODEL


def count_failures(episodes: Sequence[Episode], settings: Settings) -> None:
    """Give an outcome to the episodes that the model made fail."""
    graded = [episode for episode in episodes if episode.outcome is not None]
    # Where outcomes are negative, a crash must not be the best way to end.
    floor = min([settings.failure_outcome, *(episode.outcome or 0.0 for episode in graded)])
    groups_graded = {episode.group for episode in graded}
    for group in by_group(episodes):
        # A task that is played once, as in an evaluation, has the other tasks as its siblings.
        grader_works = group[0].group in groups_graded or (len(group) == 1 and bool(graded))
        for episode in group:
            if episode.blame is Blame.GRADER and grader_works:
                episode.blame = Blame.MODEL
            if episode.blame is Blame.MODEL:
                episode.outcome, episode.role_outcomes = floor, {}


def charge_for_failures(episodes: Sequence[Episode], settings: Settings) -> None:
    """Put each such episode's reward `failure_cost` below that of every sibling that ended well."""
    for group in by_group(episodes):
        sound = [e for e in group if e.outcome is not None and e.blame is not Blame.MODEL]
        for episode in (e for e in group if e.blame is Blame.MODEL):
            last = episode.last_action or episode.steps[-1]
            # Roles are compared apart, so it must be last within the failing role as well.
            lead = max(
                _reward(episode, role)
                - min([settings.failure_outcome, *(_reward(other, role) for other in sound)])
                for role in (None, last.role)
            )
            last.add_reward(-lead - settings.failure_cost, "failure")


def _reward(episode: Episode, role: str | None) -> float:
    outcome = episode.role_outcomes.get(role or "", episode.outcome or 0.0)
    return outcome + fsum(step.reward for step in episode.steps if role in (None, step.role))
