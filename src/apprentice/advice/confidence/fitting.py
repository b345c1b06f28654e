"""From drafts and their episodes' outcomes to a confidence: a logistic regression for each kind."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from apprentice.advice.gate import PRIOR, REPEATS, Confidence
from apprentice.episode import Draft

Array = NDArray[np.float64]

_PENALTIES = (30.0, 3.0, 0.3)
"""On the squared distance from the prior's weights. Cross-validation chooses among them."""
_CONSTANT_PENALTY = 0.05
_FEWEST_CASES = 5
"""Of a sign, for it to get a weight."""
_PRIOR_REPEATS = 2
"""So many right ones are added to the repeated answers, which are trusted until they fail."""


class Case(NamedTuple):
    draft: Draft
    outcome: float
    fold: int


def fit(cases: Sequence[Case]) -> tuple[Confidence, list[float]]:
    """With each case's confidence by a fit to the other folds, which cannot flatter it."""
    outcomes = [case.outcome for case in cases]
    lowest, highest = min([0.0, *outcomes]), max([1.0, *outcomes])
    places, weights, held_out = defaultdict(list), {}, np.zeros(len(cases))
    for place, case in enumerate(cases):
        places[REPEATS if REPEATS in case.draft.signs else case.draft.kind].append(place)
    repeats = places.pop(REPEATS, [])
    for kind, own in places.items():
        targets = (np.array(outcomes)[own] - lowest) / (highest - lowest)
        weights[kind], held_out[own] = _fit_kind([cases[place] for place in own], targets)
    held_out = lowest + (highest - lowest) * held_out

    @cache
    def repeated(without_fold: int | None) -> float:
        own = [outcomes[place] for place in repeats if cases[place].fold != without_fold]
        return fmean([*own, *[highest] * _PRIOR_REPEATS])

    held_out[repeats] = [repeated(cases[place].fold) for place in repeats]
    return Confidence(weights, lowest, highest, repeated(None)), held_out.tolist()


def _fit_kind(cases: Sequence[Case], targets: Array) -> tuple[dict[str, float], Array]:
    counts = Counter(name for case in cases for name in case.draft.signs)
    names = sorted({"constant", *PRIOR, *(n for n in counts if counts[n] >= _FEWEST_CASES)})
    table = np.array([[case.draft.signs.get(name, 0.0) for name in names] for case in cases])
    prior = np.array([PRIOR.get(name, 0.0) for name in names])
    folds = np.array([case.fold for case in cases])

    def fitted(rows: NDArray[np.bool_], penalty: float) -> Array:
        penalties = np.where(np.array(names) == "constant", _CONSTANT_PENALTY, penalty)
        return _regression(table[rows], targets[rows], prior, penalties)

    def held_out_odds(penalty: float) -> Array:
        odds = np.zeros(len(cases))
        for fold in np.unique(folds):
            odds[folds == fold] = table[folds == fold] @ fitted(folds != fold, penalty)
        return odds

    tried = {penalty: held_out_odds(penalty) for penalty in _PENALTIES}
    best = min(tried, key=lambda penalty: _cross_entropy(tried[penalty], targets))
    weights = fitted(np.ones(len(cases), bool), best)
    return dict(zip(names, weights.tolist(), strict=True)), expit(tried[best])


def _regression(table: Array, targets: Array, prior: Array, penalties: Array) -> Array:
    def loss(weights: Array) -> tuple[float, Array]:
        odds, pull = table @ weights, penalties * (weights - prior)
        value = _cross_entropy(odds, targets) + pull @ (weights - prior) / 2
        return float(value), table.T @ (expit(odds) - targets) + pull

    return np.asarray(minimize(loss, prior, jac=True, method="L-BFGS-B").x)


def _cross_entropy(odds: Array, targets: Array) -> float:
    return float((np.logaddexp(0, odds) - targets * odds).sum())
