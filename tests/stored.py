"""Runs that a released version wrote, in a project folder that has since been moved."""

import json
import shutil
from pathlib import Path

from apprentice import Run

STORED = Path(__file__).parent / "runs" / "stored"
NAMES = ("stopped", "critic", "roles", "served")
EXPECTED = json.loads((STORED / "runs-1" / "expected.json").read_text())
"""What the release itself computed."""


def stored_run(name, folder):
    project = shutil.copytree(STORED, folder / "project")
    return Run.open(project / "runs-1" / name)
