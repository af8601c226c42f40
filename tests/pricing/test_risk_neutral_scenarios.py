"""The Hull-White generator, against closed forms."""

import math

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import seriatim
from seriatim import InputError
from seriatim.cli.app import app
from seriatim.inputs.scenarios import ScenarioSettings, open_scenarios, regenerate
from seriatim_kernels.esg.hull_white import zero_coupon_prices
from seriatim_kernels.reserves.cte import Sample, tail, tail_shares

CURVE = pl.DataFrame({"tenor_years": [0.25, 1, 10, 15, 30], "yield": [0.02, 0.025, 0.04, 0.047, 0.045]})
A, SIGMA = 0.1, 0.015
MODEL = {
    "generator": "hull_white",
    "curve": CURVE,
    "count": 6,
    "years": 2,
    "seed": 1,
    "mean_reversion": A,
    "rate_volatility": SIGMA,
    "fund_volatility": {"us": 0.2, "intl": 0.25},
    "correlations": {"us": {"intl": 0.7, "rates": -0.3}},
}


def load(needs, **changes):
    return open_scenarios(ScenarioSettings(**MODEL | changes)).load(needs, needs.keys() & {"us", "intl"})


@pytest.fixture(scope="module")
def many():
    return load(
        dict.fromkeys(["deflator", "ust_6m", "ust_1y", "ust_5y", "us", "intl"], 120), count=6000, years=10
    )


def assert_mean(scenarios, values, expected):
    assert abs(scenarios.sample.mean(values) - expected) < 3.5 * scenarios.sample.standard_error(values)


def test_every_bond_on_the_curve_is_priced_at_par():
    prices = zero_coupon_prices(tuple(CURVE.rows()), 360)
    for years, coupon in CURVE.rows()[1:]:
        months = round(12 * years)
        assert coupon / 2 * prices[6 : months + 1 : 6].sum() + prices[months] == pytest.approx(1, abs=1e-14)
    opening = seriatim.generate_scenarios(**MODEL).row(0, named=True)
    assert [opening[f"ust_{n}"] for n in ("3m", "1y", "10y", "30y")] == pytest.approx(
        [0.02, 0.025, 0.04, 0.045]
    )


def test_deflators_and_later_yields_give_todays_bond_prices(many):
    prices, deflators = zero_coupon_prices(tuple(CURVE.rows()), 180), many.series["deflator"]
    assert_mean(many, deflators[120], prices[120])
    assert_mean(many, deflators[114] / (1 + many.series["ust_6m"][114] / 2), prices[120])
    # A 5-year bond that is issued at par in year 5 is worth 1 then.
    paid = many.series["ust_5y"][60] / 2 * deflators[66::6].sum(axis=0) + deflators[120]
    assert_mean(many, paid - deflators[60], 0)


def test_an_option_on_a_bond_has_jamshidians_price(many):
    prices, cdf = zero_coupon_prices(tuple(CURVE.rows()), 66), seriatim.normal_cdf
    strike = prices[66] / prices[60]
    spread = SIGMA * (1 - math.exp(-A / 2)) / A * math.sqrt((1 - math.exp(-10 * A)) / (2 * A))
    payoff = np.maximum(1 / (1 + many.series["ust_6m"][60] / 2) - strike, 0)
    assert_mean(many, many.series["deflator"][60] * payoff, prices[66] * (2 * cdf(spread / 2) - 1))


def test_funds_have_their_volatilities_and_correlations(many):
    series = many.series
    us, intl = (np.log1p(series[name][1]) for name in ("us", "intl"))
    assert [us.std(), intl.std()] == pytest.approx(np.array([0.2, 0.25]) / math.sqrt(12), rel=0.04)
    assert np.corrcoef([us, intl, series["ust_1y"][1]])[0] == pytest.approx([1, 0.7, -0.3], abs=0.05)


def test_more_scenarios_or_years_leave_the_earlier_ones_unchanged():
    few, more = (seriatim.generate_scenarios(**MODEL | each) for each in ({"count": 3, "years": 1}, {}))
    assert few.equals(more.filter(pl.col("scenario") <= 3, pl.col("month") <= 12))


def test_the_standard_error_of_pairs_is_that_of_their_means(many):
    wealth = np.prod(1 + many.series["us"][:13], axis=0)
    expected = wealth.reshape(-1, 2).mean(axis=1).std(ddof=1) / math.sqrt(3000)
    assert tail(wealth, 0, many.sample).standard_error == pytest.approx(expected)
    assert expected < tail(wealth, 0).standard_error / 3


@pytest.mark.parametrize("level", [0, 0.5, 0.7, 0.98])
def test_a_weight_counts_as_that_many_copies(level):
    outcomes, copies = np.array([5.0, -1, 9, 30, 2, 7]), np.array([3, 1, 2, 0, 4, 10])
    sample, expected = Sample(copies / 7), tail(np.repeat(outcomes, copies), level).cte
    positions, shares = tail_shares(outcomes, level, sample)
    assert [tail(outcomes, level, sample).cte, shares @ outcomes[positions]] == pytest.approx([expected] * 2)


def test_the_martingale_test_finds_a_fund_that_earns_too_much():
    frame = seriatim.generate_scenarios(**MODEL | {"count": 400})
    assert seriatim.martingale_test(frame, years=2).passed
    failing = seriatim.martingale_test(frame.with_columns(pl.col("us") + 0.003), years=2)
    assert not failing.passed and failing.title.endswith("FAILED for us")
    assert len(failing.chart().to_dict()["concat"]) == 3


def test_the_martingale_test_passes_a_sound_set_that_a_normal_interval_would_fail():
    test = seriatim.martingale_test(MODEL | {"count": 100, "years": 20, "seed": 10})
    assert test.passed and ((1 - test.table["ratio"]) / test.table["standard_error"]).max() > 4


def test_the_command_writes_a_file_that_reads_back_with_its_pairs(tmp_path):
    CURVE.write_csv(tmp_path / "curve.csv")
    options = (
        "scenarios --generator hull_white --count 6 --years 2 --seed 1 --mean-reversion 0.1 "
        "--rate-volatility 0.015 --fund-volatility us=0.2 --fund-volatility intl=0.25 "
        "--correlation us.intl=0.7 --correlation "
        f"us.rates=-0.3 --curve {tmp_path}/curve.csv --out {tmp_path}/set.csv"
    )
    for _ in range(2):  # It may replace its own file.
        assert CliRunner().invoke(app, options.split()).exit_code == 0
    needs = {"deflator": 24, "ust_1y": 24, "us": 24}
    read = open_scenarios(ScenarioSettings(path=tmp_path / "set.csv")).load(needs, ["us"])
    assert read.sample.pairs.tolist() == [1, 1, 2, 2, 3, 3]
    assert all((read.series[name] == path).all() for name, path in load(needs).series.items())


def test_the_academys_volatility_is_scaled_on_the_same_random_numbers():
    settings = ScenarioSettings(generator="academy", curve=CURVE, count=2000, years=1, seed=1)
    base = open_scenarios(settings).load({"ust_20y": 1, "us": 1}, ["us"])
    assert (regenerate(base).series["us"] == base.series["us"]).all()
    wider = regenerate(base, fund_volatility=2, rate_volatility=1.5)
    for name, factor in {"us": 2, "ust_20y": 1.5}.items():
        assert np.polyfit(base.series[name][1], wider.series[name][1], 1)[0] == pytest.approx(
            factor, rel=0.02
        )


def test_extended_scenarios_stay_free_of_arbitrage():
    series = load({"deflator": 48, "ust_1y": 48, "us": 48}, extend="flat").series
    deflated = series["deflator"] * np.cumprod(1 + series["us"], axis=0)
    assert deflated[48] == pytest.approx(deflated[24], rel=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rate_volatility": None}, "also needs rate_volatility"),
        ({"fund_volatility": {"us": 18, "intl": 0.2}}, "fund_volatility"),
        ({"correlations": None}, "needs correlations.intl.us"),
        ({"correlations": {"us": {"intl": 0.9, "rates": 0.9}}}, "not positive definite"),
        ({"mean_reversion_point": 0.03}, "not used with generator hull_white"),
        ({"curve": pl.DataFrame({"tenor_years": [10, 30], "yield": [0.01, 0.15]})}, "rise so steeply"),
    ],
)
def test_impossible_settings_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        seriatim.generate_scenarios(**MODEL | changes)
