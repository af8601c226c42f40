"""The generator against the Academy's published figures, and against its equations worked by hand."""

import math

import numpy as np
import pytest

from seriatim_kernels.esg.funds import BOND_FUNDS, CORRELATIONS, bond_returns, correlation_matrix
from seriatim_kernels.esg.paths import SERIES, Academy, correlate
from seriatim_kernels.esg.rates import TENORS, long_rate_and_slope, treasury_yields

CURVE = dict(zip(TENORS, [0.044, 0.043, 0.04, 0.041, 0.042, 0.043, 0.044, 0.045, 0.05, 0.048], strict=True))
POINTS = tuple(zip(TENORS.values(), CURVE.values(), strict=True))

# C-3 Phase II report (2005), Appendix 2, Table 3: percentiles 2.5, 5, 10, 90, 95 and 97.5, by years.
US_WEALTH_RATIOS = {
    1: [0.776, 0.828, 0.888, 1.294, 1.362, 1.424],
    5: [0.719, 0.810, 0.931, 2.193, 2.462, 2.720],
    10: [0.785, 0.929, 1.116, 3.823, 4.525, 5.218],
    20: [1.122, 1.403, 1.790, 10.063, 12.869, 16.041],
}
# The supplement on the pre-packaged scenarios, Table 14: percentiles 10, 50 and 90 after 10 years.
OTHER_WEALTH_RATIOS = {
    "intl": [1.048, 2.120, 4.223],
    "small": [0.932, 2.191, 4.851],
    "aggr": [0.780, 2.219, 6.059],
}


@pytest.fixture(scope="module")
def wealth():
    ratios = {fund: [] for fund in ["us", *OTHER_WEALTH_RATIOS]}
    for first in range(0, 20_000, 1000):
        for fund, path in Academy(POINTS, 1).paths(range(first, first + 1000), 240, ratios).items():
            ratios[fund].append(np.cumprod(1 + path, axis=0)[::12].copy())
    return {fund: np.hstack(by_year) for fund, by_year in ratios.items()}


@pytest.mark.parametrize("years", US_WEALTH_RATIOS)
def test_us_equity_matches_the_published_wealth_ratios(wealth, years):
    percentiles = np.percentile(wealth["us"][years], [2.5, 5, 10, 90, 95, 97.5])
    assert percentiles == pytest.approx(US_WEALTH_RATIOS[years], rel=0.035)


@pytest.mark.parametrize("fund", OTHER_WEALTH_RATIOS)
def test_other_equity_matches_the_published_wealth_ratios(wealth, fund):
    assert np.percentile(wealth[fund][10], [10, 50, 90]) == pytest.approx(
        OTHER_WEALTH_RATIOS[fund], rel=0.035
    )


def test_one_month_of_rates_by_hand():
    long_rate, slope = long_rate_and_slope(
        CURVE | {"ust_1y": 0.03}, np.array([[[1.0]], [[-2.0]], [[0.5]]]), 0.04
    )
    volatility = 0.0287 * math.exp(0.11489 * 0.5)
    slope_shock = -0.19197 - 2 * math.sqrt(1 - 0.19197**2)
    assert long_rate[1, 0] == pytest.approx(0.05 * 0.8**0.00509 * math.exp(0.25164 * -0.01 + volatility))
    assert slope[1, 0] == pytest.approx(
        0.02 - 0.02685 * 0.01 + 0.0002 * math.log(1.25) + 0.04148 * 0.05 * slope_shock
    )


def test_without_shocks_rates_settle_at_the_mean_reversion_point():
    long_rate, slope = long_rate_and_slope(CURVE, np.zeros((3, 1800, 1)), 0.06)
    assert treasury_yields(20, 0.05, long_rate, slope)[-1, 0] == pytest.approx(0.06, rel=1e-4)
    assert treasury_yields(1, 0.04, long_rate, slope)[-1, 0] == pytest.approx(0.05, rel=1e-4)


def test_the_misfit_to_the_starting_curve_fades_in_a_year():
    flat = treasury_yields(5, 0.052, np.full((14, 1), 0.04), np.zeros((14, 1)))
    assert flat[[0, 6, 12, 13], 0] == pytest.approx([0.052, 0.046, 0.04, 0.04])


def test_a_bond_fund_earns_its_opening_yield_and_loses_by_its_duration():
    returns = bond_returns(BOND_FUNDS["ltcorp"], np.array([[0.04], [0.05]]), np.array([[1.0]]))
    assert returns[:, 0] == pytest.approx([0, 0.04704 / 12 - 0.0581293 + 0.08282 * 0.2])


@pytest.mark.parametrize(
    ("first", "second", "published"),
    [
        ("us", "us volatility", -0.249),
        ("us", "small", 0.829),
        ("itgvt", "ltcorp", 0.697),
        ("aggr", "aggr", 1),
    ],
)
def test_shocks_have_the_published_correlations(first, second, published):
    rows = [correlate(correlation_matrix(), list(CORRELATIONS).index(n), np.eye(11)) for n in (first, second)]
    assert rows[0] @ rows[1] == pytest.approx(published)


def test_paths_start_on_the_curve_and_blends_are_blends():
    paths = Academy(POINTS, 3).paths(range(1, 51), 360)
    assert {name: paths[name][0, 7] for name in TENORS} == CURVE
    assert min(paths[name].min() for name in TENORS) == 0.0001
    np.testing.assert_allclose(
        paths["balanced"], 0.6 * paths["us"] + 0.26 * paths["itgvt"] + 0.14 * paths["ltcorp"], atol=1e-15
    )


@pytest.mark.parametrize(("scenarios", "months"), [(range(1, 11), 60), (range(1, 21), 13), (range(7, 8), 1)])
def test_a_path_does_not_depend_on_the_count_or_the_length(scenarios, months):
    whole, part = Academy(POINTS, 5).paths(range(1, 21), 60), Academy(POINTS, 5).paths(scenarios, months)
    for name in SERIES:
        assert np.array_equal(part[name], whole[name][: months + 1, scenarios.start - 1 : scenarios.stop - 1])


def test_neighbouring_seeds_share_no_scenario():
    first, second = (Academy(POINTS, seed).paths(range(1, 21), 1)["us"][1] for seed in (1, 2))
    assert len({*first, *second}) == 40
