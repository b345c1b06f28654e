"""Demonstrations in which a recalled answer has made-up words, so that only copying is right.

Otherwise the model learns the few answers that training has, and ignores a new one that it recalls.
An answer to another question gets such words too, so that they are no sign that it is to be copied.
"""

import random
from collections import Counter
from collections.abc import Sequence

from apprentice.advice.briefing import varied
from apprentice.advice.memory import Entry
from apprentice.advice.respelling import (
    Respelling,
    free_words,
    recalled_answers,
    recalled_by,
    words_of,
)
from apprentice.agents.ability import Demonstration
from apprentice.agents.policy import Speaker, Turn
from apprentice.chat.messages import assistant_message
from apprentice.core.seeds import seed_for
from apprentice.core.text import folded
from apprentice.episode import Step
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import demonstrating
from apprentice.settings import Settings
from apprentice.tasks import Task
from apprentice.tasks.streams import label
from apprentice.training.sources.demonstrator import weighted

_SHARE_VARIED = 0.7
_SHARE_ASKED_AGAIN = 0.3
_FEWEST_LABELLED, _SHARE_OF_A_LABEL = 3, 0.1


def vary_recalled_answers(
    player: Player, shown: Sequence[Demonstration], key: int, seen: Counter[str]
) -> None:
    """`seen` counts the demonstrated replies, from one call to the next."""
    seen.update(folded(one.episode.answer) for one in shown)
    labels = _labels(player.recipe, seen)
    numbers = random.Random(seed_for(player.recipe.seed, "copying", key))
    changed: list[tuple[Demonstration, Task, str]] = []
    for one in shown:
        if not _has_parts(player.recipe) and numbers.random() < _SHARE_ASKED_AGAIN:
            one = _asked_again(one, player.recipe)
        if not (words := _free_words(one) - labels) or numbers.random() >= _SHARE_VARIED:
            continue
        new = Respelling(words, player.chat.template.tokenizer, numbers)
        changed.append((one, new.of_recalled(one.task), new.of(one.episode.actions[-1].text)))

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
        steps = episode.steps[: (count := len(one.turns))]
        if len(steps) == count and len(steps[-1].action_ids) <= player.recipe.max_turn_tokens:
            one.episode.steps[:count] = map(weighted, steps)


def _has_parts(settings: Settings) -> bool:
    return bool(settings.stream_field or settings.memory_scope)


def _asked_again(one: Demonstration, settings: Settings) -> Demonstration:
    """A plain list of tasks seldom has a question twice, though callers will ask it twice."""
    question, recalled = label(one.task, settings.question_field, ""), recalled_by(one.task)
    answers = [pair for pair in recalled if pair[0].kind == "answer"]
    if any(entry.question == question for entry, _ in answers):
        return one
    own = (Entry("answer", question, one.episode.answer), 1.0)
    recalled = [own, *answers[: settings.memory_entries - 1], *recalled[len(answers) :]]
    return one._replace(task=varied(one.task, recalled=recalled))


def _labels(settings: Settings, seen: Counter[str]) -> set[str]:
    """The words of answers that many questions have, as in classifying. These are to be learned.

    Where streams or scopes have answers of their own, even a common one is to be copied.
    """
    if _has_parts(settings):
        return set()
    least = max(_FEWEST_LABELLED, _SHARE_OF_A_LABEL * seen.total())
    return words_of([answer for answer, count in seen.items() if count >= least])


def _free_words(one: Demonstration) -> set[str]:
    """Those of the recalled answers that can change while the demonstration stays right."""
    if one.episode.error or not (last := one.episode.last_action) or last.called:
        return set()
    said = words_of([last.text])
    is_copy = any(set() < words_of([answer]) <= said for answer in recalled_answers(one.task))
    return free_words(one.task, one.turns[-1].messages) - (set() if is_copy else said)
