"""The failures that are not bugs in Apprentice."""

from importlib.util import find_spec


class UserError(Exception):
    """A mistake in a setting, file or recipe. The message names the cause."""


class InfrastructureError(Exception):
    """An outage or rate limit in a tool or grader.

    The agent did not cause it, so it never sees it: the call is retried, and then the episode
    is left unscored.
    """


class WorkerLost(Exception):
    """A process that a run cannot do without has died."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def needs_extra(module: str, extra: str, user: str) -> None:
    if not find_spec(module):
        raise UserError(f'{user} needs an extra. In the checkout: pip install ".[{extra}]"')
