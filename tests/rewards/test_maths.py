import os
import signal
from decimal import Decimal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from apprentice.errors import BrokenReference
from apprentice.rewards import math_match

pytest.importorskip("math_verify")

WHOLE = [
    ("5 3/4", "23/4", "3"),
    ("-5 3/4", -5.75, "-2"),
    ("5¾", 5.75, "5"),
    (r"2\sqrt{3}", r"\sqrt{12}", "2"),
    ("2√3", r"2\sqrt{3}", "2"),
    ("2*sqrt(3)", r"2\sqrt{3}", "2"),
    ("2e3", 2000, "2"),
    ("1e-05", "0.00001", "1"),
    ("0.00001", 1e-05, "0"),
    ("0.0000001", "10^{-7}", "0.0000002"),
    (r"2\pi", r"\pi \cdot 2", "2"),
    ("2π", r"2\pi", "2"),
    ("(1, 2)", "(1,2)", "2"),
    ("[0, ∞)", r"[0,\infty)", "0"),
    ("(1, 2]", "(1,2]", "2"),
    ("2x + 1", "1+2x", "1"),
    ("3 + 4i", "4i+3", "3"),
    ("2**3", 8, "2"),
    ("2³", 8, "2"),
    ("\u22125", -5, "5"),
    ("1 000", 1000, "0"),
    (r"\frac{1}{2} + \frac{1}{3}", "5/6", "1/3"),
    ("2·10^3", 2000, "2"),
    ("2 \u22c5 3", 6, "2"),
    ("2·3", 6, "2"),
    ("3 sin x", r"3\sin(x)", "3"),
    ("3xyz", "3zyx", "3"),
    ("sqrt 2", r"\sqrt{2}", "2"),
    ("log 100", r"\log(100)", "100"),
    ("2 ln 3", r"2\ln(3)", "3"),
    ("5 million", 5_000_000, "5"),
    ("1.5 Billion", 1_500_000_000, "1.5"),
    ("5 hundred thousand", 500_000, "500"),
    ("2t", "t*2", "2"),
    ("4ab", "4ba", "4"),
]


@pytest.mark.parametrize(("formula", "value", "fragment"), WHOLE)
def test_an_answer_is_read_whole(formula, value, fragment):
    for form in ("@", "**@**.", "With 7 left, the answer is @.", "So we get $@$", r"\boxed{@}"):
        answer = form.replace("@", formula)
        assert (math_match(answer, value), math_match(answer, fragment)) == (1, 0), answer
    assert math_match(formula, formula) == 1


def test_the_usual_ways_to_give_a_number_are_read():
    answers = """18|18.|18.0|$18|\\$18.00|**$18**|#### 18|= 18|A: 18
    18 dollars|The answer is 18.|18kg|18cm|18mph|18 m|18km/h|the 18th|18 logs|18 tan hats
    x = 18|18 L|It is 18 cm².|18 km/h|18 m²|18°|18 €
    9 * 2 = 18|First 3, then 18 a day.|She makes 9 * $2 = $18 a day.|- 9 eggs\n- Total: 18|3 18"""
    for answer in answers.replace("\n    ", "|").split("|"):
        assert (math_match(answer, 18), math_match(answer, 9)) == (1, 0), answer
    assert math_match("It is $\\frac{1}{2}$.", "0.5") == math_match("x = 1,000", 1000) == 1
    assert math_match("0.333333", "1/3") == math_match("50%", 0.5) == math_match("2", [1, 2]) == 1
    assert (math_match("It is $5 million.", 5e6), math_match("It is $5 million.", 5)) == (1, 0)
    assert math_match("17", "18") == math_match("", "0") == math_match("3 4", 7) == 0


@given(st.integers(-(10**9), 10**9), st.integers(-12, 3), st.sampled_from(["f", ",f", "e"]))
def test_a_number_equals_its_spellings_and_not_its_neighbour(digits, power, form):
    number, neighbour = (Decimal(n).scaleb(power) for n in (digits, digits + 1))
    assert math_match(format(number, form), float(number)) == 1
    assert math_match(format(neighbour, form), float(number)) == 0


@pytest.mark.parametrize("reference", [None, "", " ", float("nan"), []])
def test_a_broken_reference_is_no_wrong_answer(reference):
    with pytest.raises(BrokenReference):
        math_match("nan", reference)


def test_a_huge_answer_ends_and_a_time_out_is_not_remembered(monkeypatch):
    math_match("1", "2")
    (worker,) = (p for p in psutil.Process().children() if "math_worker" in str(p.cmdline()))
    os.kill(worker.pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr("apprentice.rewards.maths._SECONDS", 0.5)
        assert math_match("82/2", 41) == math_match("$9^{9^{9^9}}$", 41) == 0
    assert math_match("82/2", 41) == 1
