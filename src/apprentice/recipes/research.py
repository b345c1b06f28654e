"""Answer HotpotQA questions with citations of passages that were really retrieved.

Citations earn only as far as the answer is right, as in CaRR, and an invented one costs.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

from apprentice import Recipe, Reply, Score, ToolCall, ToolEnv, Transition
from apprentice.recipes.multihop import evidence_of, identity, pooled, read_questions
from apprentice.rewards import Cited, read_citations, squad_exact_match, squad_f1
from apprentice.tasks import Splits
from apprentice.tools import BM25Index, Index, Searcher

Task = dict[str, Any]


class Inquiry(ToolEnv):
    def __init__(self, index: Index, task: Task):
        self.task, self.evidence = task, evidence_of(task)
        self.searcher = Searcher(index, passages=1, words=50, follow_links=True, numbered=True)
        tools, system = [self.searcher.search], "Answer in a few words, and cite passages as [1]."
        super().__init__(task["question"], tools, system=system, outcome=self.grade)

    def supports(self) -> list[bool]:
        return [identity(passage) in self.evidence for passage in self.searcher.shown]

    def read(self, reply: str) -> Cited:
        return read_citations(reply, self.supports(), len(self.evidence))

    def grade(self, reply: str) -> Score:
        cited = self.read(reply)
        metrics = {"support": cited.support, "invented": cited.invented}
        return Score(squad_exact_match(cited.answer, self.task["answer"]), metrics)

    async def step(self, reply: Reply) -> Transition:
        transition = await super().step(reply)
        if not (transition.terminated and self.evidence):  # a caller's question has none
            return transition
        cited = self.read(reply.text)
        earned = 0.5 * cited.support * squad_f1(cited.answer, self.task["answer"])
        own = {"citations": earned, "invented": -0.25 * bool(cited.invented)}
        return replace(transition, rewards={**transition.rewards, **own})


def demonstrate(index: Index, task: Task) -> Iterator[ToolCall | str]:
    inquiry = Inquiry(index, task)
    for _ in range(2):
        inquiry.searcher.search(task["question"])
        yield ToolCall("search", {"query": task["question"]})
    citations = (f" [{number}]" for number, helps in enumerate(inquiry.supports(), 1) if helps)
    yield task["answer"] + "".join(citations)


class Research(Recipe):
    def prepare(self, splits: Splits) -> Self:
        index = BM25Index(pooled(splits))
        return self.with_settings(
            env=partial(Inquiry, index), demonstrator=partial(demonstrate, index)
        )


recipe = Research(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks="hf:hotpotqa/hotpot_qa:distractor:train",
    eval_tasks="hf:hotpotqa/hotpot_qa:distractor:validation",
    reader=read_questions,
    task_from_question=lambda _: {"evidence": []},
    eval_limit=60,
    imitation_examples=48,
    imitation_batch_size=4,
    imitation_learning_rate=1e-3,
    updates=4,
    tasks_per_update=4,
    group_size=4,
    temperature=0.7,
    max_turns=3,
    max_turn_tokens=64,
)
