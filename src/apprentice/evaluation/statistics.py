"""Means with 95% intervals, and what a batch of episodes adds up to."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev, stdev
from typing import Any

from scipy.special import stdtrit

from apprentice.algorithms.credit import groups_with_signal
from apprentice.episode import Blame, Episode, Step
from apprentice.rollouts.explanations import explanation
from apprentice.runs.best import MOST_MISSING

_Z = NormalDist().inv_cdf(0.975)


def interval(values: Sequence[float]) -> dict[str, Any]:
    """Wilson's interval for successes and failures, and Student's for other values."""
    n = len(values)
    mean = fmean(values) if n else None
    low = high = None
    if mean is not None and set(values) <= {0.0, 1.0}:
        middle = (mean + _Z * _Z / (2 * n)) / (1 + _Z * _Z / n)
        half = _Z * math.sqrt(mean * (1 - mean) / n + (_Z / (2 * n)) ** 2) / (1 + _Z * _Z / n)
        low, high = min(mean, max(0.0, middle - half)), max(mean, min(1.0, middle + half))
    elif mean is not None and n > 1:
        half = float(stdtrit(n - 1, 0.975)) * stdev(values) / math.sqrt(n)
        low, high = mean - half, mean + half
    return {"outcome": mean, "low": low, "high": high, "n": n}


def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
    """If some are unscored, the interval and `bounds` allow for any outcome of theirs."""
    scored = [episode for episode in episodes if episode.outcome is not None]
    outcomes, missing = [episode.outcome or 0.0 for episode in scored], len(episodes) - len(scored)
    failed = [episode.outcome_before_costs for episode in scored if episode.blame is Blame.MODEL]
    score = interval(outcomes) | {"unscored": missing, "failed": len(failed)}
    score |= {"floor": min(failed)} if failed else {}
    if missing:
        worst = interval(outcomes + [min([0.0, *outcomes])] * missing)
        best = interval(outcomes + [max([1.0, *outcomes])] * missing)
        score |= {"low": worst["low"], "high": best["high"], "incomplete": True}
        score["bounds"] = [worst["outcome"], best["outcome"]]
    score |= {"explanation": why} if (why := explanation(episodes)) else {}
    return score | {"metrics": {name: interval(own) for name, own in _metrics(scored).items()}}


def withheld(reason: str) -> dict[str, Any]:
    return interval([]) | {"withheld": reason, "metrics": {}}


def paired_gain(before: Sequence[Episode], after: Sequence[Episode]) -> dict[str, Any]:
    """The mean change per task, over the tasks that were scored both times."""
    old = {episode.task_id: episode for episode in before if episode.outcome is not None}
    pairs = [(old[e.task_id], e) for e in after if e.outcome is not None and e.task_id in old]
    if (missing := len(after) - len(pairs)) > MOST_MISSING * len(after):
        return withheld(f"{missing} of {len(after)} tasks could not be scored on both sides")

    both = [(a.metrics, b.metrics) for a, b in pairs]
    metrics = {
        name: _mean_change([b[name] - a[name] for a, b in both if name in a and name in b])
        for name in _metrics(after)
    }
    outcomes = [(b.outcome or 0.0) - (a.outcome or 0.0) for a, b in pairs]
    return _mean_change(outcomes) | {"metrics": metrics}


def _mean_change(changes: Sequence[float]) -> dict[str, Any]:
    """Bonett and Price's interval for wins, losses and ties, and Student's for other changes."""
    if not changes or set(changes) - {-1.0, 0.0, 1.0}:
        return interval(changes)
    padded = [*changes, -1.0, 1.0]  # so that tasks that all agree do not pass for certainty
    middle, half = fmean(padded), _Z * pstdev(padded) / math.sqrt(len(padded))
    return interval(changes) | {"low": max(-1.0, middle - half), "high": min(1.0, middle + half)}


def pass_at_k(attempts: Sequence[Sequence[Episode]]) -> dict[str, Any]:
    """The chance that one of k attempts reaches 1, and for graded outcomes the best of k.

    Each of `attempts` has an episode for every task. Unscored episodes are left out.
    """
    tasks = [
        [e.outcome_before_costs for e in episodes if e.outcome is not None]
        for episodes in zip(*attempts, strict=True)
    ]
    seen, kinds = {outcome for task in tasks for outcome in task}, {}
    if seen <= {0.0} or max(seen) >= 1:  # or else the grader's full marks may be below 1
        kinds["pass"] = [[float(outcome >= 1) for outcome in task] for task in tasks]
    if not seen <= {0.0, 1.0}:
        kinds["best"] = tasks
    sizes = sorted({len(attempts), *(2**power for power in range(len(attempts).bit_length()))})
    return {
        f"{name}@{k}": interval([_expected_best(task, k) for task in own if len(task) >= k])
        for name, own in kinds.items()
        for k in sizes
    }


def _expected_best(values: Sequence[float], k: int) -> float:
    """The mean, over all subsets of k values, of their largest."""
    ways = (value * math.comb(below, k - 1) for below, value in enumerate(sorted(values)))
    return math.fsum(ways) / math.comb(len(values), k)


def batch_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    scored = [episode for episode in episodes if episode.outcome is not None]
    steps = [step for episode in scored for step in episode.steps]
    names = sorted({name for step in steps for name in step.rewards})
    earned = {name: math.fsum(step.rewards.get(name, 0.0) for step in steps) for name in names}
    return {
        "outcome": fmean(e.outcome or 0.0 for e in scored) if scored else None,
        "reward": fmean(e.reward or 0.0 for e in scored) if scored else None,
        "rewards": {name: total / len(scored) for name, total in earned.items()},
        "metrics": {name: fmean(own) for name, own in _metrics(scored).items()},
        "endings": dict(sorted(Counter(episode.ending.value for episode in episodes).items())),
        "episodes": len(episodes),
        "unscored": len(episodes) - len(scored),
        "failed": sum(episode.blame is Blame.MODEL for episode in episodes),
        "errors": dict(sorted(Counter(e.error_type for e in episodes if e.error_type).items())),
        "steps": len(steps),
        **_behaviour(scored, steps),
        "tokens_flat": sum(len(step.prompt_ids) + len(step.action_ids) for step in steps),
    }


def _behaviour(scored: Sequence[Episode], steps: Sequence[Step]) -> dict[str, float | None]:
    useful = groups_with_signal(scored)
    values: dict[str, Sequence[float]] = {
        "signal": [group in useful for group in {e.group for e in scored}],
        # The mean surprise of sampled tokens estimates the entropy, and costs nothing.
        "entropy": [-logprob for step in steps for logprob in step.logprobs],
        "tool_use": [episode.uses_tools for episode in scored],
        "cut_off": [step.cut_off for step in steps],
    }
    means = {name: fmean(own) if own else None for name, own in values.items()}
    # The sampler's last bits depend on which episodes were quick enough to share a batch.
    return means | {"entropy": means["entropy"] and round(means["entropy"], 3)}


def _metrics(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    names = sorted({name for episode in episodes for name in episode.metrics})
    return {name: [e.metrics[name] for e in episodes if name in e.metrics] for name in names}
