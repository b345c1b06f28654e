import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

from apprentice import recipes

PUBLIC = {"apprentice", *(f"apprentice.{name}" for name in ("envs", "rewards", "tasks", "tools"))}


@pytest.mark.parametrize(
    "file", sorted(Path(recipes.__file__).parent.glob("*.py")), ids=lambda f: f.stem
)
def test_a_built_in_recipe_imports_only_public_names_and_other_recipes(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not [name for name in node.names if name.name.startswith("apprentice.")]
        elif isinstance(node, ast.ImportFrom) and re.match(r"apprentice(?!\.recipes)", node.module):
            assert node.module in PUBLIC
            assert {name.name for name in node.names} <= {*import_module(node.module).__all__}
