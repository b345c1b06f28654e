import json

import pytest
import scripted

import apprentice
from apprentice import UserError, load_recipe
from apprentice.cli.check import audit_recipe
from apprentice.recipes import medmcqa, productqa

CHEAP, DEAR = "B00000000A", "B00000000B"


def search(number, sql, matches):
    return {
        "id": f"search_qa_{number}",
        "asin": CHEAP,
        "type": "search_qa",
        "question": "Find a hat.",
        "short_answer": [{"asin": asin, "title": "Hat"} for asin in matches],
        "extra_data": {"sql": f"SELECT product_id FROM `hats` {sql};"},
    }


@pytest.fixture
def groups(tmp_path):
    fact = {"id": "fact_qa_0", "asin": CHEAP, "type": "fact_qa", "question": "Is the hat red?"}
    fact |= {"short_answer": "Yes", "long_answer": "It is red. All over.", "extra_data": None}
    questions = [
        fact,
        search(0, 'WHERE brim_style = "o\'wide" ORDER BY price LIMIT 1', [CHEAP]),
        search(1, "WHERE price > 99", []),
        search(2, "", [CHEAP, DEAR]),
    ]
    schema = {"price": {"unit": "dollar"}, "Brim Style": {"choices": ["O'Wide", "flat"]}}
    products = {
        asin: {"title": "Hat &amp; band", "price": price, "Brim Style": "O'Wide"}
        for asin, price in ((DEAR, "10"), (CHEAP, "9"))
    }
    for name in ("hats", "caps"):
        (folder := tmp_path / "groups" / name).mkdir(parents=True)
        (folder / "qa.jsonl").write_text("\n".join(map(json.dumps, questions)))
        (folder / "schema.json").write_text(json.dumps(schema))
        (folder / "metadata.json").write_text(json.dumps(products))
    return tmp_path / "groups"


def test_productqa_reads_a_group_or_a_folder_of_them(groups):
    assert [len(list(productqa.read_questions(f))) for f in (groups, groups / "hats")] == [8, 4]
    with pytest.raises(UserError, match="holds no ProductQA group"):
        list(productqa.read_questions(groups.parent))


def test_productqa_names_a_question_whose_answer_is_blank(groups):
    file = groups / "hats" / "qa.jsonl"
    file.write_text(file.read_text().replace('"Yes"', '" "'))
    with pytest.raises(UserError, match="hats/fact_qa_0 has a blank"):
        list(productqa.read_questions(file.parent))


def test_a_reference_query_runs_and_compares_prices_as_numbers(groups):
    task = list(productqa.read_questions(groups / "hats"))[1]
    call, answer = productqa.recipe.demonstrate(task)
    replies = [f"<call>sql {json.dumps(call.arguments)}", answer]
    played = scripted.episode(replies, env=lambda _: productqa.recipe.environment(task))
    assert (scripted.results(played), played.outcome) == ([f"product_id\n{CHEAP}"], 1)
    assert "Hat & band\nprice=9, brim_style=O'Wide" in played.messages[1]["content"]


@pytest.mark.parametrize(
    "sql",
    [
        'WHERE NOT brim_style = "flat" AND price < 12 AND title IN ("b", "a, c")',
        'WHERE title IN ("a, c", "b") AND price < 12 AND brim_style != "flat" ORDER BY price ASC',
    ],
)
def test_reference_queries_that_mean_the_same_are_demonstrated_alike(groups, sql):
    question = "The cheapest o'wide one under 12 dollars?"
    record = search(0, f"{sql} LIMIT 1", []) | {"question": question}
    (groups / "hats" / "qa.jsonl").write_text(json.dumps(record))
    (task,) = productqa.read_questions(groups / "hats")
    assert task["query"] == (
        "SELECT product_id FROM products WHERE title IN ('a, c', 'b') AND price < 12 "
        "AND brim_style != 'flat' ORDER BY price ASC LIMIT 1"
    )
    assert productqa.opened(task["catalogue"]).mentioned(question) == "price; brim_style 'O''Wide'"


@pytest.mark.parametrize(
    ("number", "answer", "right"),
    [
        (0, "yes", 1),
        (0, "yes no", 0),
        (1, f"{CHEAP}, {DEAR}", 0),
        (1, "none", 0),
        (2, "None.", 1),
        (2, "", 0),
        (2, "yes", 0),
        (3, DEAR, 1),
        (3, f"{CHEAP} or {DEAR}", 1),
    ],
)
def test_productqa_grading(groups, number, answer, right):
    task = list(productqa.read_questions(groups / "hats"))[number]
    assert productqa.grade(answer, task).outcome == right


def exam(tmp_path, *labels):
    options = {"opa": "One", "opb": "Two  (2)", "opc": "Three", "opd": "Four", "exp": None}
    records = [{"id": n, "question": "Which?", "cop": c, **options} for n, c in enumerate(labels)]
    (tmp_path / "exam.jsonl").write_text("\n".join(map(json.dumps, records)))
    return str(tmp_path / "exam.jsonl")


@pytest.mark.parametrize("labels", [(2, 4), (1, 0), ("2", "3")])
def test_medmcqa_counts_options_as_the_file_does(tmp_path, labels):
    task = next(medmcqa.read_questions(exam(tmp_path, *labels)))
    right, wrong = ["B", "b)", "B) Two (2)", task["answer"]], ["A", "B or C", "B) Three", "Both"]
    assert [medmcqa.grade(answer, task) for answer in right + wrong] == [1] * 4 + [0] * 4


@pytest.mark.parametrize(("labels", "cause"), [((0, 4), "mixes"), ((-1,), "test split")])
def test_medmcqa_refuses_labels_that_it_cannot_trust(tmp_path, labels, cause):
    with pytest.raises(UserError, match=cause):
        list(medmcqa.read_questions(exam(tmp_path, *labels)))


@pytest.mark.parametrize("name", ["productqa", "medmcqa", "helpdesk"])
def test_it_imitates_and_trains(name, groups, tmp_path, model_folder, encoder_folder, out):
    sources = {"productqa": groups, "medmcqa": exam(tmp_path, 1, 2, 3, 4)}.get(name)
    recipe = load_recipe(name).with_settings(
        **dict.fromkeys(("tasks", "eval_tasks") if sources else (), sources),
        model=model_folder,
        memory_encoder=encoder_folder,
        imitation_examples=4,
        updates=1,
        tasks_per_update=2,
        eval_limit=4,
        max_turn_tokens=4,
    )
    assert {finding.kind for finding in audit_recipe(recipe, 4).findings} <= {"shared tasks"}
    after = apprentice.train(recipe, out).summary["after"]
    assert after["n"] == 4
    assert after["baselines"]["always_ask"]["outcome"] == pytest.approx(1 - recipe.advice_cost)
