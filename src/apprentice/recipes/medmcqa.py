"""Answer medical exam questions (MedMCQA), with a memory and an expert who costs 0.4.

As in the AGILE paper, evaluation starts from the memory that training filled.
"""

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from apprentice import Recipe, ToolEnv, UserError
from apprentice.tasks import read_records

Task = dict[str, Any]

LETTERS = "ABCD"


def read_questions(source: str) -> Iterator[Task]:
    """The makers count the right option from 1, and the Hub's copy from 0."""
    records = list(read_records(source))
    labels = [_label(record, source, number) for number, record in enumerate(records, 1)]
    if {0, 4} <= set(labels):
        raise UserError(f"{source} mixes two ways of counting: cop is both 0 and 4.")
    is_hubs = source.startswith("hf:") or source.lower().endswith(".parquet")
    first = 0 if 0 in labels or (is_hubs and 4 not in labels) else 1
    for record, label in zip(records, labels, strict=True):
        options = [str(record[f"op{letter.lower()}"]).strip() for letter in LETTERS]
        explanation = textwrap.shorten(record.get("exp") or "", 160, placeholder="")
        yield {
            "id": record.get("id"),
            "question": record["question"].strip(),
            "options": options,
            # With its text, since a remembered letter says nothing about another question.
            "answer": f"{LETTERS[label - first]}) {options[label - first]}",
            "explanation": explanation,
        }


def _label(record: dict[str, Any], source: str, number: int) -> int:
    if missing := [name for name in ("question", "opa", "opb", "opc", "opd") if name not in record]:
        raise UserError(f"{source}, record {number}, is no MedMCQA question: it lacks {missing}.")
    if str(record.get("cop")).strip() not in set("01234"):
        raise UserError(
            f"{source}, record {number}, has no label (cop is {record.get('cop')!r}). "
            "MedMCQA's test split has none and cannot be scored; use its validation split."
        )
    return int(record["cop"])


def grade(answer: str, task: Task) -> float:
    """One letter, alone or with its own option's text. Anything more could be a second guess."""
    letter, _, option = task["answer"].partition(") ")
    words = r"\s+".join(map(re.escape, option.split()))
    return float(bool(re.fullmatch(rf"\(?{letter}([).:]?\s*|[).:]\s*{words}\.?)", answer, re.I)))


def env(task: Task) -> ToolEnv:
    options = (f"{letter}) {text}" for letter, text in zip(LETTERS, task["options"], strict=True))
    return ToolEnv(
        "\n".join([task["question"], *options]),
        system="Answer with the letter of the right option.",
        outcome=lambda answer: grade(answer, task),
    )


recipe = Recipe(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks="hf:openlifescienceai/medmcqa:train",
    eval_tasks="hf:openlifescienceai/medmcqa:validation",
    reader=read_questions,
    env=env,
    eval_limit=300,
    expert="dataset",
    advice_cost=0.4,
    memory=True,
    eval_memory="trained",
    stream_batch=32,
    demonstrator=lambda task: [task["answer"][0]],
    imitation_examples=300,
    imitation_batch_size=4,
    updates=10,
    tasks_per_update=16,
    group_size=4,
    max_turn_tokens=64,
)
