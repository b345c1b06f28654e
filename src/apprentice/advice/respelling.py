"""Made-up words in place of those of recalled answers, which a model can then only copy."""

import random
import re
import string
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from apprentice.advice.briefing import ALIKE, NAME, Recalled, varied
from apprentice.agents.ability import briefing_of
from apprentice.core.text import folded, message_text
from apprentice.episode import Message
from apprentice.tasks import Task

_MOST_WORDS_CHANGED = 3
_WORD = re.compile(r"\w+")
_VERDICTS = {"yes", "no", "true", "false", "none"}
"""Two questions have the same one of these by chance, and not because they are the same."""


class Respelling:
    def __init__(self, words: Collection[str], tokenizer: Any, numbers: random.Random):
        chosen = numbers.sample(sorted(words), min(len(words), _MOST_WORDS_CHANGED))
        self._new = {word: _made_up(word, _pieces(tokenizer), numbers) for word in chosen}

    def of(self, text: str) -> str:
        return _WORD.sub(lambda word: self._new.get(word[0].casefold(), word[0]), text)

    def of_recalled(self, task: Task) -> Task:
        entries = [(replace(e, text=self.of(e.text)), alike) for e, alike in recalled_by(task)]
        return varied(task, recalled=entries)


def recalled_by(task: Task) -> Recalled:
    recalled: Recalled = briefing_of(task, NAME).recalled
    return recalled


def recalled_answers(task: Task) -> list[str]:
    return [entry.text for entry, _ in recalled_by(task) if entry.kind == "answer"]


def free_words(task: Task, prompt: Sequence[Message]) -> set[str]:
    """Those of the recalled answers that the rest of the prompt does not have."""
    lines = "\n".join(map(message_text, prompt)).splitlines()
    fixed = words_of([line for line in lines if ALIKE not in line])
    return words_of(recalled_answers(task)) - fixed - _VERDICTS


def words_of(texts: Sequence[str]) -> set[str]:
    return set(_WORD.findall(folded(" ".join(texts))))


def _made_up(word: str, pieces: Sequence[str], numbers: random.Random) -> str:
    number = str(numbers.randrange(10 ** numbers.randint(1, 4)))
    if word.isdigit():
        return number
    parts = numbers.choices(pieces, k=numbers.choice([1, 1, 2, 2, 3]))
    parts = [part.capitalize() for part in parts] if numbers.random() < 0.5 else parts
    parts += [number] * (numbers.random() < 0.15)
    return numbers.choice(["", " ", " ", "-"]).join(parts)


@lru_cache(maxsize=1)
def _pieces(tokenizer: Any) -> list[str]:
    """The words and parts of words that the model has a token for."""
    spelt = (re.fullmatch(r"[Ġ▁]?([a-z]{3,})", token) for token in tokenizer.get_vocab())
    return sorted({found[1] for found in spelt if found} | set(string.ascii_lowercase))
