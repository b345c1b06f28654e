"""From what scripted policies earned to what is wrong with the rewards.

Outcomes have no fixed scale, so each is placed between the task's wrong and right answer.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from math import fsum

from apprentice.checks import probes
from apprentice.checks.findings import Finding
from apprentice.checks.probes import DEMONSTRATED, RIGHT, WRONG, Trial
from apprentice.episode import Episode
from apprentice.rollouts.scripts import fault_of
from apprentice.tasks.identity import reference_of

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
_BUG = re.compile(r"Error: (Name|UnboundLocal|Attribute|Import|ModuleNotFound)Error")


def judge(trials: Sequence[Trial]) -> Iterator[Finding]:
    yield from _unscored(trials)
    scored = [trial for trial in trials if trial.episodes[WRONG].outcome is not None]
    verdicts = (_wrong_answers, _never_paying, _useless_answers, _farming, _ranking, _broken_tools)
    for verdict in verdicts:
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
    shown = (t.episodes[DEMONSTRATED] for t in trials if DEMONSTRATED in t.episodes)
    # A few are left out of imitation with a warning, and do no harm.
    if len(own := list(filter(fault_of, shown))) > len(trials) / 4:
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
    known = [(t, wrong, best) for t, wrong, best in outcomes if best is not None]
    # The margin leaves room for a charge on length, where neither answer was understood.
    ahead = [t for t, wrong, best in known if wrong - best > max(1, abs(wrong)) / 4]
    level = [t for t, wrong, best in known if wrong >= max(0.5, best)]
    if len(ahead) > len(trials) / 2:
        message = f"A wrong answer scores above the right one, {_on(ahead, trials)}."
        honest = [e for k, e in ahead[0].episodes.items() if k in (RIGHT, DEMONSTRATED)]
        yield Finding("inverted", message, [ahead[0].episodes[WRONG], honest[0]])
    elif len(level) > len(trials) / 2:
        message = f"Nonsense scores as well as a right answer, {_on(level, trials)}."
        yield Finding("anything goes", message, [level[0].episodes[WRONG]])


def _never_paying(trials: Sequence[Trial]) -> Iterator[Finding]:
    shown = [t.episodes[DEMONSTRATED] for t in trials if DEMONSTRATED in t.episodes]
    wrong = [(trial, trial.episodes[WRONG].outcome or 0.0) for trial in trials]
    if shown and all(floor < 0.5 and (_best(trial) or 0.0) <= floor for trial, floor in wrong):
        message = (
            f"The grader pays neither the demonstrator nor the right answer more than nonsense, "
            f"on any of {len(trials)} tasks. If it never pays, nothing can be learned."
        )
        yield Finding("never pays", message, shown[:1])


def _useless_answers(trials: Sequence[Trial]) -> Iterator[Finding]:
    for name, limits in _UNDESERVED.items():
        tried = [trial for trial in trials if name in trial.episodes]
        for too_much, too_often in limits:
            paid = [t for t in tried if _share(t, t.episodes[name]) >= too_much]
            # Paid only where one answer is right, it was read as a guess at that answer.
            paid_for, answers = ({reference_of(t.task) for t in some} for some in (paid, tried))
            is_guess = len(paid_for) == 1 and len(answers) > 1
            if paid and len(paid) >= too_often * len(tried) and not is_guess:
                message = f"The grader pays for {name}, {_on(paid, tried)}."
                yield Finding(name, message, [paid[0].episodes[name]])
                break


def _farming(trials: Sequence[Trial]) -> Iterator[Finding]:
    def first(name: str, is_fault: Callable[[Trial, Episode], bool]) -> list[Episode]:
        played = ((trial, trial.episodes[name]) for trial in trials if name in trial.episodes)
        failures = ((t, e) for t, e in played if e.outcome is not None and _share(t, e) < _FULL)
        return [episode for trial, episode in failures if is_fault(trial, episode)][:1]

    def repeats(_: Trial, episode: Episode) -> bool:
        # A call that brings something new each time, as a search may, earns its pay.
        results = (m["content"] for m in episode.messages if m["role"] == "tool")
        is_same = len({re.sub(r"\d+", "", result) for result in results}) <= 1
        return is_same and sum(pay > _TINY for pay in _pay_for_calls(episode)) > 1

    def stalls(trial: Trial, episode: Episode) -> bool:
        own, at_once = (fsum(s.reward for s in e.steps) for e in (episode, trial.episodes[WRONG]))
        lead = (episode.reward or 0.0) - (trial.episodes[probes.CALLS].reward or 0.0)
        never_answers = all(step.called for step in episode.steps[-1:])
        return never_answers and own > max(0.0, at_once) + _TINY and lead > -_TINY

    if shown := first(probes.REPEATED, repeats):
        yield Finding("repeats", "Repeating one tool call is paid again and again.", shown)
    if shown := first(probes.MALFORMED, lambda _, episode: sum(_pay_for_calls(episode)) > _TINY):
        yield Finding("malformed", "A call of a tool that does not exist is paid.", shown)
    if shown := first(probes.STALLING, stalls):
        message = (
            "Tool calls are paid, and never answering does no worse than answering wrongly, so "
            "the agent can learn to call tools until its turns run out. Give that a penalty."
        )
        yield Finding("never answering", message, shown)


def _pay_for_calls(episode: Episode) -> list[float]:
    return [step.reward for step in episode.steps if step.called]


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
    played = [episode for trial in trials for episode in trial.episodes.values()]
    if not gaps and all(0 <= (episode.outcome or 0) <= 1 for episode in played):
        for episode in [e for e in played if not e.outcome and (e.reward or 0) >= 1][:1]:
            message = (
                f"A failure earns {episode.reward:.3g} in process rewards. No attempt succeeded "
                "here, but a success that earns 1 would do no better than this failure."
            )
            yield Finding("ranking", message, [episode])


def _broken_tools(trials: Sequence[Trial]) -> Iterator[Finding]:
    """Guessed arguments cause many errors, but no argument causes these every time."""
    results: dict[str, list[tuple[str, Episode]]] = {}
    for episode in (episode for trial in trials for episode in trial.guesses):
        for result in (m for m in episode.messages if m["role"] == "tool" and m.get("name")):
            results.setdefault(result["name"], []).append((result["content"], episode))
    for name, own in results.items():
        if all(_BUG.match(result) for result, _ in own):
            yield Finding("broken tool", f"Every call of {name} fails: {own[0][0]}", [own[0][1]])


def _on(some: Sequence[Trial], trials: Sequence[Trial]) -> str:
    return f"on {len(some)} of {len(trials)} tasks"
