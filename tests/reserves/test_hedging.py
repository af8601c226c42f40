"""Held hedges, the delta programme, the blend of two runs and C-3, against closed forms and plain loops."""

import math
from dataclasses import replace
from datetime import date
from statistics import NormalDist
from types import SimpleNamespace as Plain

import numpy as np
import polars as pl
import pytest
from tests.support import ON, flat_table, one_plan, scenario_frame

import seriatim
from seriatim import InputError, Shock
from seriatim.inputs.valuation import CapitalSettings
from seriatim.products import variable_annuity
from seriatim.standards.capital import c3_capital
from seriatim.standards.reserves import SegmentReserve, reserves_of
from seriatim_kernels.assets.hedges import Futures

MONTHS, VOLATILITY, YIELD = 60, 0.18, 0.04
FORCE = 2 * math.log(1 + YIELD / 2)
RULE = {"volatility": VOLATILITY, "beta": 1, "lapse_rate": 0}
PROGRAMME = {"index": "us", "trading_cost": 0.0}
SEGMENT = "variable_annuity"


def black_scholes_put(level, strike, years, dividends=0.0, volatility=VOLATILITY):
    d1 = (
        (math.log(level / strike) + (FORCE - dividends + volatility**2 / 2) * years) / volatility / years**0.5
    )
    d2, cdf = d1 - volatility * years**0.5, NormalDist().cdf
    return strike * math.exp(-FORCE * years) * cdf(-d2) - level * math.exp(-dividends * years) * cdf(-d1)


def lognormal(count, drift=0.08):
    shocks = np.random.default_rng(1).normal(size=(count, MONTHS + 13)) * VOLATILITY / 12**0.5
    returns = np.expm1((drift - VOLATILITY**2 / 2) / 12 + shocks)
    returns[:, 0] = 0
    return returns


def block(hedging=None, returns=None, plan=None, segment=None, rows=({},), **settings):
    """An account of 1,000 whose only cost is a guarantee of 1,000 in five years."""
    returns = lognormal(40) if returns is None else returns
    keys = {"gmab": True, "delta_hedge": RULE if hedging and "index" in hedging else None} | (plan or {})
    return one_plan(
        SEGMENT,
        [{"issue_date": date(2022, 1, 1)} | row for row in rows],
        keys | {"term_years": 10},
        scenarios=scenario_frame(MONTHS + 12, ust_1y=YIELD, us=returns),
        segments={SEGMENT: {"hedging": hedging} | (segment or {})},
        **settings,
    )


def held(*changes):
    put = {"instrument": "Put", "index": "US", "units": 0.25, "index_level": 4000.0, "dividend_yield": 0.0}
    put |= {
        "strike": 4000.0,
        "expiry_date": date(2031, 12, 31),
        "market_value": black_scholes_put(1000, 1000, 5),
    }
    return pl.DataFrame([put | each for each in changes or [{}]])


def paid(run, column):
    return run.hedge_cashflows[column].to_numpy().reshape(len(run.scenario_ids), -1)


def cte(values, share=0.3):
    return np.sort(values)[-round(share * len(values)) :].mean()


def test_a_put_that_matches_the_guarantee_makes_the_reserve_its_market_value():
    run = seriatim.value(block({"held": held()}))
    assert run.manifest.segments[SEGMENT].hedging.held[0].volatility == pytest.approx(VOLATILITY)
    assert run.segments[SEGMENT].scenario_reserves == pytest.approx(1000 + black_scholes_put(1000, 1000, 5))
    assert "hedging" not in run.summary()["segments"][SEGMENT]

    fall = seriatim.sensitivities(run, {"fall": Shock("equity", times=0.8)}).by_segment["reserve"]
    assert fall.item() == pytest.approx(800 + black_scholes_put(800, 1000, 5))


def test_positions_settle_on_the_price_index_and_are_closed_when_the_liabilities_end():
    early = {"expiry_date": date(2028, 12, 15), "dividend_yield": 0.02}
    late = {
        "expiry_date": date(2033, 12, 31),
        "market_value": black_scholes_put(1000, 1000, 7, volatility=0.25),
    }
    future = early | {"instrument": "futures", "units": -0.1, "strike": None, "market_value": None}
    future |= {"expiry_date": date(2027, 6, 18)}
    run = seriatim.value(block({"held": held(early, late, future)}))
    cash, wealth = paid(run, "held_cashflow"), np.cumprod(1 + lognormal(40), axis=1)

    forward = 4000 * math.exp((FORCE - 0.02) / 2)
    assert cash[:, :7].sum(axis=1) == pytest.approx(-0.1 * (4000 * wealth[:, 6] * math.exp(-0.01) - forward))
    # The expiry is 23.5 months away, and is rounded down by a day.
    assert cash[:, 23] == pytest.approx(
        np.maximum(1000 - 1000 * wealth[:, 23] * math.exp(-0.02 * 23 / 12), 0)
    )
    assert cash[:, 60] == pytest.approx(
        [black_scholes_put(1000 * w, 1000, 2, 0, 0.25) for w in wealth[:, 60]]
    )
    assert not cash[:, 7:23].any() and not cash[:, 24:60].any()


@pytest.mark.parametrize("drift", [0.0, 0.12])
def test_a_delta_programme_replicates_the_guarantee_at_its_black_scholes_cost_whatever_the_drift(drift):
    run = seriatim.value(block(PROGRAMME, lognormal(1000, drift)))
    discount = np.exp(-FORCE * np.arange(MONTHS + 1) / 12)
    claims = -run.cashflows["net_cashflow"].to_numpy().reshape(1000, -1) @ discount
    hedged = claims - paid(run, "futures_gains") @ discount
    assert hedged.mean() == pytest.approx(black_scholes_put(1000, 1000, 5), rel=0.03)
    assert hedged.std() < 0.3 * claims.std()


def test_the_default_rule_takes_each_guarantee_as_a_put():
    def target(**riders):
        rule = Plain(volatility=VOLATILITY, beta=0.8, share=0.5, lapse_rate=0.05, withdrawal_rate=0.06)
        policy = Plain(delta_hedge=rule, term_years=999, mortality_table=None, mortality_multiplier=1)
        vars(policy).update(dict.fromkeys(["gmab", "gmdb", "glwb", "ratchet", "rollup", "cohorts"]) | riders)
        vars(policy).update(account_fee=0.01, fund_expense=0.005, fixed_account=None)
        month = Plain(policy_month=0, age=65, q=lambda table: 0.01, series=lambda name: YIELD)
        state = Plain(policies=3, account=1000, guarantee=0, ratchet_base=0, rollup_base=1100)
        vars(state).update(glwb_base=1200, glwb_rate=0)
        variable_annuity.event("set_hedge_target")(policy, month, state)
        return state.hedge_target

    def delta(strike, years):
        up, down = (black_scholes_put(1000 + move, strike, years, 0.015) for move in (0.01, -0.01))
        return 3 * 0.8 * 0.5 * 0.95**years * 1000 * (up - down) / 0.02

    median = 20.709  # Half survive this long, if a force of mortality of 0.01 grows by 10% a year.
    assert target() == 0
    assert target(rollup=Plain(rate=0.05, to_age=80)) == pytest.approx(delta(1100 * 1.05**15, median), 1e-3)
    income = delta(1200 * 0.06 * (median - 5), (5 + median) / 2)
    assert target(glwb=Plain(start_age=70, locked_rate=0)) == pytest.approx(income, 1e-3)


def test_futures_gain_the_excess_return_and_pay_for_what_is_traded():
    returns, target = np.array([[0.0], [-0.1], [0.05]]), np.array([[-500.0], [-700.0], [-900.0]])
    futures = Futures(target, np.full((3, 1), -100.0), returns, np.full((3, 1), YIELD), 0.001, 0.012)
    interest = 1.02 ** (1 / 6) - 1
    assert futures.gains.ravel() == pytest.approx([0, 400 * (0.1 + interest), -600 * (0.05 - interest)])
    assert futures.costs.ravel() == pytest.approx([0.4 + 0.4, 0.001 * (600 - 360) + 0.6, 0.63])


def test_held_positions_count_towards_the_target_and_may_be_cash_in_the_adjusted_run():
    run = seriatim.value(block(PROGRAMME | {"held": held(), "held_in_adjusted": "cash"}))
    assert paid(run, "futures_position") == pytest.approx(0, abs=0.001 * 1000)
    unhedged = seriatim.value(block()).segments[SEGMENT].scenario_reserves
    assert (run.scenario_reserves["adjusted_reserve"].to_numpy() == unhedged).all()


def test_the_blend_is_of_the_two_ctes():
    def reserve(amount, **blend):
        return SegmentReserve("vm21", amount, 0, 0, 0, np.full(10, amount), **blend)

    assert reserve(1000.0, adjusted=reserve(1100.0), error_factor=0.2).tail().cte == pytest.approx(1020)
    assert reserve(1100.0, adjusted=reserve(1000.0), error_factor=0.2).tail().cte == 1100


COSTLY = PROGRAMME | {"trading_cost": 0.002, "holding_cost": 0.001, "error_factor": 0.2}
ROWS = [{"face_amount": 1400.0, "quota_share": 0.4}, {"face_amount": 900.0, "quota_share": 0.0}]


def filed(hedging=COSTLY, rows=ROWS, **settings):
    amounts = {f"{basis}additional_standard_projection_amount": 10.0 for basis in ("", "gross_")}
    settings |= {"capital": {}, "mortality_tables": {"table": flat_table(0.01)}}
    plan = {"gmdb": True, "maintenance_expense": 0, "expense_inflation": 0, "fund_expense": 0}
    return block(hedging, lognormal(100, 0.04), plan | {"mortality_margin": False}, amounts, rows, **settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hedged")
    held({"units": 0.05, "market_value": 15.0}).write_csv(folder / "held.csv")
    return seriatim.value(filed(COSTLY | {"held": folder / "held.csv"}), folder / "run")


def test_a_run_reports_the_blend_and_its_parts_at_every_level(run):
    best, adjusted = (run.scenario_reserves[key].to_numpy() for key in ("reserve", "adjusted_reserve"))
    assert cte(best) < cte(adjusted)
    for level in (0.7, 0.98):
        assert run.cte(level) == pytest.approx(0.8 * cte(best, 1 - level) + 0.2 * cte(adjusted, 1 - level))
    parts = run.summary()["segments"][SEGMENT]["hedging"]
    assert (parts["best_efforts"], parts["adjusted"]) == pytest.approx((cte(best), cte(adjusted)))
    assert run.filed.aggregate_reserve == pytest.approx(run.cte() + 10, rel=1e-3)
    assert run.summary()["capital"]["c3"] == pytest.approx(0.25 * 0.79 * (run.cte(0.98) - run.cte()))
    assert "(best efforts)" in repr(run) and "UNVERIFIED" in repr(run)


def test_the_best_efforts_reserve_is_the_greatest_deficiency_with_the_hedges(run):
    hedges = paid(run, "futures_gains") - paid(run, "futures_costs") + paid(run, "held_cashflow")
    flows = run.cashflows["net_cashflow"].to_numpy().reshape(100, -1) + hedges
    at_the_end = -flows @ np.exp(-FORCE * np.arange(MONTHS + 1) / 12) + 1600 + 15
    best = run.segments[SEGMENT].scenario_reserves
    assert (best >= at_the_end - 1e-9).all() and np.isclose(best, at_the_end).mean() > 0.5


def test_a_hedged_run_opens_verifies_resumes_and_does_not_depend_on_its_chunks(run, tmp_path):
    folder = run.record.folder.location
    assert seriatim.open_run(folder).summary() == run.summary()
    assert seriatim.verify(folder, recompute=True)
    assert run.with_assets(spread=0.0).digest == run.digest
    valuation = filed(COSTLY | {"held": held({"units": 0.05, "market_value": 15.0})})
    assert seriatim.value(valuation, tmp_path, chunk_rows=1, chunk_scenarios=64).digest == run.digest
    for name in ("summary.json", "chunks/chunk_000001.parquet"):
        (tmp_path / name).unlink()
    resumed = seriatim.value(valuation, tmp_path)
    assert (resumed.digest, resumed.summary()["chunks"]["computed"]) == (run.digest, 1)


def test_contributions_add_up_and_give_each_policy_the_result_of_its_own_hedge():
    run = seriatim.value(filed())
    found = seriatim.contributions(run)
    assert found["contribution"].sum() == pytest.approx(run.stochastic_reserve)
    more = [row | {"policy_count": count} for row, count in zip(ROWS, (1.000001, 1.0), strict=True)]
    slope = (seriatim.value(filed(rows=more)).stochastic_reserve - run.stochastic_reserve) / 1e-6
    assert found.filter(policy_id="P1")["contribution"].item() == pytest.approx(slope, rel=1e-6)


def test_the_gross_reserve_hedges_the_whole_block(run):
    whole = filed(
        COSTLY | {"held": held({"units": 0.05, "market_value": 15.0})},
        [{"face_amount": 1400.0}, {"face_amount": 900.0}],
    )
    assert run.gross.stochastic_reserve == pytest.approx(seriatim.value(whole).stochastic_reserve, rel=1e-12)


def test_costs_raise_the_reserve(run):
    def reserve(**terms):
        segment = run.record.segments[SEGMENT]
        segment = replace(segment, hedging=replace(segment.hedging, **terms))
        return reserves_of(SEGMENT, segment, run.record.totals, run.record.scenarios).tail().cte

    assert reserve(trading_cost=0, holding_cost=0) < reserve(holding_cost=0) < run.stochastic_reserve


def test_without_an_error_factor_a_programme_earns_no_credit():
    run = seriatim.value(filed(PROGRAMME))
    assert run.stochastic_reserve == pytest.approx(cte(run.scenario_reserves["adjusted_reserve"].to_numpy()))
    assert run.manifest.defaults_used[f"segments.{SEGMENT}.hedging"]["error_factor"] == 1


def test_a_rule_may_not_look_ahead():
    def sell_half(policy, month, state):
        state.hedge_target = -0.5 * state.policies * state.account

    late = replace(variable_annuity, name="late", monthly=[*variable_annuity.monthly, sell_half])
    with pytest.raises(InputError, match="looks ahead"):
        seriatim.check(block(PROGRAMME, plan={"product": late, "delta_hedge": None, "segment": SEGMENT}))


def test_an_index_that_only_a_hedge_reads_is_a_return_in_the_opened_run(tmp_path):
    valuation = block({"held": held({"index": "intl"})})
    scenarios = valuation.scenarios.path.with_columns(intl="us")
    seriatim.value(valuation.replace(scenarios=scenarios), tmp_path)
    assert seriatim.open_run(tmp_path).record.scenarios.funds == ("intl", "us")


def test_a_target_is_known_by_its_role_and_not_by_its_name(tmp_path):
    class State(variable_annuity.state):
        short: float = seriatim.output("the futures to hold", role="hedge target")
        hedge_target_met: float = seriatim.output("a count that is no target")

    def sell_half(policy, month, state):
        state.short, state.hedge_target_met = -0.5 * state.policies * state.account, state.policies

    own = replace(variable_annuity, state=State).replace("set_hedge_target", with_=sell_half, name="half")
    seriatim.value(block(PROGRAMME, plan={"product": own, "delta_hedge": None, "segment": SEGMENT}), tmp_path)
    wealth = np.cumprod(1 + lognormal(40), axis=1)[:, :MONTHS]
    assert paid(seriatim.open_run(tmp_path), "futures_position")[:, :-1] == pytest.approx(-500 * wealth)
    assert seriatim.verify(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hedging": {"index": "us"}}, "needs its trading_cost"),
        ({"hedging": PROGRAMME | {"error_factor": 0.04}}, "from 0.05 to 1"),
        ({"hedging": PROGRAMME | {"index": "us_price"}}, "looks like a price index"),
        ({"hedging": PROGRAMME | {"index": "usa"}}, "no series usa"),
        ({"hedging": PROGRAMME, "plan": {"delta_hedge": None}}, "no plan of the segment sets a hedge target"),
        ({"plan": {"delta_hedge": RULE}}, "no index is named"),
        ({"hedging": PROGRAMME, "segment": {"standard": "vm20"}}, "hedging is for vm21 or vm22"),
        ({"hedging": {"held": held(), "error_factor": 0.5}}, "is for a delta programme"),
        ({"hedging": {"held": held({"units": 0.0025})}}, "at no volatility"),
        ({"hedging": {"held": held({"units": -0.25})}}, "must have the sign of units"),
        ({"hedging": {"held": held({"strike": 1.0})}}, "far from index_level"),
        ({"hedging": {"held": held({"expiry_date": ON})}}, "not after the valuation date"),
        ({"hedging": {"held": held({"instrument": "swap"})}}, "must be put, call or future"),
        ({"hedging": {"held": held({"multiplier": 100})}}, "multiplier is not read"),
        ({"hedging": {"held": held().drop("market_value")}}, "an option needs it"),
        ({"capital": {}}, "no segment asks"),
        ({"capital": {"non_admitted_dta": 5.0}}, "tax_reserve"),
    ],
)
def test_what_cannot_be_right_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(block(**settings))


def test_c3_by_the_macro_tax_adjustment():
    # The Academy's practice note on VM-21, Q6.1: a difference of 10, with 30% admitted, is capped at 1.47.
    tax = CapitalSettings(tax_reserve=1020, non_admitted_dta=1.47)
    assert c3_capital(1300, 10, 1030, tax) == pytest.approx(54.9325)
    assert c3_capital(1300, 10, 1030, tax) / (1 - tax.tax_rate) == pytest.approx(69.5348, abs=5e-5)
    uncapped = CapitalSettings(tax_reserve=1020, non_admitted_dta=100)
    assert c3_capital(1300, 10, 1030, uncapped) == pytest.approx(0.25 * (280 * 0.79 - 2.1))
    assert c3_capital(1021, 10, 1030, tax) == 0
