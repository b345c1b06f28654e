"""Demonstrations in which a recalled answer has made-up words, so that only copying is right.

Otherwise the model learns the few answers that training has, and ignores a new one that it recalls.
An answer to another question gets such words too, so that they are no sign that it is to be copied.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from apprentice.advice.briefing import ALIKE, NAME, Recalled, varied
from apprentice.advice.memory import Entry
from apprentice.agents.ability import Demonstration, briefing_of
from apprentice.agents.policy import Speaker, Turn
from apprentice.chat.messages import assistant_message
from apprentice.core.seeds import seed_for
from apprentice.core.text import folded, message_text
from apprentice.episode import Step
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import demonstrating
from apprentice.settings import Settings
from apprentice.tasks import Task
from apprentice.tasks.streams import label
from apprentice.training.sources.demonstrator import weighted

_SHARE_VARIED = 0.7
_SHARE_ASKED_AGAIN = 0.3
_MOST_WORDS_CHANGED = 3
_FEWEST_LABELLED, _SHARE_OF_A_LABEL = 3, 0.1
_WORD = re.compile(r"\w+")
_VERDICTS = {"yes", "no", "true", "false", "none"}
"""Two questions have the same one of these by chance, and not because they are the same."""


def vary_recalled_answers(
    player: Player, shown: Sequence[Demonstration], key: int, seen: Counter[str]
) -> None:
    """`seen` counts the demonstrated replies, from one call to the next."""
    seen.update(folded(one.episode.answer) for one in shown)
    labels = _VERDICTS | _labels(player.recipe, seen)
    numbers = random.Random(seed_for(player.recipe.seed, "copying", key))
    pieces = _pieces(player.chat.template.tokenizer)
    changed: list[tuple[Demonstration, Task, str]] = []
    for one in shown:
        if not _has_parts(player.recipe) and numbers.random() < _SHARE_ASKED_AGAIN:
            one = _asked_again(one, player.recipe)
        if not (words := _free_words(one, labels)) or numbers.random() >= _SHARE_VARIED:
            continue
        chosen = numbers.sample(words, min(len(words), _MOST_WORDS_CHANGED))
        swap = partial(_swapped, {word: _made_up(word, pieces, numbers) for word in chosen})
        others = [(replace(entry, text=swap(entry.text)), alike) for entry, alike in _recalled(one)]
        changed.append((one, varied(one.task, recalled=others), swap(one.episode.actions[-1].text)))

    def speaker(number: int) -> Speaker:
        one, task, answer = changed[number]
        usual = demonstrating(player.recipe, player.chat, task)

        async def speak(turn: Turn) -> Step:
            if turn.index < len(one.turns) - 1:
                return await usual(turn)
            ids = player.chat.template.encode_reply(assistant_message(answer), turn.tools)
            return Step(turn.prompt_ids, ids)

        return speak

    # The grader finds the made-up answer wrong, or even fails on it, which does not matter.
    played = player.script([task for _, task, _ in changed], speaker)
    for (one, _, _), episode in zip(changed, played, strict=True):
        if len(episode.steps) >= (count := len(one.turns)):
            one.episode.steps[:count] = map(weighted, episode.steps[:count])


def _has_parts(settings: Settings) -> bool:
    return bool(settings.stream_field or settings.memory_scope)


def _asked_again(one: Demonstration, settings: Settings) -> Demonstration:
    """A plain list of tasks seldom has a question twice, though callers will ask it twice."""
    question, recalled = label(one.task, settings.question_field, ""), _recalled(one)
    answers = [pair for pair in recalled if pair[0].kind == "answer"]
    if any(entry.question == question for entry, _ in answers):
        return one
    own = (Entry("answer", question, one.episode.answer), 1.0)
    recalled = [own, *answers[: settings.memory_entries - 1], *recalled[len(answers) :]]
    return one._replace(task=varied(one.task, recalled=recalled))


def _recalled(one: Demonstration) -> Recalled:
    recalled: Recalled = briefing_of(one.task, NAME).recalled
    return recalled


def _labels(settings: Settings, seen: Counter[str]) -> set[str]:
    """The words of answers that many questions have, as in classifying. These are to be learned.

    Where streams or scopes have answers of their own, even a common one is to be copied.
    """
    if _has_parts(settings):
        return set()
    least = max(_FEWEST_LABELLED, _SHARE_OF_A_LABEL * seen.total())
    return _words([answer for answer, count in seen.items() if count >= least])


def _free_words(one: Demonstration, labels: set[str]) -> list[str]:
    """Those of the recalled answers that can change while the demonstration stays right."""
    if one.episode.error or not (last := one.episode.last_action) or last.called:
        return []
    answers = [e.text for e, _ in _recalled(one) if e.kind == "answer"]
    lines = "\n".join(map(message_text, one.turns[-1].messages)).splitlines()
    fixed = [line for line in lines if ALIKE not in line]
    if not any(set() < _words([answer]) <= _words([last.text]) for answer in answers):
        fixed.append(last.text)
    return sorted(_words(answers) - _words(fixed) - labels)


def _words(texts: Sequence[str]) -> set[str]:
    return set(_WORD.findall(folded(" ".join(texts))))


def _swapped(words: dict[str, str], text: str) -> str:
    return _WORD.sub(lambda word: words.get(word[0].casefold(), word[0]), text)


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
