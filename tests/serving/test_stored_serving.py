"""A run that a released version served goes on serving, and keeps all that it had."""

import json
import shutil
import sqlite3
from contextlib import closing

import advised
import pytest
from clients import advised_reply, answer, ask, content, eventually, harvested, questions, served
from stored import stored_run

from apprentice import UserError
from apprentice.advice.memory import Memory
from apprentice.models import encoder
from apprentice.serving.journal import Journal


@pytest.fixture
def run(tmp_path):
    return stored_run("served", tmp_path)


def tables(file):
    with closing(sqlite3.connect(file)) as db:
        db.row_factory = sqlite3.Row
        names = {"entries", "questions", "replies"} & {
            row["name"] for row in db.execute("SELECT name FROM sqlite_master")
        }
        return [dict(row) for name in sorted(names) for row in db.execute(f"SELECT * FROM {name}")]


def test_it_serves_with_its_own_weights_and_keeps_every_row(run):
    files = (run.served_memory_file, run.journal_file)
    before, checkpoint = list(map(tables, files)), run.checkpoint() / "memory.sqlite"
    trained = checkpoint.read_bytes()
    with served(run):
        pass
    for old, file in zip(before, files, strict=True):
        assert [{k: new[k] for k in row} for row, new in zip(old, tables(file), strict=True)] == old
    with served(run) as (url, _):
        assert [card["messages"][0]["content"] for card in questions(url)] == ["weight"]
        assert content(advised_reply(url, "cost", "free", model="served-agent")) == "free"
    assert checkpoint.read_bytes() == trained


def test_what_it_served_is_recalled_once_the_expert_shares_it(run, command, monkeypatch, tmp_path):
    def choose(prompt, _):
        return prompt.partition("Answer: ")[2].partition("\n")[0] or "nothing"

    def recalled():
        with served(run) as (url, _):
            asked = ("green", "cost", "size")
            return [content(ask(url, text, "served-agent", user="ann")) for text in asked]

    advised.reply_with(monkeypatch, choose)
    said, tasks, _ = harvested(command, run, tmp_path / "early")
    assert tasks == [] and "not shared them: 2" in said
    assert recalled() == ["5", "nothing", "nothing"]
    assert "Entries shared: 4" in command("memory", "share", run.path)[1]
    assert recalled() == ["5", "ten euros", "large"]
    _, tasks, _ = harvested(command, run, tmp_path / "next")
    assert [task["answer"] for task in tasks] == ["ten euros", "small"]


def test_sharing_leaves_out_later_private_answers_and_keeps_newer_shared_ones(run, command):
    with served(run) as (url, service):
        answer(url, questions(url)[0], "secret")
        advised_reply(url, "cost", "free", share=True, model="served-agent")
        advised_reply(url, "weight", "secret", user="ann", model="served-agent")
        eventually(lambda: not service.journal.unlearned())
    command("memory", "share", run.served_memory_file)
    texts = {entry.text for entry in Memory.open(run.served_memory_file).entries("everyone")}
    assert {"free", "large"} <= texts and not {"secret", "ten euros"} & texts


def test_its_memory_is_edited_after_its_encoder_has_moved(run, command, tmp_path):
    assert command("memory", "correct", run.path, 1, "five")[0] == 0
    moved = shutil.move(run.path.parent.parent / "encoder", tmp_path / "elsewhere")
    encoder._loaded.cache_clear()
    assert "Cannot load the encoder" in command("memory", "add", run.path, "red", "three")[2]
    assert command("memory", "add", run.path, "red", "three", "--encoder", moved)[0] == 0
    listed = command("memory", "list", run.served_memory_file, "--json")[1].splitlines()
    audiences = {entry["text"]: entry["audience"] for entry in map(json.loads, listed)}
    assert [audiences[text] for text in ("five", "three", "large")] == [
        "everyone",
        "everyone",
        "unreviewed",
    ]


def test_a_later_format_is_refused(run):
    for file, read in ((run.served_memory_file, Memory.open), (run.journal_file, Journal)):
        with closing(sqlite3.connect(file)) as db:
            db.execute("PRAGMA user_version = 3")
        with pytest.raises(UserError, match="Upgrade Apprentice"):
            read(file)


@pytest.mark.parametrize(("recalled", "count"), [("", 1), ("Earlier (100% alike): size", 0)])
def test_a_correction_is_not_imitated_beside_entries_that_are_not_on_record(
    run, command, tmp_path, recalled, count
):
    with closing(sqlite3.connect(run.journal_file)) as db, db:
        edit = "json_set(served, '$.by_expert', json('false'), '$.messages[0].content', ?)"
        db.execute(f"UPDATE replies SET served = {edit} WHERE correction = 'small'", [recalled])
    _, tasks, demonstrations = harvested(command, run, tmp_path / "next", "--include-private")
    assert "small" in [task["answer"] for task in tasks] and len(demonstrations) == count
