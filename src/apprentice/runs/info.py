"""What run.json says: its paths once the run has moved, and how a recipe differs from it."""

import logging
import os
from collections.abc import Collection
from glob import iglob
from pathlib import Path
from typing import Any

from apprentice.settings import FREE_ON_RESUME, MODEL_SETTINGS, PATH_SETTINGS, Settings

log = logging.getLogger(__name__)


def relocated(info: dict[str, Any], folder: Path) -> dict[str, Any]:
    """For a run that was moved or copied, alone or with its project.

    Each path is tried first as relative to the run, and then as it was.
    """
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


def corrupting_changes(stored: dict[str, Any], info: dict[str, Any]) -> list[str]:
    """Why a run that has learned something cannot go on under this description."""
    old, new = stored["settings"], info["settings"]
    # What a path leads to is known by its contents, so it may move.
    moved = {
        n for n in PATH_SETTINGS if old[n] and new[n] and (n in MODEL_SETTINGS or is_gone(old[n]))
    }
    changes = [
        f"{name} (was {old[name]!r}, now {new[name]!r})"
        for name in new
        if name in old and name not in FREE_ON_RESUME | moved and old[name] != new[name]
    ]
    then, now = (one["sources"].get("demonstrations") for one in (stored, info))
    if then != now and not (now and is_gone(then)):
        changes.append("demonstrations (imitation is over)")
    switched = set(stored["abilities"]).symmetric_difference(info["abilities"])
    changes += [f"{name} (switched on or off)" for name in sorted(switched)]
    if bool(old["eval_every"]) != bool(new["eval_every"]):
        changes.append("eval_every (switching it on or off changes which tasks are trained on)")
    marks = info["fingerprints"]
    differing = [name for name, own in stored["fingerprints"].items() if marks.get(name) != own]
    causes = [f"{n} (their contents differ, or their order)" for n in differing if n != "order"]
    return changes or causes or ["tasks (their order differs)"] * len(differing)


def identity(info: dict[str, Any]) -> object:
    """What must be the same for work that was done under one description to serve another."""
    settings, free = info["settings"], {*FREE_ON_RESUME, *PATH_SETTINGS}
    fixed = [(name, settings[name]) for name in sorted(settings.keys() - free)]
    return fixed, info["fingerprints"], info["code"], Path(settings["start_from"] or "").name


def code_differs(stored: dict[str, Any], info: dict[str, Any]) -> bool:
    """Where no digest of the code is known, as for a built-in recipe, the file's bytes decide."""
    mark = "code" if stored["code"] else "recipe_sha256"
    return stored[mark] not in (None, info[mark])


def warn_of_changes(
    stored: dict[str, Any], info: dict[str, Any], given: Collection[str] = ()
) -> None:
    if code_differs(stored, info):
        log.warning("The recipe file has changed since this run last trained.")
    known = {*stored["settings"], *Settings.model_fields, *given}
    if new := [f"{name}={value}" for name, value in info["settings"].items() if name not in known]:
        log.warning("The run was trained before its recipe had %s.", ", ".join(new))
