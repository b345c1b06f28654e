import pytest

from apprentice.rewards import exact_match, f1


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        (" the  PARIS. ", "Paris"),
        ("NYC", ["New York", "NYC"]),
        ("42.", 42),
        ("1,000", "1000.0"),
        ("A", "a"),
        ("Zu\u0308rich", "Zürich"),
        ("**-5**", -5),
        ("$3.50", "3.50"),
        ('"2.5"', 2.5),
        ("+5", 5),
        (".5", 0.5),
    ],
)
def test_equal_answers_match(answer, reference):
    assert exact_match(answer, reference) == f1(answer, reference) == 1


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("", "Paris"),
        ("Paris or Rome", "Paris"),
        ("", "A"),
        ("the", "A"),
        ("15", "1.5"),
        ("5", -5),
        ("$1.5", "15"),
        ("1.5 million", "15 million"),
        ("1.5%", "15%"),
        ("**-5**", 5),
        ("3.10", "3.1"),
    ],
)
def test_empty_hedged_and_nearly_equal_answers_do_not(answer, reference):
    assert exact_match(answer, reference) == 0


def test_f1_counts_shared_words_but_not_for_yes_and_no():
    assert f1("John F Kennedy", "Kennedy") == pytest.approx(0.5)
    assert f1("yes no", "yes") == 0
