"""Answer shoppers' questions (ProductQA), with a memory, SQL and an expert.

`tasks` and `eval_tasks` take a product group's folder, or a folder of groups. Each group is a
stream. The outcome is the score: accuracy, less the cost of advice.
"""

import html
import json
import random
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, Self

from apprentice import Recipe, Score, ToolCall, ToolEnv, UserError
from apprentice.tasks import Splits, read_records
from apprentice.tools import Database

Task = dict[str, Any]

NOTHING, _TEXT = "none", "TEXT COLLATE NOCASE"
CHEAPEST = re.compile("cheapest|least expensive|most affordable")
ASIN = re.compile(r"\b(?=[A-Z]*\d)[A-Z\d]{10}\b")


def read_questions(source: str) -> Iterator[Task]:
    folder = Path(source)
    files = [folder / "qa.jsonl"] if (folder / "qa.jsonl").exists() else folder.glob("*/qa.jsonl")
    if not (groups := sorted(file.parent for file in files)):
        raise UserError(
            f"{source} holds no ProductQA group, which is a folder with qa.jsonl, metadata.json "
            "and schema.json. Get them from data/ in github.com/bytarnish/AGILE, and set tasks "
            "and eval_tasks."
        )
    for group in groups:
        try:
            parts = [json.loads((group / f).read_bytes()) for f in ("schema.json", "metadata.json")]
            catalogue = json.dumps(parts)  # as text, which all its tasks can share and none change
            for record in read_records(group / "qa.jsonl"):
                yield _task(record, group.name, catalogue)
        except (KeyError, TypeError, ValueError, AttributeError, sqlite3.Error) as error:
            raise UserError(f"{group} is not laid out as a ProductQA group ({error!r}).") from None


def _task(record: dict[str, Any], group: str, catalogue: str) -> Task:
    extra, answer = record.get("extra_data") or {}, record["short_answer"]
    task = {
        "id": f"{group}/{record['id']}",
        "group": group,
        "catalogue": catalogue,
        "asin": record["asin"],
        "type": record["type"],
        "question": record["question"].strip(),
    }
    if task["asin"] not in opened(catalogue).products:
        raise ValueError(f"{task['id']} is about {task['asin']}, which metadata.json lacks")
    if record["type"] != "search_qa":
        if not answer.strip():  # saying nothing would be right
            raise ValueError(f"{task['id']} has a blank short_answer")
        # An earlier question predicts an answer far better than the rule that it rests on does.
        return task | {"answer": answer.strip(), "lesson": f'{task["question"]} "{answer.strip()}"'}
    matches = [product["asin"] for product in answer]
    clauses = _clauses(extra["sql"], task["question"], list(opened(catalogue).columns))
    return task | {
        "answer": matches[0] if matches else NOTHING,
        "matches": matches,
        "query": f"SELECT product_id FROM products {clauses} LIMIT 1",
        "explanation": clauses,
        "lesson": f"{task['question']} {clauses}",
    }


def _clauses(reference: str, question: str, columns: list[str]) -> str:
    """The WHERE and ORDER BY of a reference query, which is MySQL's, always written the same way.

    If a query had several spellings, its probability would say little about whether it is right.
    """
    text = re.sub(
        r'"[^"]*"(, "[^"]*")+', lambda m: ", ".join(sorted(re.findall('"[^"]*"', m[0]))), reference
    )
    text = re.sub(r'"([^"]*)"', lambda quoted: _literal(quoted[1]), text)
    text = re.sub(r"FROM `?\w+`?", "FROM products", re.sub(r"NOT (\w+) =", r"\1 !=", text))
    where, _, order = re.sub(r"\s*(LIMIT 1)?;?\s*$", "", text).partition(" ORDER BY ")
    places = {name: place for place, name in enumerate(columns)}
    conditions = re.split(r" AND (?=\w+ (?:[<>=!]|IN))", where.partition(" WHERE ")[2])
    where = " AND ".join(sorted(conditions, key=lambda one: places.get(one.split(" ")[0], 0)))
    order = order or ("price ASC" if CHEAPEST.search(question) else "")
    return " ".join(f"{k} {v}" for k, v in {"WHERE": where, "ORDER BY": order}.items() if v)


class Catalogue:
    """A group's products."""

    def __init__(self, text: str):
        self.schema, self.products = json.loads(text)
        # Features with a unit are numbers stored as text, which would sort 9 after 10.
        self.columns = {_column(name): name for name in ["title", *self.schema]}
        declared = ", ".join(
            f'"{column}" {"NUMERIC" if "unit" in self.schema.get(name, ()) else _TEXT}'
            for column, name in self.columns.items()
        )
        with closing(sqlite3.connect(":memory:")) as db:
            db.execute(f"CREATE TABLE products (product_id TEXT, {declared})")
            db.executemany(
                f"INSERT INTO products VALUES (?{', ?' * len(self.columns)})",
                [[asin, *map(p.get, self.columns.values())] for asin, p in self.products.items()],
            )
            self.database = Database(db.serialize(), max_rows=3)

    def describe(self, asin: str) -> str:
        product = self.products[asin]
        known = (f"{_column(k)}={product[k]}" for k in self.schema if product.get(k) is not None)
        return f"{html.unescape(product['title'])}\n{', '.join(known)}"

    def mentioned(self, question: str) -> str:
        """The columns and values that the question names, spelt as a query needs them."""
        words, found = _words(question), []
        for name, feature in self.schema.items():
            values = sorted(v for v in feature.get("choices") or () if v not in ("yes", "no"))
            named = [_literal(value) for value in values if set() < _words(value) <= words]
            measure = _words(f"{name} {feature['unit']}") - {"of"} if "unit" in feature else set()
            if named or measure & words or _words(name) <= words:
                found.append(f"{_column(name)} {', '.join(named)}".strip())
        return "; ".join(found)

    def choices(self) -> str:
        listed = {name: feature.get("choices") for name, feature in self.schema.items()}
        return "".join(f"{_column(k)}: {', '.join(v)}\n" for k, v in listed.items() if v)


opened = cache(Catalogue)


def _words(text: str) -> set[str]:
    return {word.rstrip("es") for word in re.findall(r"[^\W\d_]+|\d+", text.lower())} - {""}


def _literal(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def _column(feature: str) -> str:
    return re.sub(r"\W", "_", feature.lower())


def grade(answer: str, task: Task) -> Score:
    if task["type"] != "search_qa":
        right = answer.lower().split() == task["answer"].lower().split()
        return Score(float(right), {f"{task['type']}/accuracy": right})
    found, gave_up = set(ASIN.findall(answer)), answer.lower().strip(". ") == NOTHING
    right = bool(found) and found <= set(task["matches"]) if task["matches"] else gave_up
    # A sixth of searches have no match, so giving up is right for free. This shows it happening.
    return Score(float(right), {"search_qa/accuracy": right, "search_qa/none": gave_up})


def is_instructive(task: Task) -> bool:
    """Most questions are about facts that the prompt lacks, from which there is little to learn."""
    return task["type"] != "fact_qa" or random.Random(task["id"]).random() < 0.35


class ProductQA(Recipe):
    sql: bool = True
    """Whether the agent may query the group's products."""
    list_choices: bool = False
    """Whether the prompt lists each feature's values: better queries, for some 300 tokens."""

    def prepare(self, splits: Splits) -> Self:
        return self.with_settings(env=self.environment, demonstrator=self.demonstrate)

    def environment(self, task: Task) -> ToolEnv:
        catalogue = opened(task["catalogue"])
        # From what all questions share to what one has alone, so that the tree computes it once.
        prompt = (
            f"{catalogue.choices() if self.list_choices else ''}"
            f"Product: {catalogue.describe(task['asin'])}\n\n{task['question']}"
        )
        if mentioned := catalogue.mentioned(task["question"]):
            prompt += f"\nMentioned: {mentioned}"
        return ToolEnv(
            prompt,
            [catalogue.database.sql] if self.sql else [],
            system="Answer in a word or two. Recommend a product_id from table products, or none.",
            outcome=lambda answer: grade(answer, task),
        )

    def demonstrate(self, task: Task) -> Iterator[ToolCall | str]:
        answer = task["answer"]
        if self.sql and "query" in task:
            yield ToolCall("sql", {"query": task["query"]})
            shown = ASIN.findall(opened(task["catalogue"]).database.sql(task["query"]))
            answer = next((asin for asin in shown if asin in task["matches"]), answer)
        yield answer


recipe = ProductQA(
    model="ibm-granite/granite-4.0-350m",
    tasks="productqa/train",
    eval_tasks="productqa/test",
    reader=read_questions,
    train_on=is_instructive,
    eval_limit=2000,
    expert="dataset",
    memory=True,
    stream_field="group",
    stream_batch=16,
    memory_scope="asin",
    share_lessons=True,
    memory_entries=2,
    memory_similarity=0.7,
    validation_share=0.3,
    calibration_limit=1000,
    imitation_examples=1800,
    imitation_batch_size=12,
    updates=12,
    learning_rate=2e-5,  # faster, RL makes every guess sure, and good ones no longer stand out
    tasks_per_update=24,
    group_size=6,
    max_turns=3,
    max_turn_tokens=96,
)
