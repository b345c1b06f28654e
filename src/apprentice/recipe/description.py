"""What a run records of its recipe."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from apprentice.core.redaction import has_credentials
from apprentice.recipe.file import built_in
from apprentice.recipe.recipe import SOURCE_SETTINGS, Recipe
from apprentice.runs.run import FORMAT, memory_file
from apprentice.tasks.splits import Splits


def describe(recipe: Recipe, folder: Path, splits: Splits | None = None) -> dict[str, Any]:
    """The contents of run.json. Code is named and hashed, never stored."""
    file = recipe.origin.file
    sources = {name: getattr(recipe, name) for name in SOURCE_SETTINGS}
    fingerprints = splits.fingerprints() if splits else {}
    if splits and recipe.memory and recipe.start_memory:  # every evaluation reads it again
        stored = memory_file(recipe.start_memory).read_bytes()
        fingerprints["start_memory"] = hashlib.sha256(stored).hexdigest()[:16]
    # A checkpoint holds the state of an own objective, as it does that of an ability.
    added = [getattr(own, "__name__", "") for own in (*recipe.abilities, recipe.objective) if own]
    return {
        "format": FORMAT,
        "apprentice": version("apprentice-rl"),
        "folder": str(folder),
        # A built-in recipe goes by its name, which outlives the installation.
        "recipe": file and {path: name for name, path in built_in().items()}.get(file, str(file)),
        "recipe_sha256": file and hashlib.sha256(recipe.origin.source).hexdigest(),
        "code": recipe.origin.code_digest,
        "set_from_python": recipe.code_from_python(),
        "settings": recipe.plain_settings(),
        "abilities": [name for name in ("expert", "memory") if getattr(recipe, name)] + added,
        "sources": {
            name: items
            for name, items in sources.items()
            if items is None or all(isinstance(i, str) and not has_credentials(i) for i in items)
        },
        "fingerprints": fingerprints,
    }
