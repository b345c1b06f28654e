"""The failures that are not bugs in Apprentice."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


class UserError(Exception):
    """A mistake in a setting, file or recipe. The message names the cause."""


class StopRun(UserError):
    """A mistake that one episode finds, and that would spoil them all. It ends the run at once."""


class BrokenReference(UserError, ValueError):
    """A grader was given a right answer that is missing, empty or NaN."""


class InfrastructureError(Exception):
    """An outage or rate limit in a tool or grader.

    The agent did not cause it, so it never sees it. A call that is safe to repeat is tried again,
    after `retry_after` seconds if the service names them. Then the episode is left unscored.
    """

    def __init__(self, *arguments: object, retry_after: float | None = None):
        super().__init__(*arguments)
        self.retry_after = retry_after


class Refusal(InfrastructureError):
    """The service would give the same answer again."""


class GraderFailed(Exception):
    """A grader raised twice on one answer. Its exception is the cause of this one."""


class WorkerLost(Exception):
    """A learner has died, and new ones have the base weights."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def needs_extra(module: str, extra: str, user: str) -> None:
    if not find_spec(module):
        raise UserError(f'{user} needs an extra. In the checkout: pip install ".[{extra}]"')


def require(module: str, extra: str) -> Any:
    """Import a module that comes with one of Apprentice's extras."""
    needs_extra(module.partition(".")[0], extra, module)
    return import_module(module)
