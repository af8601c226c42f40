"""A maturity guarantee is a put, so its price, Greeks and fair fee have closed forms."""

import math
from datetime import date
from statistics import NormalDist

import numpy as np
import polars as pl
import pytest

import seriatim
from seriatim import InputError, Shock
from support import one_plan, random_scenarios

YEARS, YIELD, VOLATILITY = 5, 0.04, 0.2
MODEL = {
    "generator": "hull_white",
    "curve": pl.DataFrame({"tenor_years": [1], "yield": [YIELD]}),
    "count": 4000,
    "years": YEARS,
    "seed": 1,
    "mean_reversion": 0.1,
    "rate_volatility": 0,
    "fund_volatility": {"us": VOLATILITY},
}
PRICED = {"variable_annuity": {"standard": "market_consistent"}}
QUIET = {"workers": 1, "progress": False}


def put(account=1000, annual_yield=YIELD, variance=VOLATILITY**2 * YEARS):
    strike, spread, cdf = 1000 * (1 + annual_yield / 2) ** (-2 * YEARS), math.sqrt(variance), NormalDist().cdf
    d = math.log(account / strike) / spread
    return strike * cdf(spread / 2 - d) - account * cdf(-spread / 2 - d)


def guarantee(scenarios=MODEL, segments=PRICED, **settings):
    """One policy, which matures in exactly five years."""
    rows, plan = [{"issue_date": date(2026, 1, 1)}], {"gmab": True, "term_years": YEARS + 1}
    return one_plan("variable_annuity", rows, plan, scenarios=scenarios, segments=segments, **settings)


def value(*arguments, **settings):
    return seriatim.value(guarantee(*arguments, **settings), **QUIET)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("priced")
    MODEL["curve"].write_csv(curve := folder / "curve.csv")
    seriatim.value(guarantee(MODEL | {"curve": curve}, policy_reserves=True), folder / "run", **QUIET)
    curve.unlink()
    return seriatim.open_run(folder / "run")


def assert_near(found, error, expected):
    assert abs(found - expected) < 3 * error < 0.15 * abs(expected)


def test_the_price_is_black_scholes(run):
    assert_near(run.stochastic_reserve, run.segments["variable_annuity"].standard_error, put())
    assert run.stochastic_reserve == pytest.approx(run.scenario_reserves["reserve"].mean())


def test_delta_rho_and_vega_are_black_scholes_without_the_curves_file(run):
    shocks = {"delta": Shock("equity", times=1.01), "rho": Shock("yields", plus=0.001)}
    shocks |= {"vega": Shock("fund_volatility", times=1.05)}
    delta, rho, vega = seriatim.sensitivities(run, shocks, **QUIET).table["change", "standard_error"].rows()
    assert_near(*vega, put(variance=(1.05 * VOLATILITY) ** 2 * YEARS) - put())
    assert_near(*delta, put(account=1010) - put())
    assert_near(*rho, put(annual_yield=YIELD + 0.001) - put())


def test_the_price_under_stochastic_rates_is_mertons():
    a, sigma, correlation = 0.1, 0.03, 0.5
    priced = value(MODEL | {"rate_volatility": sigma, "correlations": {"us": {"rates": correlation}}})
    bond = sigma * (1 - np.exp(-a * np.linspace(0, YEARS, 1000))) / a  # a bond's volatility, by its term
    variance = YEARS * np.mean(VOLATILITY**2 + 2 * correlation * VOLATILITY * bond + bond**2)
    assert_near(priced.stochastic_reserve, priced.tails()["variable_annuity"][1], put(variance=variance))
    assert seriatim.martingale_test(priced).passed


def test_the_fair_fee_pays_for_the_put(run):
    def excess(fee):
        left = 1000 * (1 - fee / 12) ** (12 * YEARS)
        return put(left) - (1000 - left)

    fees = np.linspace(0.06, 0, 601)
    found = seriatim.fair_fee(run, **QUIET)
    assert_near(found.fee, found.standard_error, np.interp(0, [*map(excess, fees)], fees))
    assert found.table.filter(account_fee=found.fee)["value"].item() == pytest.approx(0, abs=1e-4)
    with pytest.raises(InputError, match=r"No account_fee was found .* pass through 0"):
        seriatim.fair_fee(run, target=500, **QUIET)


def test_a_price_is_never_called_a_cte(run, tmp_path):
    assert repr(run).startswith("Market-consistent value") and "CTE" not in repr(run)
    assert seriatim.cte_table(run).table.select("level", "cte").rows() == [(0, run.stochastic_reserve)]
    assert seriatim.contributions(run, **QUIET)["contribution"].sum() == pytest.approx(run.stochastic_reserve)
    assert run.policy_reserves["reserve"].sum() == pytest.approx(run.stochastic_reserve)
    assert "martingale test" in seriatim.run_checks(run).table["check"]
    seriatim.report(run, out=tmp_path / "report.html", by="plan", **QUIET)
    assert "CTE70" not in (tmp_path / "report.html").read_text()
    assert seriatim.verify(run.record.folder.location, recompute=True, **QUIET).recomputed


def test_a_shift_of_given_yields_moves_the_funds_and_deflators():
    model = MODEL | {"count": 20}
    given = value(
        seriatim.generate_scenarios(**model)
        .drop("deflator")
        .pipe(lambda path: {"path": path, "risk_neutral": True})
    )
    higher = value(model | {"curve": MODEL["curve"].with_columns(pl.col("yield") + 0.01)})
    shocked = seriatim.sensitivities(given, {"up": Shock("yields", plus=0.01)}, **QUIET)
    assert shocked.table["reserve"].item() == pytest.approx(higher.stochastic_reserve, rel=1e-9)
    with pytest.raises(InputError, match="at odds with its deflators"):
        seriatim.sensitivities(given, {"up": Shock("yields", times=1.1)}, **QUIET)


def test_weights_count_as_copies_in_a_reserve_and_its_contributions():
    frame, copies = (
        random_scenarios(5, 72).with_columns(pl.col("us") - 0.01 * (pl.col("month") > 0)),
        [3, 1, 0, 2, 5],
    )
    arrays = {name: frame[name].to_numpy().reshape(5, -1)[:, 1:] for name in ("ust_1y", "us")}
    weighted = value({"arrays": arrays | {"weight": copies}}, {})
    copied = value({"arrays": {name: each.repeat(copies, axis=0) for name, each in arrays.items()}}, {})
    assert weighted.stochastic_reserve > 1000
    for level in (0, 0.7):
        assert weighted.cte(level) == pytest.approx(copied.cte(level))
    total = seriatim.contributions(weighted, **QUIET)["contribution"].sum()
    assert total == pytest.approx(copied.stochastic_reserve)


FRAME = random_scenarios(4, 72)
DISCOUNTED = FRAME.with_columns(discount_factor=0.9975 ** pl.col("month"))
ACADEMY = {"generator": "academy", "curve": MODEL["curve"], "count": 4, "years": 6, "seed": 1}


def test_a_reserve_leaves_a_column_of_discount_factors_unread():
    assert value(DISCOUNTED, {}).digest == value(FRAME, {}).digest


@pytest.mark.parametrize(
    ("scenarios", "segments", "message"),
    [
        (MODEL, {}, "gives no reserve"),
        (ACADEMY, PRICED, "has no deflator"),
        (FRAME, PRICED, "has no deflator"),
        ({"path": seriatim.generate_scenarios(**ACADEMY), "risk_neutral": True}, PRICED, "not risk-neutral"),
        (FRAME.with_columns(deflator=1.003 ** pl.col("month")), PRICED, "does not agree"),
        (FRAME.with_columns(deflator=0.997), PRICED, "must be 1 in month 0"),
        ({"path": DISCOUNTED, "risk_neutral": True}, PRICED, 'write deflator = "discount_factor"'),
        (DISCOUNTED.rename({"discount_factor": "deflator"}), {}, "set risk_neutral = false"),
    ],
)
def test_scenarios_that_do_not_suit_the_standard_are_refused(scenarios, segments, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(guarantee(scenarios, segments))
