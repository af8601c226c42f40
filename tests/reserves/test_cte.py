import numpy as np
import pytest
from scipy.stats import norm

from seriatim_kernels.reserves.cte import tail


@pytest.mark.parametrize(
    ("outcomes", "level", "expected"),
    [
        (range(1, 1001), 0.7, 850.5),
        (range(1, 1001), 0.9, 950.5),
        (range(1, 1001), 0, 500.5),
        ([0] * 990 + [1e6] * 10, 0.7, 1e7 / 300),
        (range(1, 17), 0.7, (16 + 15 + 14 + 13 + 0.8 * 12) / 4.8),
        ([5, 9], 0.7, 9),
        # The Academy's C-3 Phase II report, June 2005.
        ([100, 58, 38, 22, 12, 7, 3] + [0] * 93, 0.9, 24),
        ([100, 58, 38, 22, 12, 7, 3] + [0] * 93, 0.95, 46),
    ],
)
def test_the_tail_mean_is_exact(outcomes, level, expected):
    shuffled = np.random.default_rng(0).permutation(list(outcomes))
    assert tail(shuffled, level).cte == pytest.approx(expected, rel=1e-15)


def test_the_standard_error_matches_the_spread_of_many_samples():
    tails = np.array([tail(sample) for sample in np.random.default_rng(1).standard_normal((2000, 1000))])
    assert tails[:, 0].mean() == pytest.approx(norm.pdf(norm.ppf(0.7)) / 0.3, abs=0.004)
    assert tails[:, 1].mean() == pytest.approx(tails[:, 0].std(), rel=0.04)


@pytest.mark.parametrize("level", [70, 1, -0.1, float("nan")])
def test_a_level_that_is_no_share_is_refused(level):
    with pytest.raises(ValueError, match=r"such as 0\.7"):
        tail([1, 2], level)
