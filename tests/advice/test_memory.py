import json
import shutil
import sqlite3
from contextlib import closing

import advised
import numpy as np
import pytest
import tiny
from advised import prompt, tasks
from typer.testing import CliRunner

import apprentice
from apprentice import UserError
from apprentice.advice.advisor import Advisor
from apprentice.advice.memory import Entry, Memory
from apprentice.cli import app
from apprentice.runs.writer import claimed
from apprentice.tasks import Task


def texts(memory):
    return [entry.text for entry in memory.entries()]


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.stdout


def test_recall_equals_sentence_transformers_own_search(make, encoder_folder):
    from sentence_transformers import SentenceTransformer, util

    rng = np.random.default_rng(0)
    words = "red green blue black white hat coat shoe cost size weight".split()
    stored = [" ".join(rng.choice(words, 30)) + f" {n}" for n in range(100)]
    question = "red red red hat hat size"
    memory = Memory(encoder_folder)
    memory.add([Entry("answer", text, str(n)) for n, text in enumerate(stored)])
    asked = [Task(0, {"question": question})]
    (briefing,) = Advisor(make(tasks=[{}], memory_entries=4), asked, memory).brief(asked)
    encoder = SentenceTransformer(encoder_folder)
    (hits,) = util.semantic_search(encoder.encode(question), encoder.encode(stored), top_k=4)
    assert [int(entry.text) for entry, _ in briefing.recalled] == [h["corpus_id"] for h in hits]
    assert [c for _, c in briefing.recalled] == pytest.approx([h["score"] for h in hits])


@pytest.mark.parametrize(
    ("second", "kept"),
    [
        (Entry("answer", "red  hat 1", "new"), ["new"]),
        (Entry("answer", "hat, red, 1", "Old"), ["old"]),
        (Entry("answer", "hat, red, 1", "new"), ["old", "new"]),
        (Entry("answer", "red hat 2", "old"), ["old", "old"]),
        (Entry("answer", "blue hat 1", "old"), ["old", "old"]),
        (Entry("answer", "red hat 1", "new", scope="other"), ["old", "new"]),
        (Entry("answer", "red hat 1", "new", stream="other"), ["old", "new"]),
    ],
)
def test_only_near_duplicates_merge(encoder_folder, second, kept):
    memory = Memory(encoder_folder)
    memory.add([Entry("answer", "red hat 1", "old"), second])
    assert texts(memory) == kept


def test_the_newer_of_two_like_lessons_stays_but_a_correction_outlasts_it(encoder_folder):
    memory = Memory(encoder_folder)
    memory.add([Entry("lesson", "q", "hat is red"), Entry("lesson", "r", "hat is not red")])
    assert texts(memory) == ["hat is not red"]
    memory.correct(1, "a hat is red")
    memory.add([Entry("lesson", "s", "hat is never red")])
    assert texts(memory) == ["a hat is red"]


def test_a_persons_edits_reach_the_resumed_run(make, asking, out):
    stream = tasks("red hat", "blue coat", "red hat blue coat")
    recipe = make(tasks=stream, eval_tasks=stream, reflection=False, memory_entries=5)
    run = apprentice.train(recipe.with_settings(checkpoint_every=1), out)
    assert (
        command("memory", "list", out, "--containing", "BLUE") == "2 answer blue coat -> secret1x\n"
    )
    command("memory", "correct", out, 1, "mended")
    command("memory", "delete", out, 2)
    command("memory", "add", out, "coat hat", "added")
    listed = command("memory", "list", out, "--json").splitlines()
    assert [json.loads(line)["text"] for line in listed] == ["mended", "added"]
    for folder in run.checkpoints().values():
        assert b"secret" not in (folder / "memory.sqlite").read_bytes()
    with claimed(out), pytest.raises(UserError, match="Another process"):
        command("memory", "delete", out, 1)
    with pytest.raises(UserError, match="no entry 2"):
        command("memory", "delete", out, 2)
    episode = next(apprentice.train(recipe.with_settings(updates=3), out).episodes(3))
    shown = prompt(episode.steps[0])
    assert "mended" in shown and "added" in shown and "secret" not in shown


def test_a_memory_written_by_hand_serves_a_recipe_with_no_expert(make, monkeypatch, tmp_path, out):
    advised.reply_with(monkeypatch, lambda text, _: "seven" if "Answer: seven" in text else "no")
    stream = [{"question": "red hat size?", "answer": "seven"}]
    recipe = make(tasks=stream, eval_tasks=stream, expert=None, start_memory=tmp_path / "m.sqlite")
    command(
        "memory", "add", recipe.start_memory, "red hat", "seven", "--encoder", recipe.memory_encoder
    )
    assert apprentice.train(recipe, out).summary["after"]["outcome"] == 1
    moved = shutil.copytree(recipe.memory_encoder, tmp_path / "moved")
    again = apprentice.train(recipe.with_settings(memory_encoder=moved), tmp_path / "again")
    assert again.summary["after"]["outcome"] == 1
    other = tiny.save_encoder(tmp_path / "encoder", reverse=True)
    with pytest.raises(UserError, match="need memory_encoder="):
        apprentice.train(recipe.with_settings(memory_encoder=other), tmp_path / "other")


def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes " * 100)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.execute("CREATE TABLE orders (id)")
    for name in ("notes.txt", "shop.db"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(UserError, match="as a memory"):
            command("memory", "add", tmp_path / name, "question", "answer")
        assert (tmp_path / name).read_bytes() == before


def test_the_cost_curve(make, asking, tmp_path, out):
    stream = tasks("red hat", "blue coat")
    recipe = make(tasks=stream, eval_tasks=stream, updates=0)
    run = apprentice.train(recipe, out)
    file = tmp_path / "again.py"
    file.write_text(
        f"import advised\nrecipe = advised.recipe('m', 'e', tasks={stream}, eval_tasks={stream})"
    )
    scores = json.loads(command("eval", out, "--recipe", file, "--costs", "0.5,0.1", "--json"))
    assert [(s["cost"], s["outcome"]) for s in scores["costs"]] == [(0.1, 0.9), (0.5, 0.5)]
    assert scores["costs"][1]["baselines"]["always_ask"]["outcome"] == 0.5
    assert run.cost_plot_file.stat().st_size
    assert "never ask" in command("eval", out, "--recipe", file)


def test_a_corrected_answer_takes_its_lesson_along(encoder_folder):
    memory = Memory(encoder_folder)
    memory.add([Entry("answer", "hat", "red"), Entry("lesson", "hat", "hat red")])
    memory.add([Entry("lesson", "coat", "coat red")])
    memory.correct(1, "blue")
    assert texts(memory) == ["blue", "coat red"]


@pytest.mark.parametrize("wording", ["hat cost", "Hat COST", "the hat, cost?"])
def test_the_lesson_of_a_replaced_answer_goes_with_it(encoder_folder, wording):
    memory = Memory(encoder_folder)
    memory.add([Entry("answer", "hat cost", "10"), Entry("lesson", "coat", "coat is red")])
    memory.add([Entry("answer", wording, "10"), Entry("lesson", wording, "the cost is 10")])
    memory.add([Entry("answer", "hat cost", "10")])
    assert "the cost is 10" in texts(memory)
    memory.add([Entry("answer", "hat cost", "12"), Entry("lesson", "hat cost", "the cost is 12")])
    assert texts(memory) == ["12", "coat is red", "the cost is 12"]


def test_a_stale_lesson_is_not_recalled_and_other_scopes_keep_theirs(make, encoder_folder):
    memory = Memory(encoder_folder)
    for shop in ("north", "south"):
        kinds = {"answer": "10", "lesson": "hat cost is 10"}
        memory.add([Entry(kind, "hat cost", text, scope=shop) for kind, text in kinds.items()])
    memory.add([Entry("answer", "hat cost", "12", scope="north")])
    asked = [Task(shop, {"question": "hat cost", "shop": shop}) for shop in ("north", "south")]
    briefed = Advisor(make(tasks=[{}], memory_scope="shop"), asked, memory).brief(asked)
    recalled = [[entry.text for entry, _ in briefing.recalled] for briefing in briefed]
    assert recalled == [["12"], ["10", "hat cost is 10"]]


def test_advice_that_a_correction_overrules_leaves_no_lesson(encoder_folder):
    memory = Memory(encoder_folder)
    memory.add([Entry("answer", "hat cost", "12", corrected=True)])
    memory.add([Entry("answer", "hat cost", "10"), Entry("lesson", "hat cost", "the cost is 10")])
    assert texts(memory) == ["12"]


def test_an_entry_that_no_task_could_recall_is_refused(make, asking, out):
    stream = tasks("red hat", shop="north")
    apprentice.train(make(tasks=stream, eval_tasks=stream, stream_field="shop", updates=0), out)
    with pytest.raises(UserError, match="no task has --stream=''"):
        command("memory", "add", out, "question", "answer")


def test_a_run_does_not_resume_from_an_edited_start(make, asking, encoder_folder, tmp_path, out):
    Memory(encoder_folder).save(file := tmp_path / "m.sqlite")
    recipe = make(tasks=tasks("red hat"), eval_tasks=tasks("red hat"), start_memory=file)
    apprentice.train(recipe, out)
    command("memory", "add", file, "red hat", "seven")
    with pytest.raises(UserError, match="start_memory"):
        apprentice.train(recipe.with_settings(updates=3), out)


def test_a_new_lesson_replaces_the_older_ones_of_its_question(encoder_folder):
    memory = Memory(encoder_folder)
    others = [{"corrected": True}, {"scope": "north"}, {"stream": "b"}, {"audience": "user:ann"}]
    kept = [Entry("lesson", "cost", f"it is {n}", **other) for n, other in enumerate(others)]
    kept.append(Entry("lesson", "size", "it is 9"))
    memory.add([*kept, Entry("lesson", "cost", "it is 10")])
    memory.add([Entry("lesson", "cost", "it is 12")])
    assert texts(memory) == [*(entry.text for entry in kept), "it is 12"]
