"""The asking that goes beside a demonstrator's episodes.

A demonstrator never has to decide when to ask. Each of its replies is imitated with weight 1, and
asking in its place with weight 1 - cost. The best fit then finds asking likelier than an answer
exactly when that answer's chance of being right is below 1 - cost, which is when asking pays.
"""

import random
from collections.abc import Sequence

from apprentice.advice.advisor import Advisor
from apprentice.advice.experts import Advice, Question, from_dataset
from apprentice.advice.policy import ASK, NAME, varied
from apprentice.agents.ability import Demonstration, briefing_of
from apprentice.agents.policy import Speaker, Turn
from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import ToolCall
from apprentice.core.seeds import seed_for
from apprentice.episode import REFLECTION, Step
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import as_message
from apprentice.training.sources.demonstrator import solve, weighted

_SHARE_REMEMBERED = 0.5
_SHARE_WITH_EXPERT_AWAY = 0.25
_LESSON_WEIGHT = 0.2
"""A lesson has many tokens, which at full weight would drown the one that decides to ask."""


def asking(chat: ChatFormat, lesson: str = "") -> Speaker:
    """Asks the expert at every turn, and says `lesson` in between."""

    async def speak(turn: Turn) -> Step:
        return _step(chat, turn, lesson)

    return speak


def add_expert(player: Player, advisor: Advisor, shown: Sequence[Demonstration], key: int) -> None:
    for task, episode, turns in shown:
        if (cost := briefing_of(task, NAME).cost) < 1:
            asks = (_step(player.chat, turn) for turn in turns if turn.uses_turn)
            episode.steps += [weighted(ask, 1 - cost) for ask in asks]
    chance = random.Random(seed_for(player.recipe.seed, "demonstrated advice", key)).random
    if advisor.memory:
        _add_advice(player, advisor, [one for one in shown if chance() < _SHARE_REMEMBERED])
    # Show answering alone, without which the never-ask baseline would be unfairly weak.
    some = [one for one in shown if chance() < _SHARE_WITH_EXPERT_AWAY]
    alone = solve(player, [varied(one.task, is_away=True, recalled=()) for one in some])
    for one, other in zip(some, alone, strict=True):
        one.episode.steps += other.episode.steps if other.episode.error is None else []


def _step(chat: ChatFormat, turn: Turn, lesson: str = "") -> Step:
    reply = ToolCall(ASK.name) if turn.uses_turn else lesson
    ids = chat.template.encode_reply(as_message(reply), turn.tools)
    return Step(turn.prompt_ids, ids, role=turn.role)


def _add_advice(player: Player, advisor: Advisor, shown: Sequence[Demonstration]) -> None:
    """Fill the memory and show reflection. The demonstrator stands in for a costly expert."""
    tasks, lessons, solved = [], [], []
    for task, episode, _ in shown:
        if answer := next((s.text for s in reversed(episode.steps) if s.text.strip()), None):
            advice = Advice(answer, str(task.data.get("explanation") or ""))
            if player.recipe.expert == "dataset":
                advice = from_dataset(Question(task.data, []))
            tasks.append(varied(task, expert=lambda _, advice=advice: advice))
            restated = f"{task.data[player.recipe.question_field]} {answer}"
            lessons.append(str(task.data.get("lesson") or advice.explanation or restated))
            solved.append(episode)
    asked = player.script(tasks, lambda number: asking(player.chat, lessons[number]))
    advisor.remember(asked)
    for episode, other in zip(solved, asked, strict=True):
        reflections = [step for step in other.steps if step.role == REFLECTION]
        episode.steps += [weighted(step, _LESSON_WEIGHT) for step in reflections[:1]]
