from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from apprentice.core.values import is_empty, is_missing


@pytest.mark.parametrize(
    "value", [None, float("nan"), np.float32("nan"), Decimal("nan"), pd.NA, pd.NaT]
)
def test_every_librarys_missing_value_is_missing(value):
    assert is_missing(value) and is_empty(value)


@pytest.mark.parametrize("value", [0, False, "nan", [], np.array([np.nan, 1]), pd.Series([None])])
def test_a_false_value_or_a_container_is_not_missing(value):
    assert not is_missing(value) and not is_empty(value)


def test_white_space_is_empty_but_not_missing():
    assert is_empty(" \n") and not is_missing(" \n")
