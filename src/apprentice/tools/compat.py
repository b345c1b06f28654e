"""Uses of CPython's private interface."""

import sys
from pathlib import Path


def interpreter() -> str:
    """The real program. A virtual environment may hold a copy, which cannot run outside it."""
    return str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
