import pytest
from scipy import stats

from apprentice import Episode
from apprentice.training.statistics import interval, paired_gain


@pytest.mark.parametrize("wins", [0, 7, 20])
def test_a_rate_gets_wilsons_interval(wins):
    got = interval([1.0] * wins + [0.0] * (20 - wins))
    expected = stats.binomtest(wins, 20).proportion_ci(method="wilson")
    assert (got["low"], got["high"]) == pytest.approx(tuple(expected))


def test_a_gain_is_paired_by_task_and_leaves_out_the_unscored():
    before, after = [0.1, 0.5, 0.9, None], [0.3, 0.6, 1.0, 1.0]
    got = paired_gain(
        [Episode(n, outcome=value) for n, value in enumerate(before)],
        [Episode(n, outcome=value) for n, value in enumerate(after)][::-1],
    )
    expected = stats.ttest_rel(after[:3], before[:3]).confidence_interval()
    assert (got["low"], got["high"], got["n"]) == pytest.approx((*expected, 3))
