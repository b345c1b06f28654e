"""A text that is erased is nowhere in the run, which goes on working."""

import json
from copy import deepcopy
from functools import partial
from unittest.mock import Mock

import advised
import pytest
from clients import advised_reply, ask, content, give_feedback, left_open, served
from hypothesis import example, given
from hypothesis import strategies as st
from scripted import CHAT
from stored import stored_run

import apprentice
from apprentice import Episode, Step
from apprentice.advice.memory import Memory
from apprentice.runs.writer import claimed
from apprentice.serving.erasing import Erasure


def everything_in(run):
    """The bytes of every file, and what every id spells."""
    files = [file.read_bytes() for file in run.path.rglob("*") if file.is_file()]
    episodes = [*run.episodes(), *run.evaluation("before"), *run.evaluation("after")]
    spelt = [CHAT.template.decode(s.prompt_ids + s.action_ids) for e in episodes for s in e.steps]
    return "\n".join([*(file.decode(errors="replace") for file in files), *spelt]).lower()


@pytest.mark.parametrize(
    ("written", "given", "trace"),
    [
        ("12 Elm Street", "12 elm  street", "elm street"),
        ('Zoë "Q"\nQuibble', 'Zoë "Q" Quibble', "quibble"),
        ("住在南京路 Quibble", "南京路 Quibble", "quibble"),
    ],
)
def test_an_erased_text_is_nowhere(helper, command, tmp_path, written, given, trace):
    stream = advised.tasks("red hat", "the red hat", "blue coat", "green")
    stream[0]["answer"] = written
    recipe = apprentice.load_recipe(tmp_path / "helper.py")
    recipe = recipe.with_settings(tasks=stream, eval_tasks=stream, updates=3, reflection=False)
    run = apprentice.train(recipe.with_settings(checkpoint_every=1), tmp_path / "b" / "run")
    with served(run, tmp_path / "helper.py") as (url, _):
        advised_reply(url, "white", written, user="ann")
        give_feedback(url, advised_reply(url, "black", "hall", share=True), answer=written)
        left_open(url, f"shoe {written}")
    before, lengths = everything_in(run), [len(e.steps[0].prompt_ids) for e in run.episodes()]
    assert "Found in" in command("memory", "erase", run.path, given, "--dry-run")[1]
    assert before.count(trace) == everything_in(run).count(trace) > 5
    code, _, error = command("memory", "erase", run.path, given)
    assert code == 0, error
    assert trace not in everything_in(run)
    assert [len(e.steps[0].prompt_ids) for e in run.episodes()] == lengths
    assert len(apprentice.train(recipe.with_settings(updates=4), run.path).metrics) == 4
    with served(run, tmp_path / "helper.py") as (url, _):
        assert content(ask(url, "black")) == "I recall hall"


def test_a_name_is_not_erased_from_longer_words_and_takes_its_users_entries(helper, command):
    with served(helper) as (url, _):
        advised_reply(url, "red hat", "attic", user="eve")
        advised_reply(url, "blue coat", "seven", share=True)
    assert command("memory", "erase", helper.path, "Eve")[0] == 0
    entries = Memory.open(helper.served_memory_file).entries()
    assert [entry.text for entry in entries] == ["seven", "red hat lesson seven"]
    assert "attic" not in everything_in(helper)


def test_a_stored_run_is_erased_and_what_is_left_is_named(command, tmp_path):
    run = stored_run("served", tmp_path)
    (run.path / "notes.txt").write_text("It is ten euros.")
    code, said, error = command("memory", "erase", run.path, "ten euros")
    assert "1 entries of memories, 2 records" in said and code == 1 and "notes.txt" in error
    assert everything_in(run).count("ten euros") == 1
    assert "3 to" in command("memory", "erase", run.path, " ")[2]
    with claimed(run.serving_folder):
        assert "Another process" in command("memory", "erase", run.path, "large")[2]


@pytest.mark.parametrize(
    ("name", "holding", "other"),
    [
        ("Иван", "Это Иван.", "на диване"),
        ("иван", "«иван»", "диван"),
        ("Ann", "“Ann”", "Annélie"),
        ("Zoë", "a\nZoe\u0308!", "Zoëlla"),
        ("राम", "श्री राम", "रामायण"),
        ("Eve", "我是Eve的", "seven"),
        ("南京路", "住在南京路上", "南京"),
        ("김철수", "김철수는", "김철"),
        ("555", "№555a", "15556"),
    ],
)
def test_a_text_is_found_as_whole_words_in_any_script(name, holding, other):
    holds = Erasure(name)._holds
    assert holds(holding) and holds(json.dumps(holding))
    assert not holds(other) and not holds(json.dumps(other))


def growing(pieces):
    steps, ids = [], []
    for piece in map(CHAT.template.encode_text, pieces):
        steps.append(Step(ids, piece))
        ids = ids + piece
    return steps


@example([["so ", "Eve", "ry"]])
@given(st.lists(st.lists(st.sampled_from(["Eve", "ry", " ", "E", "ve"]), max_size=6), max_size=3))
def test_steps_that_continue_each_other_are_erased_as_each_would_be_alone(conversations):
    erase = partial(Erasure("Eve")._of_episode, tokenizer=CHAT.template.tokenizer)
    together = [step for pieces in conversations for step in growing(pieces)]
    alone = deepcopy(together)
    erase(Episode(0, together))
    for step in alone:
        erase(Episode(0, [step]))
    assert together == alone


def test_a_long_episode_without_the_text_is_decoded_once():
    backend = Mock(wraps=CHAT.template.tokenizer.backend_tokenizer)
    Erasure("Eve")._of_episode(Episode(0, growing(["Adam "] * 50)), Mock(backend_tokenizer=backend))
    assert sum(len(call.args[0]) for call in backend.decode.call_args_list) == 250
