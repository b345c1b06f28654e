"""Answer multi-hop questions (HotpotQA, 2WikiMultihopQA, MuSiQue) by searching their paragraphs.

The paragraphs of all the given files are pooled into one index. The outcome is exact match,
by SQuAD's rule, as in the data sets' papers.
"""

import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from apprentice import Ending, Recipe, Reply, Score, ToolCall, ToolEnv, Transition, UserError
from apprentice.rewards import squad_exact_match, squad_f1
from apprentice.tasks import Splits, read_records
from apprentice.tools import BM25Index, DenseIndex, Index, Passage, Searcher

Task = dict[str, Any]

SPARE_SEARCH_SHARE = 0.15


def read_questions(source: str) -> Iterator[Task]:
    """Tasks in one layout, from the makers' files or from the Hub's copies."""
    for number, record in enumerate(read_records(source), 1):
        try:
            yield _task(record)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{source}, record {number}, is not a labelled HotpotQA, 2WikiMultihopQA or "
                f"MuSiQue question ({error!r}). Its fields are: {', '.join(record)}."
            ) from None


def _task(record: dict[str, Any]) -> Task:
    if "paragraphs" in record:
        dataset = "musique"
        paragraphs = [[p["title"], p["paragraph_text"]] for p in record["paragraphs"]]
        evidence = [i for i, p in enumerate(record["paragraphs"]) if p["is_supporting"]]
    else:
        dataset = "2wiki" if "evidences" in record else "hotpotqa"
        context, facts = record["context"], record["supporting_facts"]
        if isinstance(context, dict):  # the Hub turns lists of pairs into pairs of lists
            context = zip(context["title"], context["sentences"], strict=True)
        titles = facts["title"] if isinstance(facts, dict) else [title for title, _ in facts]
        paragraphs = [[title, " ".join(map(str.strip, lines))] for title, lines in context]
        evidence = [i for i, (title, _) in enumerate(paragraphs) if title in titles]
    if not record["answer"]:
        raise ValueError("no answer")
    return {
        "id": record.get("id", record.get("_id")),
        "dataset": dataset,
        "question": record["question"].strip(),
        "answer": record["answer"],
        "aliases": record.get("answer_aliases") or [],
        "paragraphs": paragraphs,
        "evidence": evidence,
    }


def identity(paragraph: Passage | list[str]) -> tuple[str, str]:
    """Copies of a paragraph differ in their spacing, and in MuSiQue a title alone is no key."""
    title, text = paragraph
    return title, re.sub(r"\W", "", text[:200])[:60]


def evidence_of(task: Task) -> set[tuple[str, str]]:
    return {identity(task["paragraphs"][number]) for number in task["evidence"]}


def pooled(splits: Splits) -> list[Passage]:
    """Sorted, so that the same files give the same index under any split."""
    pool = {identity(p): Passage(*p) for t in splits.everything() for p in t.data["paragraphs"]}
    return sorted(pool.values())


class Multihop(Recipe):
    retriever: Literal["bm25", "dense"] = "bm25"
    passages: Annotated[int, Field(ge=1)] = 1
    """How many paragraphs a search shows."""
    passage_words: Annotated[int, Field(ge=1)] = 60
    follow_links: bool = True
    """Whether later searches prefer the paragraphs whose titles the agent has read."""
    repeat_question: bool = True
    """Whether results end with the question, which helps a small model to answer it."""
    answer_reward: Literal["f1", "exact_match", "format_gated"] = "f1"
    """`f1` pays F1 on top of exact match. `format_gated` is Agent-R1's reward."""
    evidence_reward: Annotated[float, Field(ge=0)] = 0.25
    """What a search earns for each supporting paragraph that it is the first to find."""
    naive_rag: bool = False
    """The baseline: no tool, and the question itself searched for once."""

    def prepare(self, splits: Splits) -> Self:
        index = (BM25Index if self.retriever == "bm25" else DenseIndex)(pooled(splits))
        return self.with_settings(
            env=partial(QuestionEnv, self, index), demonstrator=partial(demonstrate, self, index)
        )

    @property
    def searches(self) -> int:
        return self.turn_limit - 1

    def searcher(self, index: Index) -> Searcher:
        return Searcher(index, self.passages, self.passage_words, self.follow_links)


class QuestionEnv(ToolEnv):
    def __init__(self, recipe: Multihop, index: Index, task: Task):
        self.recipe, self.task = recipe, task
        self.answers = [task["answer"], *task["aliases"]]
        self.evidence = evidence_of(task)
        self.paid = 0
        self.calls_are_well_formed = True
        self.searcher = recipe.searcher(index)
        prompt, tools = task["question"], [self.search]
        if recipe.naive_rag:
            self.searcher.passages *= max(1, recipe.searches)  # as many as the agent may see
            prompt, tools = self.search(prompt), []
            self.paid = self.found()
        super().__init__(prompt, tools, system="Answer in a few words.", outcome=self.grade)

    def search(self, query: str) -> str:
        """Search the documents."""
        found = self.searcher.search(query)
        repeats = self.recipe.repeat_question or self.recipe.naive_rag
        return f"{found}\n\nQuestion: {self.task['question']}" if repeats else found

    def found(self) -> int:
        return len(self.evidence.intersection(map(identity, self.searcher.shown)))

    def grade(self, answer: str) -> Score:
        metrics = {
            "exact_match": squad_exact_match(answer, self.answers),
            "f1": squad_f1(answer, self.answers),
            "evidence_recall": self.found() / max(1, len(self.evidence)),
        }
        named = {f"{self.task['dataset']}/{name}": value for name, value in metrics.items()}
        return Score(metrics["exact_match"], named)

    async def step(self, reply: Reply) -> Transition:
        transition = await super().step(reply)
        if self.task["dataset"] == "served":  # a caller's question has no reference
            return transition
        rewards = dict(transition.rewards)
        self.calls_are_well_formed &= "malformed" not in rewards
        if self.recipe.answer_reward == "format_gated":
            rewards = {}  # the gate replaces the default costs
            if transition.terminated:
                rewards = self.gate(reply.text if not reply.cut_off else "", reply.text)
        elif self.recipe.answer_reward == "f1" and transition.terminated:
            rewards["f1"] = squad_f1(reply.text, self.answers)
        if self.recipe.evidence_reward and self.found() > self.paid:
            rewards["evidence"] = self.recipe.evidence_reward * (self.found() - self.paid)
            self.paid = self.found()
        # An episode that runs out of turns still reports the evidence that it found.
        outcome = transition.outcome if transition.terminated else self.grade("")
        return replace(transition, rewards=rewards, outcome=outcome)

    def limit_rewards(self, ending: Ending) -> Mapping[str, float]:
        gated = self.recipe.answer_reward == "format_gated" and self.task["dataset"] != "served"
        return self.gate("", "") if gated else super().limit_rewards(ending)

    def gate(self, whole_answer: str, graded: str) -> dict[str, float]:
        """With the outcome, this adds up to exact match if the format f is 1, and else to f - 1."""
        form = (bool(whole_answer.strip()) + self.calls_are_well_formed) / 2
        return {} if form == 1 else {"format": form - 1 - squad_exact_match(graded, self.answers)}


def demonstrate(recipe: Multihop, index: Index, task: Task) -> Iterator[ToolCall | str]:
    """Search until the supporting paragraphs are found, as an agent could that knew when they are.

    A title that the agent has not read is a last resort, since it teaches making queries up.
    """
    searcher, question = recipe.searcher(index), task["question"]
    missing = [Passage(*task["paragraphs"][number]) for number in task["evidence"]]
    known = question
    # Otherwise a last search would always hold the answer, and RL could not try one more.
    has_spare = random.Random(question).random() < SPARE_SEARCH_SHARE
    for left in reversed(range(0 if recipe.naive_rag else recipe.searches)):
        if not missing:
            if not has_spare:
                break
            has_spare = False
        wanted = set(map(identity, missing))
        queries = [
            question,
            *(passage.name for passage in missing if passage.is_named_in(known)),
            *(passage.title for passage in missing if not left),
        ]
        useful = (q for q in queries if wanted.intersection(map(identity, searcher.find(q))))
        query = next(useful, question)
        yield ToolCall("search", {"query": query})
        known += "\n" + searcher.search(query)
        missing = [p for p in missing if identity(p) not in map(identity, searcher.shown)]
    yield task["answer"]


recipe = Multihop(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks="hf:hotpotqa/hotpot_qa:distractor:train",
    eval_tasks="hf:hotpotqa/hotpot_qa:distractor:validation",
    reader=read_questions,
    task_from_question=lambda _: {"aliases": [], "evidence": [], "dataset": "served"},
    eval_limit=500,
    imitation_examples=1500,
    imitation_batch_size=4,
    imitation_learning_rate=5e-4,
    updates=20,
    temperature=0.8,
    tasks_per_update=6,
    group_size=6,
    learning_rate=1e-4,
    max_turns=4,
    max_turn_tokens=64,
)
