"""The manual's page and `apprentice settings` come from the declarations."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

from apprentice import Recipe
from apprentice.cli.settings import default, groups, meaning
from apprentice.recipe.file import parse_overrides

DOCS = Path(__file__).parents[2] / "docs"


def listed(output):
    return re.findall(r"^  (\w+) = ", output, re.MULTILINE)


def test_the_page_is_up_to_date():
    page = runpy.run_path(str(DOCS / "write_settings.py"))["page"]()
    assert (DOCS / "settings.md").read_text(encoding="utf-8") == page, "Run `make docs`."


def test_every_setting_is_in_one_group_and_described_with_its_choices():
    assert sorted(name for *_, names in groups() for name in names) == sorted(Recipe.model_fields)
    for name, field in Recipe.model_fields.items():
        assert field.description, name
        kinds = (field.annotation, *get_args(field.annotation))
        for choice in (c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)):
            assert choice == field.default or f"`{choice}`" in field.description, name


def test_every_default_is_shown_as_set_takes_it():
    recipe = Recipe(model="m", env=print, tasks=[{}])
    shown = [
        f"{name}={default(name)}" for name in Recipe.model_fields.keys() - recipe.model_fields_set
    ]
    assert dict(recipe.with_settings(**parse_overrides(shown))) == dict(recipe)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("critic_warmup", "Only for `ppo`, `pspo`."),
        ("kl_in", "It is refused while kl_weight is 0."),
        ("memory_bonus", "No effect if there is no expert. No effect if asking is not sampled."),
        ("quantize", "Evaluation and serving cannot change it."),
    ],
)
def test_a_meaning_says_when_the_setting_applies(name, ending):
    assert meaning(name).endswith(ending)


@pytest.mark.parametrize(
    ("word", "names"),
    [
        ("gamma", ["gamma"]),
        ("timeout", ["tool_timeout", "episode_timeout"]),
        (
            "Scaling",
            "workers rollout_workers ray_address vllm_url max_staleness importance_cap".split(),
        ),
        ("GPU", ["device", "dtype"]),
    ],
)
def test_the_command_finds_a_name_a_group_or_a_word(command, word, names):
    code, shown, _ = command("settings", word)
    assert (code, listed(shown)) == (0, names)


def test_the_command_shows_default_meaning_and_freedom_on_resume(command):
    shown = " ".join(command("settings", "tool_timeout")[1].split())
    assert "tool_timeout = 60.0 How many seconds" in shown and "when a run resumes" in shown
    assert "resumes" not in command("settings", "gamma")[1]


def test_the_command_says_when_nothing_matches(command):
    code, _, error = command("settings", "zebra")
    assert code == 1 and "No setting mentions 'zebra'" in error


def test_the_command_lists_every_setting_without_torch():
    code = (
        "import sys; from apprentice.cli import app; app(['settings'], standalone_mode=False); "
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, sorted(listed(done.stdout))) == (0, sorted(Recipe.model_fields))


def test_the_help_of_train_leads_to_the_command(command):
    words = re.findall(r"\w+", re.sub(r"\x1b\[[\d;]*m", "", command("train", "--help")[1]))
    assert "apprentice settings" in " ".join(words)
