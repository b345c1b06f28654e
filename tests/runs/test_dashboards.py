import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import apprentice
from apprentice.core.files import remove


def test_tensorboard_reads_each_update_once_after_a_resume(recipe, out):
    run = apprentice.train(recipe.with_settings(checkpoint_every=1), out)
    remove(run.checkpoint())
    apprentice.train(recipe.with_settings(updates=3), out)
    events = EventAccumulator(str(run.tensorboard_folder)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("outcome")] == [
        (row["update"], pytest.approx(row["outcome"])) for row in run.metrics
    ]
    assert "endings/cut_off" in events.Tags()["scalars"]


def test_weights_and_biases_gets_metrics_and_no_episode(recipe, out, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    run = apprentice.train(recipe.with_settings(wandb_project="trial"), out)
    wandb.teardown()
    (file,) = out.glob("wandb/offline-*/*.wandb")
    sent = file.read_bytes()
    assert all(repr(row["grad_norm"]).encode() in sent for row in run.metrics)
    assert b"trial" in sent and b"Double" not in sent
