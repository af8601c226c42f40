"""The martingale test: whether a set of scenarios, with its deflators, gives today's prices back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from seriatim.analysis.results import AnyRun, as_run, z_score
from seriatim.display import Exhibit
from seriatim.errors import InputError
from seriatim.inputs.scenarios import Scenarios, open_scenarios
from seriatim.inputs.scenarios.measure import role_of
from seriatim.inputs.scenarios.settings import parse_settings
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD, is_yield
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.esg.hull_white import DEFLATOR, zero_coupon_prices
from seriatim_kernels.esg.rates import TENORS
from seriatim_kernels.reserves.cte import Sample

if TYPE_CHECKING:
    import altair as alt

BONDS = "zero-coupon bonds"
FIGURES = ("ratio", "standard_error", "low", "high")
ROUNDING = 1e-5  # Scenarios without volatility have no sampling error, but a file may be rounded.


@dataclass(frozen=True, repr=False, kw_only=True)
class MartingaleTest(Exhibit):
    """The test gives each asset's mean deflated value over its price, by year. That `ratio` should be 1."""

    passed: bool

    def chart(self) -> "alt.TopLevelMixin":
        """Return a chart of each asset's ratio by year, in its interval."""
        from seriatim.analysis.charts import intervals

        return intervals(self.table)


def martingale_test(
    scenarios: AnyRun | pl.DataFrame | Mapping[str, Any], years: int | None = None, confidence: float = 0.99
) -> MartingaleTest:
    """Test that each fund, and a bond of each term, is on average worth today's price once it is deflated.

    Args:
        scenarios: A market-consistent run or its folder, a frame of scenarios, or the keys of `[scenarios]`.
        years: The years to test. By default, they are all that a run kept or a generator gives.
        confidence: The probability that sound scenarios pass. The intervals are widened to hold together.

    Examples:
        >>> curve = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.041, 0.048]})
        >>> model = {"generator": "hull_white", "mean_reversion": 0.05, "rate_volatility": 0.01}
        >>> seriatim.martingale_test(model | {"curve": curve, "count": 200, "years": 5, "seed": 1}).passed
        True
    """
    is_given = isinstance(scenarios, pl.DataFrame | Mapping)
    found = _load(scenarios, years) if is_given else as_run(scenarios).record.scenarios  # type: ignore[arg-type]
    if not found.is_risk_neutral:
        raise InputError("A martingale test needs deflators, which only a market-consistent run keeps.")
    tested = [
        (asset, year, ratios)
        for asset, by_month in _deflated(found)
        for year, ratios in enumerate(by_month[12::12][:years], 1)
    ]
    z_score(confidence)  # This refuses one that is out of range.
    z, sample = z_score(1 - (1 - confidence) / max(len(tested), 1)), found.sample
    rows = [(asset, year, *_mean_and_interval(sample, ratios, z)) for asset, year, ratios in tested]
    schema = {"asset": pl.String, "year": pl.Int64} | dict.fromkeys(FIGURES, pl.Float64)
    table = pl.DataFrame(rows, schema, orient="row")
    table = table.with_columns(passed=pl.lit(1).is_between("low", "high"))
    failed = table.filter(~pl.col("passed"))["asset"].unique(maintain_order=True)
    return MartingaleTest(
        f"Martingale test: {'FAILED for ' + ', '.join(failed) if len(failed) else 'passed'}",
        table,
        [f"With probability {100 * confidence:g}%, sound scenarios have 1 between every low and high."],
        dict.fromkeys(FIGURES, ".5f"),
        passed=failed.is_empty(),
    )


def _mean_and_interval(sample: Sample, values: Floats, z: float) -> tuple[float, ...]:
    """Return the mean, its standard error, and the ends of an interval that allows for skew (Hall, 1992).

    A few scenarios hold much of a fund's expected value. A set that lacks them has both a low mean and a low
    standard error, and a normal interval would fail it.
    """
    mean, error = sample.mean(values), sample.standard_error(values)
    skew = np.sum((sample.deviations(values) / error) ** 3) if error else 0.0
    ends = np.array([z, -z]) - skew / 6
    root = np.cbrt(1 + skew * ends)
    low, high = mean - error * 3 * ends / (root**2 + root + 1)
    return mean, error, low - ROUNDING, high + ROUNDING


def _load(given: object, years: int | None) -> Scenarios:
    settings = parse_settings(given)
    if (years := years or settings.years or 0) < 1:
        raise InputError("Say how many years of these scenarios to test, as in years=30.")
    source = open_scenarios(settings)
    funds = [name for name in source.series if not is_yield(name) and not role_of(name)]
    needs = dict.fromkeys(TENORS.keys() & source.series, 0) | {ONE_YEAR_YIELD: 12 * years - 1}
    return source.load(needs | dict.fromkeys([DEFLATOR, *funds], 12 * years), funds)


def _deflated(scenarios: Scenarios) -> Iterator[tuple[str, Floats]]:
    """Yield each asset's deflated value over its price, by month. Bonds go only as far as the curve does."""
    series, deflators = scenarios.series, scenarios.series[DEFLATOR]
    if scenarios.generator:
        curve, months = tuple(scenarios.generator.curve.rows()), len(deflators) - 1
    else:
        curve = tuple(
            (TENORS[name], scenarios.sample.mean(series[name][0])) for name in TENORS if name in series
        )
        months = min(round(12 * curve[-1][0]), len(deflators) - 1)
    yield BONDS, deflators[: months + 1] / zero_coupon_prices(curve, months)[:, None]
    for fund in scenarios.funds:
        wealth = np.cumprod(1 + series[fund][: len(deflators)], axis=0)
        yield fund, wealth * deflators[: len(wealth)]
