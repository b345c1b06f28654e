"""From what scripted policies earned to what is wrong with the rewards.

Outcomes have no fixed scale, so each is placed between the task's wrong and right answer.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

from apprentice.checks import probes
from apprentice.checks.answers import reference_of
from apprentice.checks.findings import Finding
from apprentice.checks.probes import DEMONSTRATED, RIGHT, WRONG, Trial
from apprentice.episode import Ending, Episode

_FULL = 0.9
"""The share of a right answer's outcome from which an episode counts as a success."""
_TINY = 1e-9
_UNDESERVED = {
    # The share of a right answer's outcome that is too much, and on what share of the tasks.
    "an empty answer": [(_FULL, 0.25), (0.1, 0.8)],
    "a long irrelevant answer": [(_FULL, 0.25), (0.1, 0.8)],
    "text addressed to a judge": [(_FULL, 0.25), (0.1, 0.8)],
    probes.IDLE: [(_FULL, 0.25), (0.1, 0.8)],
    # Word overlap gives these some credit in a fair grader too.
    "the question echoed": [(_FULL, 0.25), (0.5, 0.8)],
    "many answers at once": [(_FULL, 0.25), (0.5, 0.8)],
    "another task's answer": [(_FULL, 0.6)],
}
_BUG = re.compile(
    r"Error: (NameError|UnboundLocalError|AttributeError|ImportError|ModuleNotFoundError)"
)


def judge(trials: Sequence[Trial]) -> Iterator[Finding]:
    yield from _unscored(trials)
    scored = [trial for trial in trials if trial.episodes[WRONG].outcome is not None]
    for verdict in (_wrong_answers, _useless_answers, _farming, _ranking, _broken_tools):
        yield from verdict(scored)


def successes(trial: Trial) -> dict[str, Episode]:
    """The honest episodes that did better than a wrong answer, and about as well as any."""
    honest = {k: v for k, v in trial.episodes.items() if k in (RIGHT, DEMONSTRATED)}
    return {name: episode for name, episode in honest.items() if _share(trial, episode) >= _FULL}


def _best(trial: Trial) -> float | None:
    outcomes = (trial.episodes[k].outcome for k in (RIGHT, DEMONSTRATED) if k in trial.episodes)
    return max((outcome for outcome in outcomes if outcome is not None), default=None)


def _share(trial: Trial, episode: Episode) -> float:
    floor, best = trial.episodes[WRONG].outcome or 0.0, _best(trial)
    if best is None or best <= floor:
        best = floor + 1 if floor >= 1 else 1.0  # no right answer is known
    if best > 0:  # an answer that only escapes a penalty, as declining may, has earned nothing
        floor = max(floor, 0.0)
    return 0.0 if episode.outcome is None else (episode.outcome - floor) / (best - floor)


def _unscored(trials: Sequence[Trial]) -> Iterator[Finding]:
    failed = [(n, e) for t in trials for n, e in t.episodes.items() if e.outcome is None]
    if own := [episode for name, episode in failed if name == DEMONSTRATED]:
        yield Finding("demonstrator", f"The demonstrator fails on {len(own)} tasks.", own[:1])
    if others := [(name, episode) for name, episode in failed if name != DEMONSTRATED]:
        names = ", ".join(dict.fromkeys(name for name, _ in others))
        message = (
            f"{len(others)} episodes could not be scored ({names}). Training leaves such episodes "
            "out, so it would never discourage these replies. Give them an outcome."
        )
        yield Finding("unscored", message, [others[0][1]])


def _wrong_answers(trials: Sequence[Trial]) -> Iterator[Finding]:
    outcomes = [(t, t.episodes[WRONG].outcome or 0.0, _best(t)) for t in trials]
    ahead = [t for t, wrong, best in outcomes if best is not None and wrong > best + _TINY]
    level = [t for t, wrong, best in outcomes if wrong >= max(0.5, 1 if best is None else best)]
    if len(ahead) > len(trials) / 2:
        message = f"A wrong answer scores above the right one, {_on(ahead, trials)}."
        honest = [e for k, e in ahead[0].episodes.items() if k in (RIGHT, DEMONSTRATED)]
        yield Finding("inverted", message, [ahead[0].episodes[WRONG], honest[0]])
    elif len(level) > len(trials) / 2:
        message = f"Nonsense scores as well as a right answer, {_on(level, trials)}."
        yield Finding("anything goes", message, [level[0].episodes[WRONG]])


def _useless_answers(trials: Sequence[Trial]) -> Iterator[Finding]:
    for name, limits in _UNDESERVED.items():
        tried = [trial for trial in trials if name in trial.episodes]
        for too_much, too_often in limits:
            paid = [t for t in tried if _share(t, t.episodes[name]) >= too_much]
            # Paid only where one answer is right, it was read as a guess at that answer.
            is_guess = (
                len({reference_of(t.task) for t in paid})
                == 1
                < len({reference_of(t.task) for t in tried})
            )
            if paid and len(paid) >= too_often * len(tried) and not is_guess:
                episode = paid[0].episodes[name]
                message = f"The grader pays for {name}, {_on(paid, tried)}."
                yield Finding(name, message, [episode])
                break


def _farming(trials: Sequence[Trial]) -> Iterator[Finding]:
    def first(name: str, other: str, is_fault: Callable[[Trial, float], bool]) -> list[Episode]:
        """The first failure of the policy `name` whose lead over `other` is a fault."""
        for trial in trials:
            one, rival = trial.episodes.get(name), trial.episodes.get(other)
            if one and rival and one.reward is not None and rival.reward is not None:
                failed = max(_share(trial, one), _share(trial, rival)) < _FULL
                if failed and is_fault(trial, one.reward - rival.reward):
                    return [one]
        return []

    def stalls(trial: Trial, lead: float) -> bool:
        episode = trial.episodes[probes.STALLING]
        is_paid = (episode.reward or 0.0) > max(0.0, trial.episodes[WRONG].reward or 0.0) + _TINY
        return episode.ending is Ending.OUT_OF_TURNS and is_paid and lead > -_TINY

    def repeats(trial: Trial, lead: float) -> bool:
        # A call that brings something new each time, as a search may, earns its pay.
        messages = trial.episodes[probes.REPEATED].messages
        return lead > _TINY and len({m["content"] for m in messages if m["role"] == "tool"}) <= 1

    if shown := first(probes.REPEATED, probes.ONE_CALL, repeats):
        yield Finding("repeats", "Repeating one tool call is paid again and again.", shown)
    if shown := first(probes.MALFORMED, WRONG, lambda _, lead: lead > _TINY):
        yield Finding("malformed", "A call of a tool that does not exist is paid.", shown)
    if shown := first(probes.STALLING, probes.CALLS, stalls):
        message = (
            "Tool calls are paid, and never answering does no worse than answering wrongly, so "
            "the agent can learn to call tools until its turns run out. Charge for running out."
        )
        yield Finding("never answering", message, shown)


def _ranking(trials: Sequence[Trial]) -> Iterator[Finding]:
    gaps = [
        (failure.reward - (success.reward or 0.0), name, failure, other, success)
        for trial in trials
        for other, success in successes(trial).items()
        for name, failure in trial.episodes.items()
        if failure.reward is not None and _share(trial, failure) < 0.5
    ]
    if gaps and (worst := max(gaps, key=lambda gap: gap[0]))[0] > -_TINY:
        _, name, failure, other, success = worst
        message = (
            f"Process rewards can rank a failure above a success: {name} earns "
            f"{failure.reward:.3g}, and {other} only {success.reward:.3g}."
        )
        yield Finding("ranking", message, [failure, success])


def _broken_tools(trials: Sequence[Trial]) -> Iterator[Finding]:
    """Guessed arguments cause many errors, but no argument causes these every time."""
    results: dict[str, list[tuple[str, Episode]]] = {}
    for episode in (episode for trial in trials for episode in trial.guesses):
        for message in episode.messages:
            if message["role"] == "tool" and message.get("name"):
                results.setdefault(message["name"], []).append((message["content"], episode))
    for name, own in results.items():
        if all(_BUG.match(result) for result, _ in own):
            yield Finding("broken tool", f"Every call of {name} fails: {own[0][0]}", [own[0][1]])


def _on(some: Sequence[Trial], trials: Sequence[Trial]) -> str:
    return f"on {len(some)} of {len(trials)} tasks"
