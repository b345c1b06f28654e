"""Write a sentence under checkable constraints, for a rubric judge. Needs no data file.

The judge is the untrained model unless you name a better one: `--set judge=openai:NAME`.
"""

import random
import re
from functools import partial
from typing import Any, Self

from apprentice import Episode, Recipe, Score, ToolEnv
from apprentice.rewards import Judge, constrained
from apprentice.tasks import Splits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOUNS = """river lamp garden letter storm bridge window horse forest candle mirror harbor market
winter ladder valley clock island basket tower meadow lantern engine pocket feather castle ocean
violin desert blanket orchard mountain kitchen shadow ribbon village thunder pillow compass
station""".split()
RUBRIC = ["It is a fluent, vivid sentence."]


def make_task(first: str, second: str) -> dict[str, Any]:
    question = f'Write one sentence of 6 to 12 words that uses "{first}" and "{second}".'
    return {"id": f"{first} {second}", "words": [first, second], "question": question}


def constraints(task: dict[str, Any], text: str) -> dict[str, bool]:
    words = re.findall(r"[a-z']+", text.lower())
    return {
        "has_words": set(task["words"]) <= set(words),
        "length": 6 <= len(set(words)) <= len(words) <= 12,
        "one_sentence": bool(re.fullmatch(r'[A-Z][^.!?"\n]*[.!?]', text)),
    }


def grade(judge: Judge, task: dict[str, Any], text: str) -> Score:
    """The judge is not troubled with a text that would score 0 anyway."""
    met = constraints(task, text)
    liked = {"judged": 0.5 + judge.score(task["question"], text) / 2} if all(met.values()) else {}
    return constrained(liked, met)


def rank(judge: Judge, task: dict[str, Any], group: list[Episode]) -> list[Score]:
    texts = [episode.steps[-1].text.strip() for episode in group]
    valid = [text for text in texts if all(constraints(task, text).values())]
    places = dict(zip(valid, judge.rank(task["question"], valid), strict=True))
    liked = {text: {"judged": 0.5 + place / 2} for text, place in places.items()}
    return [constrained(liked.get(text, {}), constraints(task, text)) for text in texts]


class Writing(Recipe):
    judge: str = MODEL
    """It is not `model`, so that models that are compared have one judge."""
    ranks: bool = False
    """Whether the judge ranks a group's sentences, and does not score each."""

    def prepare(self, splits: Splits) -> Self:
        judge = Judge(self.judge, RUBRIC)

        def env(task: dict[str, Any]) -> ToolEnv:
            outcome = (lambda _: None) if self.ranks else partial(grade, judge, task)
            return ToolEnv(task["question"], outcome=outcome)

        return self.with_settings(env=env, score_group=partial(rank, judge) if self.ranks else None)


def tasks_from(nouns: list[str]) -> list[dict[str, Any]]:
    pairs = [make_task(first, second) for first in nouns for second in nouns if first != second]
    return random.Random(0).sample(pairs, len(pairs))


recipe = Writing(
    model=MODEL,
    tasks=tasks_from(NOUNS[:28]),
    eval_tasks=tasks_from(NOUNS[28:]),
    demonstrator=lambda task: ["The old {} stood beside the quiet {}.".format(*task["words"])],
    imitation_examples=0,  # one pattern would be learned by heart
    updates=12,
    tasks_per_update=6,
    group_size=8,
    temperature=0.8,
    learning_rate=3e-4,
    max_turn_tokens=20,
)
