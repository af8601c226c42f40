"""A minimum reserve needs deterministic scenarios in the patterns of VM-20 Appendix 1."""

import math

import numpy as np
import polars as pl
import pytest

from seriatim import InputError
from seriatim.inputs.deterministic import load_deterministic
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim_kernels.esg.paths import Academy
from support import one_plan, scenario_frame

MONTHS = 480


def square_root_set(start=0.04, reversion=0.01):
    """The Manual's shocks on a mean-reverting square-root rate with a fractional floor, as GOES has."""

    def pop(month):
        return 1.282 * (math.sqrt(month + 1) - math.sqrt(month))

    def wave(month):
        return 1.282 / math.sqrt(60) * (-1) ** (month // 60)

    def delayed(month):
        return 0 if month < 120 else 1.414 * pop(month - 120) if month < 240 else pop(month)

    level, yields, returns = np.full(16, start + 0.02), [], [np.zeros(16)]
    for month in range(MONTHS + 1):
        yields.append(np.maximum(level - 0.02, 0.004 + 0.2 * (level - 0.024)))
        up, turning, late = pop(month), wave(month), delayed(month)
        inverting, valuation = 0.1 * (-1) ** (month // 36), -0.1 if month < 240 else 0.005
        shocks = [*np.repeat([up, -up, turning, -turning], 2), 0, inverting, 0, valuation]
        shocks += [late, late, -late, -late]
        level = level + reversion * (0.05 - level) + 0.01 * np.sqrt(level) * shocks
        returns.append(0.006 + 0.045 * up * np.array([1, -1] * 4 + [0] * 4 + [1, -1] * 2))
    return {"ust_1y": np.array(yields).T, "us": np.array(returns[:-1]).T}


def academy_set(short, long):
    model = Academy(((1, short), (20, long)), seed=0)
    return {name: path.T for name, path in model.sixteen_paths(MONTHS, ["ust_1y", "us"]).items()}


def load(series, years=40, start=None, category="term", keep=range(1, 17)):
    frame = scenario_frame(MONTHS, **series).filter(pl.col("scenario").is_in(keep))
    segment = SegmentBasis("vm20", None, 0, None, 12 * years, years, reserving_category=category)
    opening = np.array([[series["ust_1y"][0, 0] if start is None else start]])
    return load_deterministic(
        one_plan(deterministic_scenarios=frame),
        {"term": segment},
        {"ust_1y": 12 * years - 1, "us": 12 * years},
        ["us"],
        Scenarios(np.array([1]), {"ust_1y": opening}),
    )


@pytest.mark.parametrize("years", [1, 10, 11, 40])
def test_either_generators_patterns_pass_from_any_curve_and_when_rounded(years):
    sets = [academy_set(*curve) for curve in [(0.001, 0.0145), (0.054, 0.042), (0.04, 0.048), (0.12, 0.13)]]
    sets += [square_root_set(*model) for model in [(0.001, 0.003), (0.04, 0.01), (0.1, 0.03)]]
    for series in sets:
        rounded = {name: values.round(5) for name, values in series.items()}
        assert not load(rounded, years).illustrative
        assert load(rounded, years, keep=[12]).ids.tolist() == [12]


def swapped(name, one, other):
    series = square_root_set()
    series[name][[one - 1, other - 1]] = series[name][[other - 1, one - 1]]
    return series


RANDOM = 0.04 + np.pad(np.random.default_rng(1).normal(0, 0.001, (16, MONTHS)), ((0, 0), (1, 0))).cumsum(1)


@pytest.mark.parametrize(
    ("series", "keys", "message"),
    [
        ({"ust_1y": RANDOM, "us": 0}, {}, "1 and 2 should have the same yields"),
        ({"ust_1y": RANDOM, "us": 0}, {"keep": [12]}, "at random in scenario 12"),
        ({"ust_1y": np.full((16, 1), 0.04), "us": 0}, {}, "higher in scenario 1 than in scenario 9"),
        (swapped("ust_1y", 9, 12), {}, "9 and 11 should have the same yields"),
        (swapped("ust_1y", 10, 12), {"years": 3}, "higher in scenario 9 than in scenario 12"),
        (swapped("us", 3, 4), {}, "us should earn more in scenario 3"),
        (square_root_set(), {"start": 0.045}, "starts at 4.00%, and that of the stochastic set at 4.50%"),
        (square_root_set(), {"start": 0.039, "keep": [12]}, "starts at 4.00%"),
    ],
)
def test_other_sets_give_no_minimum_reserve_and_are_otherwise_illustrative(series, keys, message):
    with pytest.raises(InputError, match=message):
        load(series, **keys)
    assert load(series, category=None, **keys).illustrative
