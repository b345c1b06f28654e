"""What the tests of other packages take from `clients`."""

from clients import eventually, user

__all__ = ["eventually", "user"]
