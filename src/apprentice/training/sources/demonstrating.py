"""The demonstrator's episodes, and with an expert, the asking that goes beside them.

A demonstrator never has to decide when to ask. Each of its replies is imitated with weight 1, and
asking in its place with weight 1 - cost. The best fit then finds asking likelier than an answer
exactly when that answer's chance of being right is below 1 - cost, which is when asking pays.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Sequence

from apprentice.advice.advisor import Advisor, Briefed, varied
from apprentice.advice.experts import Advice, Question, from_dataset
from apprentice.agents.policy import Speaker, Turn
from apprentice.core.progress import Progress
from apprentice.core.seeds import seed_for
from apprentice.episode import REFLECTION, Episode, Step
from apprentice.errors import UserError
from apprentice.rollouts.player import Player
from apprentice.rollouts.scripts import asking, demonstrating, fault_of
from apprentice.tasks import Task
from apprentice.training.sources.demonstrator_results import Result, verdict

log = logging.getLogger(__name__)

_SHARE_REMEMBERED = 0.5
_SHARE_WITH_EXPERT_AWAY = 0.25
_LESSON_WEIGHT = 0.2
"""A lesson has many tokens, which at full weight would drown the one that decides to ask."""


def weighted(step: Step, weight: float = 1.0) -> Step:
    step.advantages = [weight] * len(step.action_ids)
    return step


def demonstrated(player: Player, advisor: Advisor, tasks: Sequence[Task]) -> list[list[Step]]:
    """For each task whose episode did not fail, all the steps that are to be imitated."""
    recipe, episodes = player.recipe, []
    results: list[Result] = []
    size = recipe.tasks_per_update if advisor.memory else len(tasks)
    with Progress(recipe.reads_terminal).stage("Demonstrating", len(tasks)) as stage:
        for start in range(0, len(tasks), size):
            batch = tasks[start : start + size]
            briefed = advisor.brief(batch, ("imitation", start))
            solved = _solve(player, briefed, stage.advance)
            results += map(Result.of, batch, solved)  # before other episodes' steps join them
            if recipe.expert:
                _add_expert(player, advisor, list(zip(briefed, solved, strict=True)), start)
            episodes += solved
    if failed := [episode for episode in episodes if fault_of(episode)]:
        message = f"The demonstration of task {failed[0].task_id!r} failed:\n{fault_of(failed[0])}"
        if len(failed) == len(episodes):
            raise UserError(message)
        log.warning("%d of %d demonstrations are left out. %s", len(failed), len(tasks), message)
    kept = [n for n, episode in enumerate(episodes) if episode.steps and not fault_of(episode)]
    stage.console.out(verdict(player, [results[n] for n in kept]), highlight=False)
    return [episodes[n].steps for n in kept]


def _add_expert(
    player: Player, advisor: Advisor, pairs: list[tuple[Task, Episode]], key: int
) -> None:
    chance = random.Random(seed_for(player.recipe.seed, "demonstrated advice", key)).random
    if advisor.memory:
        _add_advice(player, advisor, [pair for pair in pairs if chance() < _SHARE_REMEMBERED])
    _add_absence(player, [pair for pair in pairs if chance() < _SHARE_WITH_EXPERT_AWAY])


def _solve(
    player: Player, tasks: Sequence[Task], on_episode: Callable[[], None] = lambda: None
) -> list[Episode]:
    alternatives: list[list[Step]] = [[] for _ in tasks]

    def speaker(number: int) -> Speaker:
        task = tasks[number]
        solve = demonstrating(player.recipe, player.chat, task)
        briefing = task.briefing if isinstance(task, Briefed) else None
        if not briefing or not briefing.expert or briefing.is_away or briefing.cost >= 1:
            return solve

        async def speak(turn: Turn) -> Step:
            if turn.uses_turn:
                ask = await asking(player.chat)(turn)
                alternatives[number].append(weighted(ask, 1 - briefing.cost))
            return await solve(turn)

        return speak

    episodes = player.script(tasks, speaker, on_episode)
    for episode, others in zip(episodes, alternatives, strict=True):
        episode.steps = [*map(weighted, episode.steps), *others]
    return episodes


def _add_advice(player: Player, advisor: Advisor, pairs: list[tuple[Task, Episode]]) -> None:
    """Fill the memory and show reflection. The demonstrator stands in for a costly expert."""
    tasks, lessons, solved = [], [], []
    for task, episode in pairs:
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


def _add_absence(player: Player, pairs: list[tuple[Task, Episode]]) -> None:
    """Show answering alone, without which the never-ask baseline would be unfairly weak."""
    alone = _solve(player, [varied(task, is_away=True, recalled=()) for task, _ in pairs])
    for (_, episode), other in zip(pairs, alone, strict=True):
        episode.steps += other.steps if other.error is None else []
