"""The arithmetic of asking by confidence, against formulas and made-up drafts."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apprentice.advice.confidence.budget import Budget
from apprentice.advice.confidence.calibration import Calibration, Trial
from apprentice.advice.confidence.fitting import Case, fit
from apprentice.advice.confidence.report import calibration_error, reliability
from apprentice.advice.gate import ANSWER, REPEATS, Confidence, kind_of
from apprentice.episode import Draft

KIND = kind_of(True, "agent", ANSWER)


def trials(*confidences):
    """Ten for each confidence, of which exactly that share is right."""
    outcomes = [(k, float(n < round(10 * k))) for k in confidences for n in range(10)]
    return [Trial([(KIND, k)], outcome, outcome) for k, outcome in outcomes]


def calibrated(own, **fields):
    return Calibration(confidence=Confidence({KIND: {}}), trials=own, **fields)


def test_a_calibrated_agent_scores_the_better_of_its_draft_and_asking():
    calibration = calibrated(own := trials(0.9, 0.5) * 2)
    way, gate = calibration.choose(0.3)
    assert way == "when unsure"
    assert calibration.prospect(gate, 0.3, own) == pytest.approx((0.8, 0.5))


@pytest.mark.parametrize(
    ("expert", "reuse", "threshold"), [(1, 0, 0.7), (0.8, 0, 0.5), (1, 1, 0.85), (0.8, 2, 0.7)]
)
def test_the_threshold_is_the_experts_outcome_less_the_cost_plus_the_worth(
    expert, reuse, threshold
):
    _, gate = calibrated(trials(0.99, 0.1), expert=expert, reuse=reuse).choose(0.3)
    assert gate.threshold(KIND) == pytest.approx(threshold)


@pytest.mark.parametrize(("right", "way"), [(0.2, "always"), (0.9, "never")])
def test_a_confidence_that_tells_nothing_gives_way_to_the_better_trivial_policy(right, way):
    own = [trial._replace(drafts=[(KIND, k)]) for k in (0.1, 0.99) for trial in trials(right) * 2]
    chosen, gate = calibrated(own).choose(0.3)
    assert chosen == way
    assert [gate.opens(KIND, k, 0) for k in (0.1, 0.99)] == [way == "always"] * 2


def test_a_few_lucky_drafts_do_not_stop_it_from_asking_about_their_kind():
    rare = kind_of(False, "agent", ANSWER)
    lucky = [Trial([(rare, 0.6)], outcome, outcome) for outcome in (1, 1, 1, 0)]
    own = [*trials(0.9, 0.5) * 2, *lucky]
    _, gate = Calibration(confidence=Confidence({KIND: {}, rare: {}}), trials=own).choose(0.3)
    assert gate.opens(rare, 0.1, 0)


def test_a_handful_of_right_drafts_does_not_stop_it_from_asking():
    assert calibrated(trials(1.0)[:4]).choose(0.3)[1].opens(KIND, 0.01, 0)


def test_asking_gets_no_credit_for_answers_that_it_would_not_have_stored():
    """The drafts are all sure, so nothing is asked, and the memory stays empty."""
    own = [Trial([(KIND, 0.9)], float(n < 32), float(n < 16)) for n in range(40)]
    assert calibrated(own).choose(0.3)[0] == "always"


def test_an_agent_that_always_asks_does_not_ask_the_same_question_twice():
    way, gate = calibrated(trials(0.1) * 4).choose(0.3)
    fresh, repeated = (gate.confidence.of(KIND, signs) for signs in ({}, {REPEATS: 1}))
    assert (way, gate.opens(KIND, fresh, 0), gate.opens(KIND, repeated, 0)) == (
        "always",
        True,
        False,
    )


def test_never_asking_is_judged_without_the_memory_that_asking_filled():
    own = [t._replace(outcome_without_memory=0.0) for t in trials(0.9, 0.9, 0.9, 0.0)]
    assert calibrated(own, reuse=3).choose(0.9)[0] == "when unsure"


def cases(count, seed, low=0.0, high=1.0):
    """The model's log odds are four times the true ones, and one sign is noise."""
    numbers, found = random.Random(seed), []
    for n in range(count):
        odds = numbers.gauss(0.5, 1.5)
        signs = {"constant": 1.0, "odds": 4 * odds, "noise": numbers.gauss()}
        is_right = numbers.random() < 1 / (1 + math.exp(-odds))
        found.append(Case(Draft(KIND, signs, 0.0), high if is_right else low, n % 5))
    return found


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-5, 10)])
def test_the_fit_undoes_overconfidence_on_any_scale(low, high):
    confidence, _ = fit(cases(2000, 0, low, high))
    for odds in (-2, 0, 2):
        expected = low + (high - low) / (1 + math.exp(-odds))
        found = confidence.of(KIND, {"constant": 1, "odds": 4 * odds})
        assert found == pytest.approx(expected, abs=0.03 * (high - low))


def test_trouble_that_calibration_never_met_lowers_the_confidence():
    confidence, _ = fit(cases(200, 0))
    usual = {"constant": 1, "odds": 8}
    assert confidence.of(KIND, usual | {"after an error": 1}) < 0.5 < confidence.of(KIND, usual)


def test_a_case_does_not_shape_its_own_held_out_confidence():
    """The first eight are one fold, and are all wrong or all right."""
    draft = Draft(KIND, {"constant": 1}, 0)
    others = [Case(draft, n % 2, 1 + n % 3) for n in range(12)]
    wrong, right = (fit([Case(draft, outcome, 0)] * 8 + others) for outcome in (0, 1))
    assert wrong[1][:8] == pytest.approx(right[1][:8])
    assert wrong[0].of(KIND, draft.signs) < 0.4 < 0.6 < right[0].of(KIND, draft.signs)


def test_the_calibration_error_weighs_each_tenth_by_its_drafts():
    bins = reliability([(0.92, 1), (0.98, 1), (1.0, 0), (0.25, 0)])
    assert [one["n"] for one in bins] == [1, 3]
    assert calibration_error(bins) == pytest.approx((0.25 + (2.9 - 2)) / 4)


def test_a_calibration_reads_as_it_was_written(tmp_path):
    calibration = calibrated(trials(0.5), update=3, expert_from={KIND: 0.9}, reuse=0.25)
    assert Calibration.read(tmp_path) is None
    calibration.write(tmp_path)
    assert Calibration.read(tmp_path) == calibration


@given(st.floats(0, 1), st.lists(st.none() | st.floats(0, 1), max_size=60))
def test_a_budget_is_never_passed(share, confidences):
    budget, asked = Budget(share), 0
    for count, confidence in enumerate(confidences, 1):
        permits = budget.for_request()
        asked += confidence is not None and permits(confidence)
        assert asked <= share * count + 1e-6


def test_a_budget_is_spent_on_the_least_sure():
    budget, numbers = Budget(0.2), random.Random(0)
    asked = [k for _ in range(2000) if budget.for_request()(k := numbers.random())]
    assert 360 < len(asked) <= 400 and sum(asked) / len(asked) < 0.15


@pytest.mark.parametrize(("right", "wrong", "expected"), [(8, 0, 1), (2, 6, 0.4)])
def test_a_repeated_answer_is_judged_by_how_such_answers_did(right, wrong, expected):
    """Not by its probability, which is low for words that are new to the model."""
    draft = Draft(KIND, {REPEATS: 1, "odds": 9}, 0.5)
    confidence, _ = fit([Case(draft, float(n < right), n % 5) for n in range(right + wrong)])
    assert confidence.of(KIND, {REPEATS: 1, "odds": -9}) == expected


def test_a_repeated_answer_is_not_flattered_by_its_own_outcome():
    draft = Draft(KIND, {REPEATS: 1}, 0.5)
    _, held_out = fit([Case(draft, 0.0, 0), Case(draft, 0.0, 0), Case(draft, 1.0, 1)])
    assert held_out == [1, 1, 0.5]
