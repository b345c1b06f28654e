"""What serving has collected reaches the next run whole, and what is private stays so."""

import json
import shutil

import advised
import pytest
import tiny
from clients import (
    advised_reply,
    answer,
    ask,
    content,
    eventually,
    give_feedback,
    harvested,
    has_to_ask,
    left_open,
    questions,
    served,
    user,
)

import apprentice
from apprentice.advice.memory import Memory


def pairs(tasks):
    return [(task["question"], task["answer"]) for task in tasks]


def recipe_of(run, **settings):
    return apprentice.load_recipe(run.path.parent / "helper.py").with_settings(**settings)


def test_harvest_leaves_private_answers_out_and_counts_them(helper, command, tmp_path):
    history = [*user("red hat"), {"role": "assistant", "content": "secret"}, *user("white")]
    with served(helper) as (url, _):
        advised_reply(url, "blue coat", "hall", share=True, user="ann")
        advised_reply(url, "red hat", "secret", user="ann")
        give_feedback(url, ask(url, "the red hat", user="ann"), score=1)
        give_feedback(url, ask(url, "", "run", messages=history), answer="snow")
        give_feedback(url, advised_reply(url, "green", "secret2"), answer="secret3")
        answer(url, left_open(url, "black", user="bob"), "secret4")
    said, tasks, shown = harvested(command, helper, tmp_path / "next")
    assert (pairs(tasks), shown) == ([("blue coat", "hall")], []) and "not shared them: 5" in said
    _, tasks, _ = harvested(command, helper, tmp_path / "all", "--include-private")
    assert {"secret", "secret3", "secret4"} < {task["answer"] for task in tasks}


def test_harvest_follows_the_experts_word_on_a_correction(helper, command, tmp_path):
    with served(helper) as (url, _):
        advised_reply(url, "red hat", "attic", share=True)
        give_feedback(url, ask(url, "a red hat"), score=1)
        give_feedback(url, ask(url, "the red hat"), answer="roof")
        said, *records = harvested(command, helper, tmp_path / "early")
        assert "roof" not in json.dumps(records) and "not confirmed" in said
        answer(url, questions(url)[0], "garage", share=True)
    _, tasks, (_, shown) = harvested(command, helper, tmp_path / "next")
    assert [task["answer"] for task in tasks] == ["attic", "I recall attic", "garage"]
    prompt, reply = (message["content"] for message in shown["messages"])
    assert reply == "garage" and "the red hat Answer: garage" in prompt and "attic" not in prompt


def test_harvest_is_whole_and_trains_as_it_is_written(helper, command, tmp_path):
    def fields(_):
        return {"colour": "any"}

    def env(task):
        return advised.env(task | {"question": f"{task['question']} {task['colour']}"})

    stream = advised.tasks("shoe", shop="north", colour="red")
    settings = {"env": env, "task_from_question": fields, "stream_field": "shop"}
    recipe = recipe_of(helper, tasks=stream, eval_tasks=stream, **settings)
    run = apprentice.train(recipe, tmp_path / "shops" / "run")
    north = {"task": {"shop": "north"}}
    with served(run, tmp_path / "helper.py", env=env, task_from_question=fields) as (url, service):
        advised_reply(url, "red hat", "attic", share=True, **north)
        give_feedback(url, ask(url, "green", "run"), answer="grass")
        answer(url, left_open(url, "blue coat", **north), "hall", share=True)
        eventually(lambda: not service.journal.unlearned())
    said, tasks, _ = harvested(command, run, folder := tmp_path / "next")
    assert pairs(tasks) == [("red hat", "attic"), ("green", "grass"), ("blue coat", "hall")]
    assert "callers had left, and also became tasks: 1" in said
    files = {name: folder / f"{name}.jsonl" for name in ("tasks", "demonstrations")}
    again = recipe.with_settings(**files, updates=1, tasks_per_update=3)
    (row,) = apprentice.train(again, tmp_path / "again").metrics
    assert row["unscored"] == 0


@pytest.mark.parametrize("setting", ["start_from", "start_memory"])
def test_a_new_run_keeps_all_that_was_taught(helper, prompts, caplog, tmp_path, setting):
    with served(helper) as (url, _):
        advised_reply(url, "blue coat", "hall", share=True)
        advised_reply(url, "red hat", "private", user="ann")
    apprentice.train(recipe_of(helper, updates=1), helper.path)
    prompts.clear()
    stream = advised.tasks("red hat", "the blue coat", prefix="new")
    recipe = recipe_of(helper, tasks=stream, eval_tasks=stream, updates=2, **{setting: helper.path})
    run = apprentice.train(recipe.with_settings(eval_memory="trained"), tmp_path / "new" / "run")
    assert "6 entries of an earlier run. 2 of them are private" in caplog.text
    assert "private" not in str(prompts) and "Answer: hall" in str(prompts)
    with served(run, tmp_path / "helper.py") as (url, _):
        asked = [("red hat", "ann"), ("red hat", "bob"), ("blue coat", None), ("shoe", None)]
        said = [content(ask(url, question, user=name)).split()[-1] for question, name in asked]
    assert said == ["private", "new0x", "hall", "secret0x"]


def test_start_from_shows_no_task_its_own_answer_and_brings_nothing_back(helper, command, tmp_path):
    stream = advised.tasks("red hat", "blue coat")
    recipe = recipe_of(helper, tasks=stream, updates=2, reflection=False)
    first = apprentice.train(recipe, tmp_path / "first" / "run")
    with served(first, tmp_path / "helper.py"):
        pass
    command("memory", "delete", first.served_memory_file, 2)
    other = tiny.save_encoder(tmp_path / "other", reverse=True)
    recipe = recipe.with_settings(start_from=first.path, memory_encoder=other, updates=1)
    second = apprentice.train(recipe, tmp_path / "second" / "run")
    assert all("Earlier" not in advised.prompt(e.steps[0]) for e in second.episodes())
    entries = Memory.open(second.checkpoint_folder(0) / "memory.sqlite").entries()
    assert [entry.text for entry in entries] == ["secret0x"]
    shutil.rmtree(first.path)
    apprentice.train(recipe.with_settings(updates=1), second.path)
    with served(second, tmp_path / "helper.py") as (url, _):
        assert content(ask(url, "red hat")) == "I recall secret0x" and has_to_ask(url, "blue coat")


def test_a_run_without_a_memory_says_what_it_leaves_behind(helper, caplog, tmp_path):
    with served(helper) as (url, _):
        advised_reply(url, "blue coat", "hall", share=True)
    apprentice.train(recipe_of(helper, start_from=helper.path, memory=False), tmp_path / "new")
    assert "2 entries stay behind" in caplog.text


@pytest.mark.parametrize("shares_all", [False, True])
def test_a_correction_that_is_private_in_the_memory_is_private_in_a_harvest(
    helper, command, tmp_path, shares_all
):
    with served(helper, options={"shares_all": shares_all}) as (url, _):
        give_feedback(url, advised_reply(url, "red hat", None, user="ann"), answer="secret")
        give_feedback(url, advised_reply(url, "green", None), answer="grass")
    with served(helper, memory=False) as (url, _):
        give_feedback(url, advised_reply(url, "white", None, user="ann"), answer="snow")
    said, tasks, shown = harvested(command, helper, tmp_path / "next")
    assert [task["answer"] for task in tasks] == ["secret"] * shares_all + ["grass", "snow"]
    assert shares_all or ("not shared them: 1" in said and "secret" not in str(shown))


def test_harvest_leaves_out_what_was_replaced_or_deleted(helper, command, tmp_path):
    anew = [{"role": "system", "content": "Ask anew."}, *user("red hat")]
    with served(helper) as (url, service):
        advised_reply(url, "red hat", "attic", share=True)
        give_feedback(url, ask(url, "red hat"), answer="attic")
        advised_reply(url, "", "garage", share=True, messages=anew)
        give_feedback(url, advised_reply(url, "green", None, user="ann"), answer="moss")
        give_feedback(url, ask(url, "green", user="ann"), answer="grass")
        answer(url, left_open(url, "black", user="bob"), "grass")
        eventually(lambda: not service.journal.unlearned())
        (late,) = (e for e in service.memory.entries("user:bob") if e.kind == "answer")
    command("memory", "delete", helper.served_memory_file, late.id)
    said, tasks, _ = harvested(command, helper, tmp_path / "next", "--include-private")
    assert pairs(tasks) == [("green", "grass")] and "deleted their answers: 4" in said


def test_a_served_task_is_read_in_any_letter_case_as_its_table_was(recipe_file, out):
    source = recipe_file.read_text().replace('task["question"]', 'task["Question"]')
    recipe_file.write_text(source.replace('"question":', '"Question":'))
    with served(apprentice.train(apprentice.load_recipe(recipe_file), out)) as (url, _):
        assert ask(url, "Double 2.")[0] == 200
