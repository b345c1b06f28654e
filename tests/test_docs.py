"""The manual's examples run, and its tables keep up with the code."""

import re
from pathlib import Path

import scripted

import apprentice
from apprentice.algorithms.catalogue import ALGORITHMS
from apprentice.settings import FREE_ON_RESUME, Settings

ROOT = Path(__file__).parent.parent


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def example(name, containing):
    blocks = re.findall(r"```python\n(.*?)```", read(name), re.DOTALL)
    return next(block for block in blocks if containing in block)


def test_the_readmes_recipe_is_short_and_trains(tmp_path, model_folder, out):
    source = example("README.md", "Recipe(")
    assert len(source.splitlines()) <= 20
    (tmp_path / "warehouse.py").write_text(source)
    recipe = apprentice.load_recipe(tmp_path / "warehouse.py")
    solved = scripted.episode(
        ['<call>stock {"item": "part 1"}', "37"], env=lambda _: recipe.env(recipe.tasks[1])
    )
    assert (scripted.results(solved), solved.outcome) == (["37"], 1)
    run = apprentice.train(recipe.with_settings(model=model_folder, updates=1), out)
    held_out = len(recipe.split_tasks().evaluation)
    assert (run.summary["after"]["n"], run.metrics[0]["unscored"]) == (held_out, 0)


def test_the_example_environment_plays():
    names = {}
    exec(example("docs/recipes.md", "class Guess"), names)
    assert scripted.episode(["3", "7"], env=lambda _: names["Guess"]({"answer": 7})).reward == 0.9


def test_the_example_agent_plays_over_http():
    names = {}
    exec(example("docs/your-agent.md", "over_http"), names)

    async def agent(policy, _):
        return await names["agent"](policy, {"question": "Where?", "answer": "Rome"})

    assert scripted.episode(["Rome"], agent=agent).outcome == 1


def test_the_example_algorithm_trains(recipe, out):
    names = {"recipe": recipe}
    exec(example("docs/algorithms.md", "above_median"), names)
    assert apprentice.train(names["recipe"], out).metrics[0]["grad_norm"] > 0


def test_every_setting_and_algorithm_is_documented():
    page = read("docs/settings.md")
    assert [name for name in Settings.model_fields if f"`{name}`" not in page] == []
    assert set(re.findall(r"`(\w+)` †", page)) == FREE_ON_RESUME
    assert [name for name in ALGORITHMS if f"| `{name}`" not in read("docs/algorithms.md")] == []
