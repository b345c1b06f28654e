"""Keeping the garbage collector off the million objects that PyTorch and Transformers create."""

import gc
import sys
from importlib import import_module

from apprentice.recipe.code import has_run_users_code


def preload(module: str = "apprentice.launch") -> None:
    """Import a heavy module. What exists by then stays until the exit, so it is never searched."""
    if module not in sys.modules:
        gc.disable()
        try:
            import_module(module)
        finally:
            gc.freeze()
            gc.enable()


def before_exit() -> None:
    """The last collection takes a second, but may be what closes a file that a recipe left open.

    Without it Triton, which Transformers imports with a model, prints a page about leaks.
    """
    (gc.unfreeze if has_run_users_code() or "triton" in sys.modules else gc.freeze)()
