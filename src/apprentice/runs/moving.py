"""A run's paths, once it has been moved or copied, alone or with its project."""

from __future__ import annotations

import os
from glob import iglob
from pathlib import Path
from typing import Any

from apprentice.settings import PATH_SETTINGS


def relocated(info: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Each path is tried first as relative to the run, and then as it was."""
    if info["folder"] == str(folder):
        return info

    def follow(path: Any) -> Any:
        if not (isinstance(path, str) and Path(path).anchor == folder.anchor):
            return path
        moved = os.path.normpath(folder / os.path.relpath(path, info["folder"]))
        return moved if exists(moved) else path

    settings = {name: follow(info["settings"][name]) for name in PATH_SETTINGS}
    return info | {
        "folder": str(folder),
        "recipe": follow(info["recipe"]),
        "settings": info["settings"] | settings,
        "sources": {name: own and list(map(follow, own)) for name, own in info["sources"].items()},
    }


def exists(path: str) -> bool:
    """It may be a pattern of files."""
    return os.path.exists(path) or any(iglob(path, recursive=True))


def is_gone(value: object) -> bool:
    """Whether a setting's path, or one of its paths, leads nowhere."""
    paths = value if isinstance(value, list) else [value]
    return any(isinstance(p, str) and os.path.isabs(p) and not exists(p) for p in paths)
