"""Advice beside a demonstrator's episodes: it fills the memory, and shows how to write a lesson."""

import random
from collections.abc import Callable, Sequence

from apprentice.advice.advisor import Advisor
from apprentice.advice.briefing import varied
from apprentice.advice.experts import Advice, Question, from_dataset
from apprentice.agents.ability import Demonstration
from apprentice.agents.policy import Speaker, Turn
from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import ToolCall
from apprentice.core.seeds import seed_for
from apprentice.episode import ASK_EXPERT, REFLECTION, Step
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import as_message
from apprentice.training.sources.demonstrator import weighted

_LESSON_WEIGHT = 0.2
"""A lesson has many tokens, which at full weight would drown the few of an answer."""


def asking(chat: ChatFormat, lesson: str = "") -> Speaker:
    """Asks the expert at every turn that it is given, and says `lesson` in between."""

    async def speak(turn: Turn) -> Step:
        return step_of(chat, turn, lesson)

    return speak


def step_of(chat: ChatFormat, turn: Turn, lesson: str = "") -> Step:
    reply = ToolCall(ASK_EXPERT) if turn.uses_turn else lesson
    ids = chat.template.encode_reply(as_message(reply), turn.tools)
    return Step(turn.prompt_ids, ids, role=turn.role)


def chances(seed: int, key: int) -> Callable[[], float]:
    return random.Random(seed_for(seed, "demonstrated advice", key)).random


def add_advice(
    player: Player,
    advisor: Advisor,
    shown: Sequence[Demonstration],
    chance: Callable[[], float],
    share: float,
    one_lesson_in: int,
) -> None:
    """The demonstrator stands in for a costly expert, on a share of the tasks.

    All the lessons are stored, and some are imitated.
    """
    if not advisor.memory:
        return
    tasks, lessons, solved = [], [], []
    for task, episode, _ in [one for one in shown if chance() < share]:
        if answer := next((s.text for s in reversed(episode.steps) if s.text.strip()), None):
            advice = Advice(answer, str(task.data.get("explanation") or ""))
            if player.recipe.expert == "dataset":
                advice = from_dataset(Question(task.data, []))
            tasks.append(varied(task, expert=lambda _, advice=advice: advice, skips_drafts=True))
            restated = f"{task.data[player.recipe.question_field]} {answer}"
            lessons.append(str(task.data.get("lesson") or advice.explanation or restated))
            solved.append(episode)
    asked = player.script(tasks, lambda number: asking(player.chat, lessons[number]))
    advisor.remember(asked)
    for episode, other in list(zip(solved, asked, strict=True))[::one_lesson_in]:
        reflections = [step for step in other.steps if step.role == REFLECTION]
        episode.steps += [weighted(step, _LESSON_WEIGHT) for step in reflections[:1]]
