import advised
import pytest
from browsers import browser, tab  # noqa: F401

import apprentice

HELPER = """
import advised

recipe = advised.recipe(
    {model!r}, {encoder!r}, tasks=advised.tasks("shoe"), eval_tasks=advised.tasks("size"), updates=0
)
"""


@pytest.fixture
def prompts():
    """All that the helper's model has read."""
    return []


@pytest.fixture
def helper(tmp_path, model_folder, encoder_folder, monkeypatch, out, prompts):
    """A run whose agent answers from its memory if it can, and otherwise, or told "anew", asks."""

    def choose(prompt, seed):
        prompts.append(prompt)
        if "Earlier (" in prompt and "Write a short lesson" not in prompt and "anew" not in prompt:
            return "I recall " + prompt.partition("Answer: ")[2].split()[0]
        return advised.always_asking(prompt, seed)

    advised.reply_with(monkeypatch, choose)
    (file := tmp_path / "helper.py").write_text(
        HELPER.format(model=model_folder, encoder=encoder_folder)
    )
    return apprentice.train(apprentice.load_recipe(file), out)
