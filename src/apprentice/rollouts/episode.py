"""Playing one episode, or scoring one group, so that no failure in users' code escapes."""

import traceback
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from apprentice.agents.ability import Ability, wrap
from apprentice.agents.calling import Blocked, call, episode_scope, grade
from apprentice.agents.context import STRATEGIES
from apprentice.agents.deadlines import Deadline, waiting
from apprentice.agents.env import play
from apprentice.agents.policy import LimitReached, Policy, Speaker, Turn
from apprentice.chat.format import ChatFormat
from apprentice.chat.messages import shorten
from apprentice.core.redaction import redacted_error
from apprentice.episode import Ending, Episode, Outcome, Step
from apprentice.errors import BrokenReference, GraderFailed, StopRun
from apprentice.recipe import Recipe
from apprentice.rollouts.blame import blame_for, causes
from apprentice.tasks.task import Task

_LONGEST_ERROR = 20_000


async def run_episode(
    recipe: Recipe,
    chat: ChatFormat | None,
    max_prompt_tokens: int,
    task: Task,
    speaker: Speaker,
    abilities: Sequence[Ability] = (),
) -> Episode:
    async def speak(turn: Turn) -> Step:
        try:
            with waiting():  # a busy batch slows the model
                return await speaker(turn)
        except Exception as error:
            ours.append(error)
            raise

    ours: list[Exception] = []  # failures to give a reply, which no reply has caused
    episode, deadline = Episode(task.id), Deadline(recipe.episode_timeout)
    turns, secrets = recipe.turn_limit, recipe.secret_values()
    policy = Policy(episode, chat, speak, turns, max_prompt_tokens, secrets)
    context = STRATEGIES[recipe.context](recipe.context_turns)
    agent = partial(play, recipe.env, context) if recipe.env else recipe.agent
    assert agent is not None
    try:
        with episode_scope(recipe.tool_timeout):
            async with deadline:
                wrapped = wrap(abilities, policy, task)
                _score(episode, await _outcome(agent, wrapped, deepcopy(task.data)))
    except (Exception, Blocked) as error:
        # Tasks that are scored as a group need no reference of their own.
        if not (recipe.score_group and isinstance(error, BrokenReference)):
            episode.ending = Ending.TIMEOUT if isinstance(error, TimeoutError) else Ending.ERROR
            is_ours = any(cause in ours for cause in causes(error))
            _fail(episode, error, task, recipe, bool(episode.steps) and not is_ours)
        if deadline.expired():
            limit = recipe.episode_timeout
            episode.error = f"{episode.error}The episode passed episode_timeout, {limit:g} s."
    for ability in abilities:
        ability.review(episode)
    for step in episode.steps:
        step.advantages = [0.0] * len(step.action_ids)
    last = episode.last_action
    if episode.ending is Ending.FINISHED and last and last.leaves_reply_cut_off:
        episode.ending = Ending.CUT_OFF
    return episode


def _score(episode: Episode, outcome: Outcome) -> None:
    try:
        episode.score(outcome)
    except ValueError as error:
        raise GraderFailed(str(error)) from error


def _fail(
    episode: Episode, error: BaseException, task: Task, recipe: Recipe, follows_a_reply: bool
) -> None:
    for cause in causes(error):
        if isinstance(cause, StopRun):
            raise cause
    episode.outcome, episode.blame = None, blame_for(error, follows_a_reply)
    if isinstance(error, GraderFailed) and error.__cause__:
        error = error.__cause__
    episode.error, episode.error_type = _explain(error, task, recipe), type(error).__name__


async def _outcome(agent: Callable[..., Any], policy: Policy, task: dict[str, Any]) -> Outcome:
    outcome: Outcome = 0.0
    try:
        outcome = await call(agent, policy, task)
    except* LimitReached as limits:  # in a group, when the agent's own tasks raised it
        limit: Any = limits
        while isinstance(limit, BaseExceptionGroup):
            limit = limit.exceptions[0]
        policy.episode.ending = limit.ending
    return outcome


async def score_group(recipe: Recipe, task: Task, group: Sequence[Episode]) -> None:
    """Let the recipe score a task's episodes together. Those that failed stay unscored."""
    episodes = [episode for episode in group if episode.error is None]
    if recipe.score_group is None or not episodes:
        return
    try:
        with episode_scope(recipe.tool_timeout):
            outcomes = list(await grade(recipe.score_group, deepcopy(task.data), list(episodes)))
        if len(outcomes) != len(episodes):
            raise ValueError(
                f"score_group gave {len(outcomes)} outcomes for {len(episodes)} episodes"
            )
        for episode, outcome in zip(episodes, outcomes, strict=True):
            episode.score(outcome)
    except Exception as error:
        for episode in episodes:
            _fail(episode, error, task, recipe, follows_a_reply=False)


def _explain(error: BaseException, task: Task, recipe: Recipe) -> str:
    """The traceback from the first frame of the user's code on."""
    report = traceback.TracebackException.from_exception(error)
    package = __file__.rpartition("rollouts")[0]
    while len(report.stack) > 1 and report.stack[0].filename.startswith(package):
        del report.stack[0]
    text = shorten("".join(report.format()), _LONGEST_ERROR)
    return redacted_error(text, recipe.secret_values()) + missing_field(error, task)


def missing_field(error: BaseException, task: Task) -> str:
    if isinstance(error, KeyError) and error.args and error.args[0] not in task.data:
        return f"The task's fields are: {', '.join(map(str, task.data))}.\n"
    return ""
