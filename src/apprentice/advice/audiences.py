"""Who may recall an entry of the memory. A caller is an audience of one."""

EVERYONE = "everyone"
NOBODY = "nobody"
"""A caller that gave no name, and so cannot be known again."""
TERMINAL = "terminal"
"""The person at `apprentice chat`."""
UNREVIEWED = "unreviewed"
"""Served under format 1, which kept neither who asked nor whether others may have the answer."""

_USER = "user:"


def caller_named(user: str | None) -> str:
    """The prefix keeps a user from posing as another kind of audience."""
    return f"{_USER}{user}" if user and user.strip() else NOBODY


def user_of(audience: str) -> str | None:
    return audience.removeprefix(_USER) if audience.startswith(_USER) else None


def is_known(caller: str) -> bool:
    return caller == TERMINAL or user_of(caller) is not None
