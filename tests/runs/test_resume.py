import json
import shutil
import signal
import subprocess
import sys

import pytest
import tiny
from folders import assert_same_run, contents

import apprentice
from apprentice import Run, UserError
from apprentice.runs.writer import claimed

KILLED = """
import os, pathlib, signal, sys, torch, apprentice
torch.set_num_threads(1)
recipe, out, fatal = sys.argv[1:]
replace = pathlib.Path.replace

def replace_or_die(self, target):
    if str(target).endswith(fatal):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)

pathlib.Path.replace = replace_or_die
recipe = apprentice.load_recipe(recipe)
apprentice.train(recipe.with_settings(updates=6, checkpoint_every=2, imitation_examples=3), out)
"""


def test_a_run_killed_again_and_again_ends_as_the_unbroken_one(recipe, recipe_file, out, tmp_path):
    # Before its first checkpoint, in the middle of writing one, and between two.
    for fatal in ("before.jsonl", "checkpoints/update-000004", "update-000006.jsonl"):
        killed = subprocess.run([sys.executable, "-c", KILLED, recipe_file, out, fatal])
        assert killed.returncode == -signal.SIGKILL
    recipe = recipe.with_settings(updates=6, checkpoint_every=2, imitation_examples=3)
    assert_same_run(apprentice.train(recipe, out), apprentice.train(recipe, tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("first", "settings"),
    [
        (2, {}),
        (3, {"lora_rank": 0}),
        (2, {"algorithm": "dapo"}),
        (
            2,
            {
                "algorithm": "ppo",
                "kl_weight": 0.1,
                "kl_in": "reward",
                "passes": 2,
                "minibatches": 2,
            },
        ),
    ],
)
def test_more_updates_continue_mid_epoch_and_at_its_boundary(
    recipe, out, tmp_path, first, settings
):
    apprentice.train(recipe.with_settings(updates=first, **settings), out)
    recipe = recipe.with_settings(updates=5, **settings)
    assert_same_run(apprentice.train(recipe, out), apprentice.train(recipe, tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora_rank": 8, "seed": 1}, r"lora_rank \(was 4, now 8\), seed"),
        ({"tasks": [{"question": "other"}]}, "tasks .their contents differ"),
        ({"demonstrations": "d.jsonl"}, "imitation is over"),
        ({"updates": 1}, "has made 2 updates"),
        ({"tasks": "missing.jsonl"}, "No file .*missing.jsonl"),
    ],
)
def test_a_refused_resume_names_the_cause_and_leaves_the_run_intact(recipe, out, changes, cause):
    apprentice.train(recipe, out)
    before = contents(out)
    with pytest.raises(UserError, match=cause):
        apprentice.train(recipe.with_settings(**changes), out)
    assert contents(out) == before


def test_a_changed_base_model_is_noticed(recipe, out, tmp_path):
    recipe = recipe.with_settings(model=tiny.save_model(tmp_path / "model"))
    apprentice.train(recipe, out)
    tiny.save_model(tmp_path / "model", seed=1)
    with pytest.raises(UserError, match="base model's weights"):
        apprentice.train(recipe.with_settings(updates=3), out)


def test_a_folder_that_is_in_use_or_holds_other_files_is_refused(recipe, out):
    with claimed(out), pytest.raises(UserError, match="Another process"):
        apprentice.train(recipe, out)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds something else"):
        apprentice.train(recipe, out)
    assert list(contents(out).values()) == [b"mine"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        Run.open(tmp_path)


def test_results_whose_checkpoints_were_deleted_are_not_overwritten(recipe, out):
    apprentice.train(recipe, out)
    shutil.rmtree(out / "checkpoints")
    before = contents(out)
    with pytest.raises(UserError, match="no checkpoints"):
        apprentice.train(recipe, out)
    assert contents(out) == before


def test_a_run_keeps_its_template_when_the_models_changes(recipe, out, tmp_path):
    recipe = recipe.with_settings(model=tiny.save_model(tmp_path / "model"))
    apprentice.train(recipe, out)
    tiny.tokenizer("Changed." + tiny.CHATML).save_pretrained(tmp_path / "model")
    run = apprentice.train(recipe.with_settings(updates=3), out)
    before, after = (run.evaluation(stage)[0].steps[0] for stage in ("before", "after"))
    assert before.prompt_ids == after.prompt_ids


def test_how_the_sampler_batches_changes_no_weight(recipe, out, tmp_path):
    """On a busy machine, late episodes miss a batch, as they do here by running in turn."""
    recipe = recipe.with_settings(updates=4)
    apprentice.train(recipe.with_settings(updates=2), out)
    in_turn = apprentice.train(recipe.with_settings(max_concurrent_episodes=1), out)
    assert_same_run(in_turn, apprentice.train(recipe, tmp_path / "unbroken"))
