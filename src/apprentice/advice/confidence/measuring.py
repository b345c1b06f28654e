"""Playing held-out tasks, for a calibration.

Each task is worked without help, once with the memory and once without. It is then handed to the
expert at one of its drafts, which measures the expert and fills the memory for the tasks after it.

A model is less sure when it copies words that training never had, and these tasks may have none. So
a draft that copies a recalled answer is made again, with made-up words in that answer.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from statistics import fmean
from typing import Any, NamedTuple

from apprentice.advice.briefing import NAME, varied
from apprentice.advice.confidence.calibration import Calibration, Trial, at_least
from apprentice.advice.confidence.fitting import Case, fit
from apprentice.advice.experts import from_dataset
from apprentice.advice.gate import REPEATS, Gate
from apprentice.advice.memory import FROM_THE_START
from apprentice.advice.respelling import Respelling, free_words, recalled_answers, words_of
from apprentice.agents.ability import brief, briefing_of
from apprentice.core.progress import Progress
from apprentice.core.seeds import seed_for
from apprentice.core.text import folded
from apprentice.episode import Draft, Episode, Step, TaskId
from apprentice.evaluation.evaluate import batches_of, for_evaluation
from apprentice.rollouts.failures import FailureWatch
from apprentice.rollouts.player import Player
from apprentice.tasks import Task
from apprentice.tasks.streams import by_stream

_FOLDS = 5
_FEWEST_STREAMS = 3
"""For whole streams to be the folds, which shows what carries over to a new one."""
_PRIOR_CASES = 2
"""The expert's mean over all kinds of draft counts as so many cases of each."""


class Played(NamedTuple):
    alone: Episode
    forgetful: Episode
    """With no earlier advice recalled."""
    advised: Episode | None
    copy_of_new_words: Draft | None
    """As right or wrong as the draft of `alone`, since it copies the same answer."""


def measure(player: Player, tasks: Sequence[Task], version: int, asked: Any) -> Calibration:
    """`asked` keeps the expert's answers by task, so that the next calibration can use them."""
    played = _play(for_evaluation(player.remembering(), tasks), tasks, version, asked)
    scored = {id_: one for id_, one in played.items() if None not in map(_outcome, one[:2])}
    if not scored:
        return Calibration()
    folds = _folds(tasks, player.recipe.stream_field)
    cases = [
        Case(draft, one.alone.outcome_before_costs, folds[id_])
        for id_, one in scored.items()
        for draft in drafts_of(one.alone)
    ]
    copies = [
        Case(one.copy_of_new_words, one.alone.outcome_before_costs, folds[id_])
        for id_, one in scored.items()
        if one.copy_of_new_words
    ]
    confidence, held_out = fit([*cases, *copies])
    each = iter(held_out)
    trials = [
        Trial(
            [(draft.kind, next(each)) for draft in drafts_of(one.alone)],
            one.alone.outcome_before_costs,
            one.forgetful.outcome_before_costs,
        )
        for one in scored.values()
    ]
    calibration = Calibration(confidence=confidence, trials=trials, expert=confidence.highest)
    if not player.recipe.reads_terminal:
        calibration = _with_expert(calibration, [one.advised for one in scored.values()])
    return replace(calibration, reuse=_reuse(trials, calibration.expert))


def drafts_of(episode: Episode) -> list[Draft]:
    return [step.draft for step in episode.steps if step.draft]


def _play(player: Player, tasks: Sequence[Task], version: int, asked: Any) -> dict[TaskId, Played]:
    recipe, played, last = player.recipe, dict[TaskId, Played](), list[Episode]()

    def handed_over(task: Task, alone: Episode) -> Task | None:
        if not (count := len(drafts_of(alone))):
            return None
        gate = Gate(forced_at=random.Random(seed_for("hand-over", task.id)).randrange(count))
        if not recipe.reads_terminal:
            return varied(task, gate=gate, asked=asked[task.id])
        # A person is not asked hundreds of questions, so the task's own answer stands in.
        has_answer = recipe.memory and task.data.get("answer") is not None
        return varied(task, gate=gate, expert=from_dataset) if has_answer else None

    def batches() -> Iterator[list[Task]]:
        for batch in batches_of(player.abilities, tasks):
            own = [varied(task, gate=Gate()) for task in brief(player.abilities, batch)]
            yield [*own, *filter(None, map(_without_advice, own))]
            alone, forgetful = last[: len(own)], {e.task_id: e for e in last}
            copies: dict[TaskId, Draft] = {}
            if respelt := [one for one in map(_respelt, repeat(player), own, alone) if one]:
                yield [task for task, _ in respelt]
                for (task, copy), episode in zip(respelt, last, strict=True):
                    if (step := _sole_answer(episode)) and step.draft and folded(step.text) == copy:
                        copies[task.id] = step.draft
            advised: list[Episode] = []
            if handed := list(filter(None, map(handed_over, own, alone))):
                yield handed
                advised = list(last)
            for ability in player.abilities:
                ability.learn(advised)
            helped = {episode.task_id: episode for episode in advised}
            for episode in alone:
                id_ = episode.task_id
                played[id_] = Played(episode, forgetful[id_], helped.get(id_), copies.get(id_))
                bar.advance()

    def keep(episodes: list[Episode]) -> None:
        last[:] = episodes

    with Progress(recipe.reads_terminal).bar("Calibrating", len(tasks)) as bar:
        player.collect(
            batches(),
            key="calibration",
            attempts=1,
            temperature=recipe.eval_temperature,
            version=version,
            on_batch=keep,
            replays=True,
        )
    alone, forgetful, advised, _ = (
        list(filter(None, own)) for own in zip(*played.values(), strict=True)
    )
    # An agent may fail on the expert's words, which only shows that this is no place to ask.
    advised = [one if one.outcome is None else replace(one, error=None) for one in advised]
    for episodes in (alone, forgetful, advised):
        if episodes:
            FailureWatch(recipe.max_unscored).check_evaluation(episodes)
    return played


def _without_advice(task: Task) -> Task | None:
    """The task with only what the memory began with, if it recalls more than that."""
    recalled = briefing_of(task, NAME).recalled
    given = [one for one in recalled if one[0].position == FROM_THE_START]
    return varied(task, recalled=given) if len(given) < len(recalled) else None


def _respelt(player: Player, task: Task, alone: Episode) -> tuple[Task, str] | None:
    """If it was answered by a copy: the task with new words recalled, and what to copy there."""
    step = _sole_answer(alone)
    if not step or folded(step.text) not in map(folded, recalled_answers(task)):
        return None
    # Only a confidence that rests on the words' probability is in question.
    if not player.format or not step.draft or REPEATS in step.draft.signs:
        return None
    if not (words := free_words(task, alone.messages[:-1]) & words_of([step.text])):
        return None
    numbers = random.Random(seed_for("new words", task.id))
    new = Respelling(words, player.chat.template.tokenizer, numbers)
    return new.of_recalled(task), folded(new.of(step.text))


def _sole_answer(episode: Episode) -> Step | None:
    steps = episode.actions
    return steps[0] if len(steps) == 1 and not steps[0].called else None


def _outcome(episode: Episode | None) -> float | None:
    return episode.outcome if episode else None


def _folds(tasks: Sequence[Task], stream_field: str | None) -> dict[TaskId, int]:
    streams = list(by_stream(tasks, stream_field).values())
    units = streams if len(streams) >= _FEWEST_STREAMS else [[task] for task in tasks]
    return {task.id: number % _FOLDS for number, unit in enumerate(units) for task in unit}


def _with_expert(calibration: Calibration, advised: Sequence[Episode | None]) -> Calibration:
    outcomes = defaultdict(list)
    for episode in (one for one in advised if one and one.outcome is not None):
        for draft in [draft for draft in drafts_of(episode) if draft.is_replaced][:1]:
            outcomes[draft.kind].append(episode.outcome_before_costs)
    if not outcomes:
        return calibration
    mean = fmean(outcome for own in outcomes.values() for outcome in own)
    by_kind = {kind: fmean([*own, *[mean] * _PRIOR_CASES]) for kind, own in outcomes.items()}
    return replace(calibration, expert=mean, expert_from=by_kind)


def _reuse(trials: Sequence[Trial], expert: float) -> float:
    """The later mistakes that the memory prevents, for each one that the expert puts right.

    It makes the agent ask more, so a standard error is taken off.
    """
    gains = [trial.outcome - trial.outcome_without_memory for trial in trials]
    prevented = at_least(gains, errors=1)
    put_right = fmean(max(0.0, expert - trial.outcome) for trial in trials)
    return max(0.0, prevented) / max(put_right, 1 / len(trials))
