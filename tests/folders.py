"""Comparing run folders, and making them in a process of their own."""

import pytest
import torch
from safetensors.torch import load_file

import apprentice


def train(recipe_file, out, settings, started):
    torch.set_num_threads(1)
    recipe = apprentice.load_recipe(recipe_file).with_settings(**settings)
    started.set()
    apprentice.train(recipe, out)


def assert_same_run(one, other):
    def without_timing(run):
        varying = ("seconds", "logprob_gap", "tokens_sampler", "entropy")
        return [{k: v for k, v in row.items() if not k.startswith(varying)} for row in run.metrics]

    for file in one.checkpoint().glob("*.safetensors"):
        expected = load_file(other.checkpoint() / file.name)
        torch.testing.assert_close(load_file(file), expected, atol=0, rtol=0)
    assert without_timing(one) == without_timing(other)
    # Estimated from the sampler's log-probs, whose last bits depend on how replies were batched.
    entropies = [[row["entropy"] for row in run.metrics] for run in (one, other)]
    assert entropies[0] == pytest.approx(entropies[1], abs=1.5e-3)
    assert one.summary == other.summary


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}
