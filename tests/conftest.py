import sys
from functools import partial

import pytest
import tiny
import torch
from hypothesis import settings

from apprentice import cli, load_recipe
from apprentice.settings import Settings

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # tiny models gain nothing from more

RECIPE = '''
from apprentice import Recipe, ToolCall, ToolEnv

def double(number: int) -> int:
    """Double a number."""
    return 2 * number

def env(task):
    # A random model is never right, so it is paid for something that it does by chance.
    return ToolEnv(
        task["question"],
        tools=[double],
        outcome=lambda answer: sum(c.isalnum() for c in answer) / 6,
    )

def demonstrator(task):
    messages = yield ToolCall("double", {{"number": task["id"]}})
    yield messages[-1]["content"]

recipe = Recipe(
    model={model!r},
    env=env,
    tasks=[{{"id": n, "question": f"Double {{n}}."}} for n in range(6)],
    eval_tasks=[{{"id": n, "question": f"Double {{n}}."}} for n in range(10, 17)],
    demonstrator=demonstrator,
    imitation_examples=0,
    updates=2,
    tasks_per_update=2,
    group_size=4,
    max_turn_tokens=6,
    lora_rank=4,
    learning_rate=1e-2,
    device="cpu",
)
'''


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=4, help="How many runs to kill at random.")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def recipe_file(tmp_path, model_folder):
    file = tmp_path / "recipe.py"
    file.write_text(RECIPE.format(model=model_folder))
    return file


@pytest.fixture
def recipe(recipe_file):
    return load_recipe(recipe_file)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(autouse=True)
def private_index_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("apprentice.tools.indexes.user_cache_path", lambda _: tmp_path / "indexes")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("apprentice.agents.calling.RETRY_DELAYS", (0, 0))


@pytest.fixture(autouse=True)
def helpers_on_the_cpu(monkeypatch):
    """On a GPU they would run in bf16, and the oracles are in fp32."""
    monkeypatch.setattr("apprentice.helper_models.Settings", partial(Settings, device="cpu"))


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["apprentice", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run
