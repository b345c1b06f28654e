from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from apprentice import Episode, Step, rewards
from apprentice.errors import BrokenReference
from apprentice.rewards import exact_match, f1, majority_vote, normalize

EQUAL = [
    (" the  PARIS. ", "Paris"),
    ("NYC", ["New York", "NYC", ""]),
    ("NYC", np.array(["New York", "NYC"])),
    ("42.", 42),
    ("1,000", "1000.0"),
    ("1,00,000", 100_000),
    ("A", "a"),
    ("(B)", "B."),
    ("Zu\u0308rich", "Zürich"),
    ("STRASSE", "Straße"),
    ("**-5**", -5),
    ('**"Rome"**!', "`Rome`"),
    ("$3.50", "3.50"),
    ("-$3.50", -3.5),
    ("5 €", "€5.00"),
    ('"2.5"', 2.5),
    ("“Dune”", "«Dune»"),
    ("+5", 5),
    ("-0.0", 0),
    (".5", 0.5),
    ("12.5", "12.50"),
    ("0.00001", 1e-05),
    ("0.3", 0.1 + 0.2),
    ("0.1", np.float32(0.1)),
    ("12.5", Decimal("12.500")),
    ("0", Decimal("0E-10")),
    ("O\u2019Hare", "O'Hare"),
    ("南京。", "南京"),
    ("「南京 大学」", "南京大学"),
    ("价格12.50元", "价格 12.5 元"),
    ("\u22125", "-5"),
    ("\uff11\uff12", 12),
    ("\u0663\u066b\u0665", 3.5),
    ("5½", "5 1/2"),
    ("x = -1", "x=-1.0"),
    ("1.5kg", "1.50 kg"),
    ("50 %", "50%"),
    ("≥5", ">= 5"),
    ("(1,2)", "(1, 2)"),
    ("[1.50,2.0]", "[1.5, 2]"),
    ("[100,200]", "[100, 200]"),
    ("x = (100,200)", "x=(100, 200)"),
    ("[1,000, 2,000]", "[1000,2000]"),
    ("['a b','c']", '["a b", "c"].'),
    ("1,2;3", "1, 2; 3"),
    ("1,000; 2,000", "1000; 2000"),
    ("UTC-5", "UTC \u22125"),
    ("1990\u20131995", "1990 - 1995"),
    ("U.S.A.", "USA"),
    ("J. K. Rowling", "J.K. Rowling"),
    ("Jean-Paul", "Jean Paul"),
    ("e-mail", "email"),
    ("COVID-19", "covid19"),
    ("Paris, France", "Paris (France)"),
    ("To Kill a Mockingbird", "to kill mockingbird"),
    ("a 5-star hotel", "5 star hotel"),
    ("an apple and a T-shirt", "apple and T-shirt"),
    ("the 1990s", "1990's"),
    ("Par\u00adis\u200b", "Paris"),
    ("?", "?"),
    ("nan", "Nan"),
    ("true", True),
]
DIFFERENT = """
    | Paris ¦ Paris or Rome | Paris ¦ | A ¦ the | A ¦ . | ? ¦ 15 | 1.5 ¦ 5 | -5 ¦ $1.5 | 15
    1.5 million | 15 million ¦ 1.5% | 15% ¦ **-5** | 5 ¦ 12 | 1/2 ¦ <5 | >5 ¦ <5 | 5 ¦ <=5 | <5
    x=1 | x=-1 ¦ 15kg | 1.5kg ¦ C | C++ ¦ C# | C++ ¦ C | C# ¦ A, C | C ¦ A C | C ¦ A or C | or C
    Vitamin A | Vitamin ¦ Hepatitis A virus | Hepatitis virus ¦ A minor | minor ¦ A | A- ¦ O+ | O-
    A* | A ¦ .NET | NET ¦ 2² | 22 ¦ 2^3 | 23 ¦ 2*3 | 23 ¦ 5½ | 51/2 ¦ 5 3/4 | 53/4 ¦ 3:30 | 330
    3:4 | 3/4 ¦ 1,2 | 12 ¦ 1,5 | 1.5 ¦ 1.000,5 | 1,5 ¦ -0,5 | 0,5 ¦ 0,001 | 1 ¦ 1-2 | 1, -2
    $5 | €5 ¦ 50% | 50 ¦ 5! | 5 ¦ 5' | 5" ¦ f'(x) | f(x) ¦ x-y | xy ¦ x-1 | x+1 ¦ x!=1 | x=1
    (1, 2) | [1, 2] ¦ (a+b)*c | a+b*c ¦ a-(b-c) | a-b-c ¦ v1.10 | v1.1 ¦ 1.2.10 | 1.2.1 ¦ 007 | 7
    UTC-5 | UTC+5 ¦ UTC-5 | UTC +5 ¦ 温度-5 | 温度5 ¦ 10 | 100 ¦ 1e5 | 1e-5 ¦ 1e9999 | 1e9998
    9007199254740993 | 9007199254740992 ¦ __init__ | init ¦ 👍 | 👎 ¦ 101₂ | 1012
    1-2 | 12 ¦ कि | की ¦ [["a","b"],["c"]] | [["a"],["b","c"]] ¦ ['a b','c'] | ['a','b c']
    1,2;3 | 1;2,3 ¦ x,y;z | x;y,z ¦ [1,234] | [1234] ¦ UTC-5 | UTC 5 ¦ GMT-10 | GMT10
    (x y, z) | (x, y z) ¦ {"x": "y", "z": 1} | {"x y": "z", "": 1}
"""


@pytest.mark.parametrize(("answer", "reference"), EQUAL)
def test_equal_answers_match(answer, reference):
    assert exact_match(answer, reference) == f1(answer, reference) == 1


@pytest.mark.parametrize("pair", DIFFERENT.strip().replace("\n", "¦").split("¦"))
def test_answers_that_mean_different_things_do_not_match(pair):
    answer, reference = map(str.strip, pair.split("|"))
    assert exact_match(answer, reference) == 0 and normalize(answer) != normalize(reference)


def test_f1_counts_shared_words_but_not_for_yes_and_no():
    assert f1("John F Kennedy", "Kennedy") == pytest.approx(0.5)
    assert f1("yes no", "yes") == f1("<5", ">5") == f1("C", "C++") == f1("$5", "€5") == 0


def test_f1_gives_partial_credit_in_scripts_without_spaces():
    assert f1("南京市", "南京") == pytest.approx(0.8) and f1("上海", "南京") == 0
    assert 0 < f1("東京タワー", "タワー") < 1 and 0 < f1("กรุงเทพมหานคร", "กรุงเทพ") < 1


NUMBERS = st.builds(
    lambda digits, power: Decimal(digits).scaleb(power),
    st.integers(-200, 200) | st.integers(-(10**20), 10**20),
    st.integers(-9, 4),
)
SETTINGS = st.sampled_from(["{}", "{}.", "**{}**", '"{}"', "x = {}", "{} kg", "{}%", "约{}元"])


@st.composite
def spellings(draw, number):
    digits = f"{number:f}"
    written = [digits, f"{number:,f}", f"{number:e}", f"{number:E}", f"{number:.12f}"]
    written += [digits.replace("-", "\u2212"), f"{number:,f}".replace(",", "\u202f")]
    if abs(number) < 1 and "." in digits:
        written.append(digits.replace("0.", ".", 1))
    return draw(st.sampled_from(written))


@settings(max_examples=300)
@given(st.data(), NUMBERS, SETTINGS)
def test_a_value_matches_each_of_its_usual_spellings(data, number, setting):
    one, other = (data.draw(spellings(number)) for _ in range(2))
    assert exact_match(setting.format(one), setting.format(other)) == 1
    assert normalize(one) == normalize(other) and exact_match(one, number) == f1(one, number) == 1
    if Decimal(repr(float(number))) == number:
        assert exact_match(one, float(number)) == 1


@settings(max_examples=300)
@given(st.data(), NUMBERS, SETTINGS)
def test_two_different_numbers_never_match(data, number, setting):
    near = [-number, number * 10, number / 1000, number + 1, number.next_plus()]
    other = data.draw(NUMBERS | st.sampled_from(near))
    assume(Fraction(number) != Fraction(other) and other.adjusted() > -10)
    assume(Decimal(f"{other:.12f}") == other)
    one, two = (data.draw(spellings(value)) for value in (number, other))
    assert exact_match(setting.format(one), setting.format(two)) == f1(one, two) == 0


@given(st.text(min_size=1).filter(lambda text: text.strip() and normalize(text)))
def test_any_text_matches_itself_and_no_empty_answer(text):
    assert exact_match(f" {text}\n", text) == 1 and exact_match("", text) == 0


@pytest.mark.parametrize(
    "piece", ["1", "1,", "1.", "a ", "* ", "*", "'a ", "-", "$", "a1", "(", "é"]
)
def test_a_long_answer_is_read_without_a_hang(piece):
    assert exact_match(piece * 50_000 + "x", "Paris") == 0


def test_votes_keep_meaning_and_ignore_spelling():
    def outcomes(*answers):
        return majority_vote({}, [Episode(0, [Step([], [], text=text)]) for text in answers])

    assert outcomes("1/2", "12", "1.2", "<12") == [0] * 4
    assert outcomes("$12.50", "12.5", "125", "-12.5") == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("answer", "reference", "exact", "overlap"),
    [
        ("12", "1/2", 1, 1),
        ("15", -1.5, 1, 1),
        ("The C", ["Java", "C++"], 1, 1),
        ("12.5", "12.50", 0, 0),
        ("O\u2019Hare", "O'Hare", 0, 0),
        ("Jean-Paul Sartre", "Jean Paul Sartre", 0, 0.4),
        ("yes it is", "yes", 0, 0),
    ],
)
def test_squads_rule_is_the_published_one(answer, reference, exact, overlap):
    assert rewards.squad_exact_match(answer, reference) == exact
    assert rewards.squad_f1(answer, reference) == pytest.approx(overlap)


def test_squads_rule_does_not_pay_for_saying_nothing():
    assert rewards.squad_exact_match("", "The The") == 0
    assert rewards.squad_exact_match("The The", "The The") == 1


BROKEN = [None, float("nan"), np.float32("nan"), Decimal("NaN"), pd.NA, pd.NaT, "", " \n", "\ufeff"]
BROKEN += [[], (), np.array([]), [""], ["nan", None], {"target": []}, {"answer": "nan"}]


@pytest.mark.parametrize("name", ["exact_match", "f1", "squad_exact_match", "squad_f1"])
def test_a_broken_reference_is_no_wrong_answer(name):
    for reference in BROKEN:
        for answer in ("nan", ""):
            with pytest.raises(BrokenReference):
                getattr(rewards, name)(answer, reference)
