from itertools import combinations
from statistics import fmean

import pytest
from scipy import stats

from apprentice import Episode
from apprentice.evaluation.statistics import interval, paired_gain, pass_at_k


@pytest.mark.parametrize("wins", [0, 7, 20])
def test_a_rate_gets_wilsons_interval(wins):
    got = interval([1.0] * wins + [0.0] * (20 - wins))
    expected = stats.binomtest(wins, 20).proportion_ci(method="wilson")
    assert (got["low"], got["high"]) == pytest.approx(tuple(expected))


def test_a_gain_is_paired_by_task_and_leaves_out_the_unscored():
    before, after = [0.1, 0.5, 0.9] * 7 + [None], [0.3, 0.6, 1.0] * 7 + [1.0]
    got = paired_gain(
        [Episode(n, outcome=value) for n, value in enumerate(before)],
        [Episode(n, outcome=value) for n, value in enumerate(after)][::-1],
    )
    expected = stats.ttest_rel(after[:21], before[:21]).confidence_interval()
    assert (got["low"], got["high"], got["n"]) == pytest.approx((*expected, 21))


def test_pass_at_k_is_the_share_of_subsets_with_a_success():
    tasks = [[1, 0, 0, 0, 0], [1, 1, 0, 0.5, None]]
    attempts = [
        [Episode(n, outcome=o) for n, o in enumerate(row)] for row in zip(*tasks, strict=True)
    ]
    found = pass_at_k(attempts)
    for k in (1, 2, 4, 5):
        subsets = (list(combinations([o for o in task if o is not None], k)) for task in tasks)
        shares = [fmean(1 in subset for subset in own) for own in subsets if own]
        assert found[f"pass@{k}"]["outcome"] == pytest.approx(fmean(shares))


def gain_of(lost, won, kept):
    """From outcomes of 0 and 1, of which a metric is a copy."""
    pairs = [(1.0, 0.0)] * lost + [(0.0, 1.0)] * won + [(1.0, 1.0)] * kept
    before, after = (
        [Episode(n, outcome=value, metrics={"copy": value}) for n, value in enumerate(side)]
        for side in zip(*pairs, strict=True)
    )
    return paired_gain(before, after)


def test_a_gain_in_a_rate_gets_bonett_and_prices_interval():
    """The values are those of R's contingencytables package, for its data set `cavo_2012`."""
    gain = gain_of(lost=16, won=6, kept=139)
    for got in (gain, gain["metrics"]["copy"]):
        expected = pytest.approx((-0.0621, -0.1195, -0.0032), abs=5e-5)
        assert (got["outcome"], got["low"], got["high"]) == expected


@pytest.mark.parametrize("counts", [(99, 0, 1), (0, 0, 13), (0, 13, 0), (1, 0, 0)])
def test_a_gain_in_a_rate_is_neither_impossible_nor_certain(counts):
    gain = gain_of(*counts)
    assert -1 <= gain["low"] <= gain["outcome"] <= gain["high"] <= 1
    assert gain["high"] - gain["low"] > 0.01
