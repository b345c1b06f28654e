import pytest

import apprentice
from apprentice.runs.writer import RunWriter
from apprentice.tasks.splits import Sides

SET_ASIDE = "damaged-12345678"


@pytest.fixture
def writer(tmp_path):
    return RunWriter(tmp_path, {"format": 2}, Sides())


def save(writer, stage, *numbers):
    for number in numbers:
        (folder := writer.run.checkpoint_folder(number, stage)).mkdir(parents=True)
        (folder / "state.json").write_text("{}")


def left(writer):
    return sorted(folder.name for folder in (writer.run.path / "checkpoints").iterdir())


def test_each_stage_has_its_own_checkpoints(writer):
    save(writer, "imitation", 12, 3)
    save(writer, "update", 0)
    assert list(writer.run.checkpoints("imitation")) == [3, 12]
    assert writer.run.checkpoints() == {0: writer.run.path / "checkpoints" / "update-000000"}


def test_a_stage_keeps_its_newest_checkpoint_until_rl_has_one(writer):
    save(writer, "imitation", 3, 12)
    writer.prune_checkpoints()
    assert left(writer) == ["imitation-000012"]
    save(writer, "update", 0, 1, 2, 3)
    (writer.run.path / "checkpoints" / SET_ASIDE).mkdir()
    writer.prune_checkpoints()
    assert left(writer) == [SET_ASIDE, "update-000000", "update-000002", "update-000003"]


def test_a_new_start_clears_every_stage_but_not_what_was_set_aside(writer):
    save(writer, "imitation", 3, 12)
    (writer.run.path / "checkpoints" / SET_ASIDE).mkdir()
    writer.start("template")
    assert left(writer) == [SET_ASIDE]


def test_a_users_own_folders_among_the_checkpoints_are_left_alone(recipe, out):
    apprentice.train(recipe.with_settings(updates=1), out)
    own = [out / "checkpoints" / name for name in ("keep-000001", "backup-v2", "update-best2")]
    for folder in own:
        folder.mkdir()
    apprentice.train(recipe, out)
    assert all(folder.exists() for folder in own)
