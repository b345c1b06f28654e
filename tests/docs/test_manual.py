"""The manual's programs and commands run, and its links lead somewhere."""

import shutil
import urllib.request

import manual
import pytest
import scripted
from manual import PAGES, ROOT, Reader

import apprentice
from apprentice import load_recipe
from apprentice.algorithms.catalogue import ALGORITHMS
from apprentice.recipe.file import built_in

TUTORIAL = "docs/tutorial.md"


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def example(page, containing):
    return next(b.text for b in manual.blocks(page) if b.is_program and containing in b.text)


def recipe_of(page, containing, folder):
    (folder / "example.py").write_text(example(page, containing))
    return load_recipe(folder / "example.py")


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, model_folder, encoder_folder):
    """A reader who has finished the tutorial, and the page that the viewer gave them."""
    with Reader(tmp_path_factory.mktemp("tutorial"), model_folder, encoder_folder) as reader:
        reader.follow(TUTORIAL)
        address = manual.ADDRESS.search(reader.printed["apprentice view runs/orders"])[0]
        with urllib.request.urlopen(address) as response:
            return reader, response.read().decode()


def test_the_tutorial_leads_to_a_served_reply(tutorial):
    reader, viewer_page = tutorial
    shown = {command: text for b in manual.blocks(TUTORIAL) for command, text in b.commands}
    beginning = next(b.text for b in manual.blocks(TUTORIAL) if b.language == "csv")
    assert (reader.folder / "tasks.csv").read_text().startswith(beginning)
    assert reader.printed["apprentice check orders.py"].split()[-3:] == [
        "Faults",
        "found:",
        "none.",
    ]
    for command in ("apprentice train orders.py --out runs/orders", "apprentice eval runs/orders"):
        assert "Gain from RL" in reader.printed[command] and "Gain from RL" in shown[command]
    assert "Before and after" in viewer_page
    assert reader.printed["python ask.py"].startswith("Where is order 1002 now? ")


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL])
def test_a_page_can_be_followed(page, tutorial, tmp_path, model_folder, encoder_folder):
    folder = shutil.copytree(tutorial[0].folder, tmp_path / "orders")  # pages may build on it
    with Reader(folder, model_folder, encoder_folder) as reader:
        reader.follow(page)
    if reader.not_installed:
        pytest.skip(f"the rest ran, but {reader.not_installed} cannot be used here")
    recipes = sum(block.is_program and block.defines_recipe for block in manual.blocks(page))
    assert len(reader.runs) + sum(" check " in command for command in reader.printed) >= recipes


@pytest.mark.parametrize("page", PAGES)
def test_python_blocks_compile_and_the_first_is_a_whole_program(page):
    found = [block for block in manual.blocks(page) if block.language == "python"]
    for block in found:
        compile(block.text, page, "exec")
    assert all(block.is_program for block in found[:1])


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_and_anchors_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        return target.exists() and (not anchor or anchor in manual.anchors(target))

    own = [link for link in manual.links(page) if "://" not in link]
    assert [link for link in own if not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(manual.links("README.md")) == {"README.md"}


def test_every_algorithm_and_built_in_recipe_is_documented():
    assert [name for name in ALGORITHMS if f"| `{name}`" not in read("docs/algorithms.md")] == []
    assert [name for name in built_in() if f"`{name}`" not in read("docs/built-in.md")] == []


def test_the_readmes_recipe_is_short_and_pays_for_the_right_answer(tmp_path):
    assert len(example("README.md", "Recipe(").splitlines()) <= 20
    recipe = recipe_of("README.md", "Recipe(", tmp_path)
    solved = scripted.episode(
        ['<call>stock {"item": "part 1"}', "37"], env=lambda _: recipe.env(recipe.tasks[1])
    )
    assert (scripted.results(solved), solved.outcome) == (["37"], 1)


def test_the_example_environment_pays_what_its_page_says(tmp_path):
    recipe = recipe_of("docs/environments.md", "class Guess", tmp_path)
    assert scripted.episode(["3", "7"], env=lambda _: recipe.env({"answer": 7})).reward == 0.9


def test_the_example_agent_plays_over_http(tmp_path):
    recipe = recipe_of("docs/your-agent.md", "over_http", tmp_path)

    async def agent(policy, _):
        return await recipe.agent(policy, {"question": "Where?", "answer": "Rome"})

    assert scripted.episode(["Rome"], agent=agent).outcome == 1


def test_the_example_algorithm_gives_a_gradient(recipe, out, tmp_path):
    own = recipe_of("docs/algorithms.md", "above_median", tmp_path)
    run = apprentice.train(recipe.with_settings(advantage=own.advantage, loss=own.loss), out)
    assert run.metrics[0]["grad_norm"] > 0
