import math

import numpy as np
import pytest

from wdsloader.limits import LossLimit


@pytest.mark.parametrize(
    ("total", "allowed"), [(1, 0), (3, 1), (10, 5), (100, 5), (599, 5), (600, 6), (10**6, 10**4)]
)
def test_by_default_one_percent_or_five_may_be_lost_and_never_over_half(total, allowed):
    assert LossLimit.parse(None).allowed(total) == allowed


@pytest.mark.parametrize(
    ("value", "allowed"),
    [(0, 0), (1, 1), (np.int8(7), 7), ("7", 7), (0.29, 29), ("0.2", 20), (" 20 %", 20), (1.0, 100)],
)  # fmt: skip
def test_a_limit_is_a_number_or_a_share(value, allowed):
    assert LossLimit.parse(value).allowed(100) == allowed


@pytest.mark.parametrize("value", [-1, 1.5, 5.0, math.nan, True, "many", "120%", "-3", [5]])
def test_anything_else_is_refused_by_the_options_name(value):
    with pytest.raises(ValueError, match="--max-rejects is a number of samples, or a share"):
        LossLimit.parse(value, "--max-rejects")


def test_a_running_job_may_lose_a_hundred_rows_or_five_percent():
    assert LossLimit().allowed_while_running(8) == 100
    assert LossLimit().allowed_while_running(10_000) == 500
    assert LossLimit(share=0.2).allowed_while_running(10_000) == 2400  # with room for bad luck
    assert LossLimit(number=3).allowed_while_running(10_000) == math.inf
