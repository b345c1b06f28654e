"""What an evaluation says about asking: how well the confidence held, and the score at any cost."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from apprentice.advice.confidence.calibration import FEWEST_TRIALS, Calibration, Trial
from apprentice.advice.confidence.measuring import drafts_of
from apprentice.episode import Episode
from apprentice.recipe.recipe import Recipe

_BINS = 10
_COSTS = [step / 10 for step in range(1, 10)]


def asking_report(
    calibration: Calibration,
    recipe: Recipe,
    unaided: Sequence[Episode],
    forgetful: Sequence[Episode],
) -> dict[str, Any]:
    """The evaluation's tasks were played again without asking, with their memory and with none."""
    without = {e.task_id: e.outcome for e in forgetful if e.outcome is not None}
    trials = [
        Trial([(d.kind, d.confidence) for d in drafts_of(e)], e.outcome, without[e.task_id])
        for e in unaided
        if e.outcome is not None and e.task_id in without
    ]
    cost, confidence = recipe.advice_cost, calibration.confidence
    span = confidence.highest - confidence.lowest
    pairs = [(trial.drafts[-1][1], trial.outcome) for trial in trials if trial.drafts]
    bins = reliability(pairs, confidence.lowest, confidence.highest)
    costs = sorted({cost, *(span * share for share in _COSTS)}) if trials else []
    report = {
        "asks": calibration.choose(cost, recipe.ask_before)[0],
        "expert": calibration.expert,
        "worth": calibration.worth(cost),
        "calibration_error": calibration_error(bins),
        "reliability": bins,
        "curve": [_at_cost(calibration, recipe, trials, one) for one in costs],
    }
    return {"asking": report, "notes": [_in_words(calibration, recipe, report)]}


def reliability(
    pairs: Sequence[tuple[float, float]], lowest: float = 0.0, highest: float = 1.0
) -> list[dict[str, float]]:
    """Confidences and outcomes, as their means in each tenth of the range that has any."""
    bins = defaultdict(list)
    for pair in pairs:
        bins[min(_BINS - 1, int(_BINS * (pair[0] - lowest) / (highest - lowest)))].append(pair)
    return [
        {"confidence": fmean(k for k, _ in own), "outcome": fmean(o for _, o in own), "n": len(own)}
        for _, own in sorted(bins.items())
    ]


def calibration_error(bins: Sequence[dict[str, float]]) -> float | None:
    gaps = [abs(one["confidence"] - one["outcome"]) for one in bins]
    return fmean(gaps, [one["n"] for one in bins]) if bins else None


def _at_cost(
    calibration: Calibration, recipe: Recipe, trials: Sequence[Trial], cost: float
) -> dict[str, float]:
    """An estimate: at another cost the memory would have held other answers."""
    way, gate = calibration.choose(cost, recipe.ask_before)
    never = calibration.never_asking(trials)
    score, rate = calibration.prospect(gate, cost, trials)
    return {
        "cost": cost,
        "outcome": never if way == "never" and not rate else score,
        "advice_rate": rate,
        "always_ask": calibration.expert - cost,
        "never_ask": never,
    }


def _in_words(calibration: Calibration, recipe: Recipe, report: dict[str, Any]) -> str:
    count, way, cost = len(calibration.trials), report["asks"], recipe.advice_cost
    if not count:
        said = "No tasks were held out to calibrate on, so the agent trusts its own probabilities."
    elif way == "when unsure":
        said = f"The agent asks when its confidence is below about {calibration.bar(cost):.2f}."
        said += f" Only {count} tasks were held out to calibrate on." * (count < FEWEST_TRIALS)
    else:
        said = (
            f"At a cost of {cost:g} the agent {way} asks, since on {count} calibration tasks "
            "asking only when unsure did no better."
        )
        confidence = calibration.confidence
        if way == "always" and recipe.memory and confidence.repeated == confidence.highest:
            said += " The exception is a question whose answer it recalls and repeats."
    if (error := report["calibration_error"]) is None:
        return said
    said += f" Its confidence is off by {error:.3f} on average (expected calibration error)."
    if _is_too_sure(report["reliability"], calibration):
        said += " It is too sure of itself here."
        if recipe.eval_tasks is not None and recipe.validate_on == "tasks":
            said += (
                " If these tasks are harder than the training tasks, "
                "train with validate_on=eval_tasks."
            )
    return said


def _is_too_sure(bins: Sequence[dict[str, float]], calibration: Calibration) -> bool:
    """By a tenth of the outcomes' range, and by more than twice the largest standard error."""
    counts = [one["n"] for one in bins]
    excess = fmean([one["confidence"] - one["outcome"] for one in bins], counts)
    span = calibration.confidence.highest - calibration.confidence.lowest
    return bool(excess / span > max(0.1, sum(counts) ** -0.5))
