"""Nothing that is trained on is ever held out."""

import json
import random

import pytest
from stored import EXPECTED, stored_run

import apprentice
from apprentice import Recipe, UserError
from apprentice.checks.overlap import overlap
from apprentice.core.seeds import digest
from apprentice.recipe.reopening import as_trained
from apprentice.tasks import identity


def questions(count, start=0):
    return [{"question": f"Double {n}.", "answer": 2 * n} for n in range(start, start + count)]


def split(tasks, **settings):
    return Recipe(model="m", env=print, tasks=tasks, **settings).split_tasks()


def asked(tasks):
    return {" ".join(task.data["question"].lower().split()) for task in tasks}


@pytest.mark.parametrize("count", [2, 30, 500])
def test_neither_order_nor_seed_nor_ids_move_a_task(count):
    tasks, settings = questions(count), {"eval_limit": 9, "eval_every": int(count > 2)}
    others = [
        task | {"id": f"t{n}"} for n, task in enumerate(random.Random(0).sample(tasks, count))
    ]
    one, other = split(tasks, **settings), split(others, seed=5, **settings)
    assert one.train and one.evaluation and len(one.everything()) == count
    for side in ("train", "validation"):
        assert asked(getattr(one, side)) == asked(getattr(other, side))
    assert asked(one.evaluation) == asked(split(tasks[::-1], seed=5, **settings).evaluation)


def test_few_tasks_give_the_share_asked_for_and_many_keep_their_sides():
    assert [len(split(questions(n), eval_share=0.2).evaluation) for n in (2, 30, 99)] == [1, 6, 20]
    before, after = split(questions(1000)), split(questions(1500))
    assert 70 < len(before.evaluation) < 130
    assert asked(before.evaluation) == asked(after.evaluation) & asked(before.everything())


@pytest.mark.parametrize("name", ["id", "task_id", "UUID"])
def test_copies_stay_on_one_side(name):
    copies = [{"question": t["question"].upper() + " ", "answer": "other"} for t in questions(40)]
    tasks = [task | {name: n} for n, task in enumerate(questions(40) * 2 + copies)]
    splits = split(tasks, eval_every=1)
    assert len(splits.evaluation) == 12
    assert not asked(splits.train) & asked(splits.evaluation + splits.validation)


@pytest.mark.parametrize(
    "task", [lambda n: {"id": n}, lambda n: {"q": "Guess.", "answer": n}, lambda _: {}]
)
def test_tasks_that_differ_only_in_id_or_answer_are_still_split(task):
    assert len(split([task(n) for n in range(20)]).evaluation) == 2


def test_two_seeds_are_scored_on_the_same_given_tasks():
    one, other = (
        split(questions(3), eval_tasks=questions(50, 9), eval_limit=5, seed=n) for n in (0, 1)
    )
    assert one.evaluation == other.evaluation


@pytest.fixture
def recipe(recipe):
    return recipe.with_settings(tasks=questions(20), eval_tasks=None, updates=0)


def test_a_run_inherits_the_sides_of_those_that_it_starts_from(recipe, tmp_path):
    first = apprentice.train(recipe, tmp_path / "a")
    trained, held = (
        asked(side) for side in (recipe.split_tasks().train, recipe.split_tasks().evaluation)
    )
    between = recipe.with_settings(tasks=questions(5, 50), start_from=first.path)
    second = apprentice.train(between, tmp_path / "b")
    later = recipe.with_settings(
        tasks=questions(40), start_from=second.path, seed=7, eval_share=0.5, eval_every=1
    )
    splits = later.split_tasks()
    assert held <= asked(splits.evaluation) and trained <= asked(splits.train)


def test_validation_after_a_run_that_trained_on_everything_takes_held_out_tasks(recipe, tmp_path):
    first = apprentice.train(recipe.with_settings(eval_tasks=questions(4, 30)), tmp_path / "a")
    again = recipe.with_settings(start_from=first.path, eval_tasks=questions(4, 30), eval_every=1)
    assert [len(side) for side in vars(again.split_tasks()).values()] == [20, 2, 2, 0, 0]
    second = apprentice.train(again, tmp_path / "b")
    others = again.with_settings(eval_tasks=questions(4, 60)).of_run(second.path)
    assert len(others.split_tasks().evaluation) == 4
    with pytest.raises(UserError, match="trained on all these tasks"):
        again.with_settings(eval_tasks=None).split_tasks()


def test_a_run_of_format_1_hands_its_sides_on(tmp_path):
    run = stored_run("stopped", tmp_path)
    recipe = apprentice.load_recipe(run.info["recipe"]).with_settings(start_from=run.path, seed=0)
    splits, expected = recipe.split_tasks(), EXPECTED["stopped"]
    assert [task.id for task in splits.evaluation] == expected["evaluation"]
    assert [task.id for task in splits.validation] == expected["validation"]


def test_reordered_tasks_do_not_resume(recipe, out):
    tasks = [task | {"id": n} for n, task in enumerate(questions(20))]
    recipe = recipe.with_settings(tasks=tasks, eval_tasks=questions(2, 30), eval_every=1)
    apprentice.train(recipe, out)
    with pytest.raises(UserError, match="their order differs"):
        apprentice.train(recipe.with_settings(tasks=tasks[::-1], updates=1), out)


def test_an_overlap_between_given_files_is_in_the_summary(recipe, tmp_path):
    first = apprentice.train(recipe.with_settings(eval_tasks=questions(4, 17)), tmp_path / "a")
    assert (first.summary["overlap"]["shared"], first.summary["overlap"]["of"]) == (3, 4)
    later = recipe.with_settings(
        tasks=questions(5, 50), eval_tasks=questions(2), start_from=first.path
    )
    assert "start_from" in apprentice.train(later, tmp_path / "b").summary["overlap"]["message"]


def test_a_column_called_id_in_any_case_names_tasks(tmp_path):
    (tmp_path / "t.csv").write_text("ID,question\nx,a\ny,b\n")
    assert sorted(task.id for task in split(tmp_path / "t.csv").everything()) == ["x", "y"]


def test_an_evaluation_keeps_the_runs_split_under_another_seed(command, recipe_file, out):
    command("train", recipe_file, "--out", out, "--set", "eval_tasks=none")
    scores = (json.loads(command("eval", out, "--json", "--set", f"seed={n}")[1]) for n in (0, 1))
    assert next(scores) == next(scores)
    assert "eval_share cannot change" in command("eval", out, "--set", "eval_share=0.5")[2]


def test_a_data_frame_gives_tasks_and_half_an_emoji_names_its_task():
    import pandas

    assert asked(split(pandas.DataFrame(questions(9))).everything()) == asked(
        split(questions(9)).everything()
    )
    with pytest.raises(UserError, match="Task 'odd'"):
        split([{"id": "odd", "question": "Hi \ud83d"}, {}])


def test_a_repeated_question_stays_on_one_side_whatever_else_its_rows_hold():
    tickets = [task | {"ticket": n, "date": n % 7} for n, task in enumerate(questions(100) * 3)]
    splits = split(tickets, eval_every=1)
    assert not asked(splits.train) & asked(splits.evaluation + splits.validation)
    # A question that most tasks share is not what tells them apart.
    passages = [{"question": f"Is it {n % 2}?", "passage": n} for n in range(300)]
    assert 15 < len(split(passages).evaluation) < 45


def test_the_split_and_the_search_for_overlap_digest_each_task_once(monkeypatch):
    digested = []
    monkeypatch.setattr(identity, "digest", lambda key: digested.append(key) or digest(key))
    assert overlap(split(questions(300))) is None
    assert len(digested) == 300


def test_train_on_thins_the_training_tasks_and_no_others():
    tasks, settings = questions(200), {"eval_every": 1}
    whole = split(tasks, **settings)
    thinned = split(tasks, train_on=lambda task: task["answer"] % 4 == 0, **settings)
    assert thinned.train == [task for task in whole.train if task.data["answer"] % 4 == 0]
    assert (thinned.validation, thinned.evaluation) == (whole.validation, whole.evaluation)
    assert len(thinned.everything()) == 200
    with pytest.raises(UserError, match="train_on chooses none"):
        split(tasks, train_on=lambda _: False)


@pytest.mark.parametrize(("use", "count"), [({"eval_every": 1}, 20), ({"expert": "dataset"}, 60)])
def test_validation_can_take_evaluation_tasks_that_are_then_never_scored(use, count):
    tasks, given = questions(50), questions(300, 1000)
    limits = {"eval_limit": 20, "calibration_limit": 60}
    splits = split(tasks, eval_tasks=given, validate_on="eval_tasks", **limits, **use)
    validated, scorable = asked(splits.validation), asked(splits.evaluation + splits.unused)
    assert (len(splits.train), len(validated), len(scorable)) == (50, count, 300 - count)
    assert not validated & (scorable | asked(splits.train))


@pytest.fixture
def lender(model_folder, tmp_path):
    """A run that validated on some of dev.jsonl, and a way to write other files beside it."""

    def saved(name, tasks):
        (tmp_path / name).write_text("".join(json.dumps(task) + "\n" for task in tasks))
        return str(tmp_path / name)

    (tmp_path / "recipe.py").write_text(
        "from apprentice import Recipe, ToolEnv\n"
        "def env(task): return ToolEnv(task['question'], outcome=len)\n"
        f"recipe = Recipe(model={str(model_folder)!r}, env=env, updates=0, max_turn_tokens=1,"
        f" tasks={saved('train.jsonl', questions(20))!r}, eval_every=1, validate_on='eval_tasks',"
        f" eval_tasks={saved('dev.jsonl', questions(40, 100))!r})"
    )
    run = apprentice.train(apprentice.load_recipe(tmp_path / "recipe.py"), tmp_path / "run")
    return run, saved


def test_a_run_keeps_its_validation_tasks_and_never_scores_them_from_another_file(lender):
    run, saved = lender
    own = as_trained(run, {}, None)[1]
    tagged = [task | {"id": f"t{n}", "level": "hard"} for n, task in enumerate(questions(50, 100))]
    other = as_trained(run, {"eval_tasks": saved("tagged.jsonl", tagged)}, None)[1]
    assert len(own.validation) == 20 and other.validation == own.validation
    assert asked(other.evaluation) == asked(own.evaluation) | {
        f"double {n}." for n in range(140, 150)
    }
    lent = saved("lent.jsonl", [task.data for task in own.validation])
    with pytest.raises(UserError, match="served for validation"):
        as_trained(run, {"eval_tasks": lent}, None)
    with pytest.raises(UserError, match="validate_on cannot change"):
        as_trained(run, {"validate_on": "tasks"}, None)
    saved("dev.jsonl", tagged)
    with pytest.raises(UserError, match="validated on are no longer"):
        as_trained(run, {}, None)


def test_validation_takes_no_evaluation_task_that_an_earlier_run_trained_on(lender):
    settings = {"eval_every": 1, "validate_on": "eval_tasks", "start_from": lender[0].path}
    splits = split(questions(9, 500), eval_tasks=questions(40), **settings)
    assert len(splits.validation) == 10
    assert all(task.data["answer"] >= 40 for task in splits.validation)
