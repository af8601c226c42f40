"""Index credits, renewals and hedges, against published values, closed forms and a month-by-month oracle."""

import math
from datetime import date

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm

import seriatim
from products import uslib, uslib_indexed
from products.tracing import traces
from seriatim_kernels.ir import interpreter
from support import flat_table, one_plan, scenario_frame

LEVELS = np.array([100, 103, 101, 104, 108, 105, 107, 110, 106, 109, 112, 111, 113])
RETURNS = np.append(0, np.tile(LEVELS[1:] / LEVELS[:-1] - 1, 10))
FOUR_PERCENT = 2 * math.expm1(0.02)  # This yield is 4%, continuously compounded.
RENEWAL = {"reference_yield": "ust_1y", "spread": 0, "speed": 0, "minimum": 0}
RENEWAL |= {"volatility": 0.16, "dividend_yield": 0.015}


@pytest.fixture(autouse=True)
def interpreted(request, monkeypatch):
    """Spare the compiler these many variants, except in a test whose name says that it is compiled."""
    if "compiled" not in request.node.name:
        for module in ("products.tracing", "seriatim.projection.model"):
            monkeypatch.setattr(f"{module}.get_backend", lambda: interpreter)


def annuity(index, rows=None, ust_1y=0, us=RETURNS, settings=None, **keys):
    """A contract of 100,000 whose second policy year starts in month 0."""
    plan = {"account_value": 100_000, "index": {"series": "us"} | index} | keys
    rows = [{"issue_date": date(2026, 1, 1)} | row for row in rows or [{}]]
    scenarios = scenario_frame(120, ust_1y=ust_1y, us=us)
    return one_plan("indexed_annuity", rows, plan, scenarios=scenarios, **settings or {})


def trace(*arguments, **keys):
    return traces(annuity(*arguments, **keys))["P1"]


@pytest.mark.parametrize(
    ("index", "credit"),
    [
        ({"method": "point_to_point", "cap": 0.08, "participation": 1, "floor": 0}, 0.08),
        ({"participation": 0.6, "spread": 0.02}, 0.058),
        ({"method": "monthly_sum", "cap": 0.02}, 0.064578),
        ({"method": "monthly_average"}, 0.074167),
        ({"participation": 0.1, "floor": 0.02}, 0.02),
        ({"dividends_included": 0.012}, 1.13 * 0.999**12 - 1),
        ({"cap": 0.07, "participation": 0.8, "spread": 0.01}, 0.07),
        ({"cap": 0.07, "participation": 0.8, "spread": 0.01, "order": "spread_last"}, 0.06),
        ({"cap": 0.07, "participation": 0.8, "spread": 0.01, "order": "cap_first"}, 0.046),
    ],
)
def test_each_method_credits_its_rate_at_the_end_of_every_policy_year(index, credit):
    found = trace(index)
    assert (found["account_at_end"][:11] == 100_000).all()
    assert found["account_at_end"][11] / 100_000 - 1 == pytest.approx(credit, abs=5e-7)
    assert found["maturity_benefits"][48] == pytest.approx(100_000 * (1 + credit) ** 4, rel=2e-6)


@pytest.mark.parametrize("elapsed", [5, 12])
@pytest.mark.parametrize("method", ["point_to_point", "monthly_sum", "monthly_average"])
def test_a_segment_under_way_earns_what_it_would_have_from_its_start(method, elapsed):
    index = {"method": method, "cap": 0.02 if method == "monthly_sum" else 0.2, "option_budget": 0.04}
    growth = LEVELS[1 : elapsed + 1] / 100
    so_far = {
        "point_to_point": {"growth": growth[-1]},
        "monthly_sum": {"sum_so_far": np.minimum(RETURNS[1 : elapsed + 1], 0.02).sum()},
        "monthly_average": {"growth": growth[-1], "sum_so_far": (growth - 1).sum()},
    }[method]
    whole = trace(index)
    issued = date(2025, 13 - elapsed, 15)
    rest = trace(index | so_far, [{"issue_date": issued}], us=np.append(0, np.roll(RETURNS[1:], -elapsed)))
    for name in ("account_at_end", "maturity_benefits"):
        assert rest[name][: 49 - elapsed] == pytest.approx(whole[name][elapsed:49], rel=1e-12)
    # The options that are held count at their cost, or at their payoff if they expire at once.
    for name, start in [("option_cost", 12 * (elapsed == 12)), ("option_payoff", elapsed + 1)]:
        assert rest[name].sum() == pytest.approx(whole[name][start:].sum(), rel=1e-12)


def test_options_cost_the_budget_and_pay_the_hedged_credit_less_the_margin():
    found = trace({"cap": 0.06, "option_budget": 0.03, "hedged_share": 0.95, "hedge_margin": 0.015})
    assert found["option_cost"][[0, 1, 12]] == pytest.approx([2850, 0, 2850 * 1.06])
    assert found["option_payoff"][[0, 11, 12, 48]] == pytest.approx([0, 0, 5614.50, 5614.50 * 1.06**3])
    assert found["net_cashflow"][12] == pytest.approx(5614.50 - 2850 * 1.06)


def test_the_defaults_give_no_free_options_and_the_margin_of_a_company_without_experience():
    assert not trace({"cap": 0.06})["option_payoff"].any()
    assert trace({"cap": 0.06, "option_budget": 0.03})["option_payoff"][12] == pytest.approx(4800)


@pytest.mark.parametrize(("term", "expected"), [("cap", 0.101524), ("participation", 0.533665)])
def test_a_renewal_declares_what_the_budget_buys(term, expected):
    found = trace({"option_budget": 0.04}, ust_1y=FOUR_PERCENT, renewal=RENEWAL | {"solve_for": term})
    assert found[f"{term}_0_at_end"][0] == pytest.approx(expected, abs=5e-7)
    assert found["option_cost"][0] == pytest.approx(4000, rel=1e-9)


def price_by_quadrature(credit, rate):
    z = np.linspace(-8, 8, 40_001)
    gain = np.exp(rate - 0.015 - 0.16**2 / 2 + 0.16 * z) - 1
    return math.exp(-rate) * (credit(gain) * norm.pdf(z)).sum() * (z[1] - z[0])


@pytest.mark.parametrize("order", ["cap_last", "cap_first"])
def test_caps_follow_the_scenario_within_their_guarantee(order):
    rates = np.repeat([0.04, 0.005, 0.055, 0.12, 0.04], 25)[:121]
    index = {"participation": 0.9, "spread": 0.01, "floor": 0.005, "option_budget": 0.03, "order": order}
    renewal = RENEWAL | {"spread": -0.01, "speed": 1, "minimum": 0.02, "maximum": 0.5}
    found = trace(index, ust_1y=2 * np.expm1(rates / 2), renewal=renewal, term_years=10)

    def price(cap, rate):
        greatest = cap if order == "cap_last" else 0.9 * cap - 0.01
        return price_by_quadrature(lambda gain: np.clip(0.9 * gain - 0.01, 0.005, greatest), rate)

    bought = brentq(lambda cap: price(cap, 0.055) - (math.expm1(0.055) - 0.01), 0.02, 0.5)
    for month, cap in [(36, 0.02), (60, bought), (84, 0.5)]:
        assert found["cap_0_at_end"][month] == pytest.approx(cap, abs=1e-6)
        cost = found["option_cost"][month] / found["account_at_end"][month]
        assert cost == pytest.approx(price(cap, rates[month]), abs=1e-7)


def test_an_averaged_cap_costs_about_its_budget():
    index = {"method": "monthly_average", "option_budget": 0.03}
    cap = trace(index, ust_1y=FOUR_PERCENT, renewal=RENEWAL)["cap_0_at_end"][0]
    steps = np.random.default_rng(1).normal((0.025 - 0.16**2 / 2) / 12, 0.16 / 12**0.5, (200_000, 12))
    credits = np.clip(np.exp(steps.cumsum(axis=1)).mean(axis=1) - 1, 0, cap)
    assert math.exp(-0.04) * credits.mean() == pytest.approx(0.03, rel=0.01)


@pytest.mark.parametrize(
    ("index", "keys", "message"),
    [
        ({"cap": 8}, {}, "index.cap"),
        ({"method": "monthly_sum", "option_budget": 0.03}, {"renewal": RENEWAL}, "remove renewal"),
        ({}, {"fixed_account": {"share": 0.2}}, "fixed_account.credited_rate"),
        ({}, {"guaranteed_rate": 0.03}, "guaranteed_rate"),
        ({}, {"crediting": {"reference_yield": "ust_1y", "spread": 0}}, "needs fixed_account"),
        ({}, {"renewal": RENEWAL}, "give today's index.option_budget"),
    ],
)
def test_terms_that_would_give_a_wrong_reserve_are_refused(index, keys, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.value(annuity(index, **keys), progress=False)


@pytest.mark.parametrize(
    ("now", "limit", "least"), [(0.05, 1, 0), (0.01, 1, 0), (0.09, 0.05, 0), (0.09, 1, 9e4)]
)
def test_a_market_value_adjustment_moves_surrenders_but_not_deaths_or_the_floor(now, limit, least):
    plan = {"account_value": 1e5, "credited_rate": 0, "guaranteed_rate": 0, "lapse_rate": 0.1}
    plan |= {"surrender_charge": 0.06, "free_share": 0.1, "nonforfeiture": {"value": least, "interest": 0}}
    plan["mva"] = {
        "reference_yield": "ust_1y",
        "initial_yield": 0.03,
        "years": 3,
        "spread": 0.005,
        "limit": limit,
    }
    settings = {"scenarios": scenario_frame(120, ust_1y=now), "mortality_tables": {"table": flat_table(0.01)}}
    found = traces(one_plan("fixed_annuity", plan=plan, **settings))["P1"]
    years_left = np.maximum(34 - np.arange(59), 0) / 12
    adjustment = np.clip((1.03 / (1.005 + now)) ** years_left - 1, -limit, limit)
    paid = np.maximum(1e5 + 9e4 * (adjustment - 0.06), least)
    assert found["surrender_benefits"][:59] == pytest.approx(found["lapses"][:59] * paid, rel=1e-12)
    assert found["death_benefits"][:59] == pytest.approx(found["deaths"][:59] * 1e5, rel=1e-12)


def net_cashflows_by_oracle(returns):
    """A contract with a fixed account and an income from the third year, seven months into its first."""
    fixed, indexed, growth, base, alive, payoff = 2e4, 8e4, 1.03, 9e5, 1.0, 0
    q, flows = 1 - 0.98 ** (1 / 12), []

    def take(amount):
        nonlocal fixed, indexed
        fixed, indexed = max(fixed - amount, 0), max(indexed - max(amount - fixed, 0), 0)

    for month, earned in enumerate(returns, start=7):
        income = 0.05 * base / 12 * (month >= 24)
        take(income + 0.01 * base / 12)
        cash = payoff - alive * income - 0.03 * 8e4 * (month == 7)
        if month % 12 == 0:
            fixed, indexed, growth = 0.2 * (fixed + indexed), 0.8 * (fixed + indexed), 1
            cash -= alive * 0.03 * indexed
        growth *= 1 + earned
        credit = indexed * min(max(growth - 1, 0), 0.07) * (month % 12 == 11)
        interest, payoff = fixed * (1.025 ** (1 / 12) - 1), alive * credit * 0.9
        leaving = fixed + indexed + interest / 2 + credit
        fixed, indexed = fixed + interest, indexed + credit
        factor = min(max(1 - 0.05 * (base / leaving - 1), 0.2), 1) if leaving else 0
        lapses = alive * (1 - q) * (1 - (1 - 0.06 * factor) ** (1 / 12))
        flows.append(cash - leaving * (alive * q + lapses * 0.95))
        alive -= alive * q + lapses
        base *= 1.06 if month in (11, 23) else 1
    return flows


def test_the_compiled_annuity_with_an_income_agrees_with_an_oracle_on_every_scenario():
    returns = np.random.default_rng(2).normal(0.005, 0.04, (9, 121))
    valuation = annuity(
        {"cap": 0.07, "option_budget": 0.03, "hedge_margin": 0.1, "growth": 1.03},
        [{"issue_date": date(2026, 6, 1)}],
        us=returns,
        settings={
            "mortality_tables": {"table": flat_table(0.02, range(50))},
            "close_tables": ["table"],
            "age_tables": {"income": {0: 0.05}},
        },
        term_years=999,
        lapse_rate=0.06,
        surrender_charge=0.05,
        fixed_account={"share": 0.2, "credited_rate": 0.025, "guaranteed_rate": 0},
        glwb={"base": 9e5, "start_age": 42, "withdrawal_rates": "income", "fee": 0.01, "bonus": 0.06},
        dynamic_lapse={"slope": 0.05, "threshold": 1, "floor": 0.2, "cap": 1},
    )
    flows = seriatim.value(valuation, progress=False).cashflows["net_cashflow"].to_numpy().reshape(9, -1)
    assert flows[:, :96] == pytest.approx(np.array([net_cashflows_by_oracle(each[1:97]) for each in returns]))


def life(index, scenarios=None, settings=None, **keys):
    """A policy without charges, whose second year starts in month 0."""
    plan = {"account_value": 100_000, "coi_multiplier": 0, "index": {"series": "us"} | index} | keys
    scenarios = scenario_frame(120, ust_1y=0, us=RETURNS) if scenarios is None else scenarios
    rows = [{"issue_date": date(2026, 1, 1)}]
    return one_plan("indexed_universal_life", rows, plan, scenarios=scenarios, **settings or {})


def test_a_credited_rate_outside_the_fixed_account_is_refused():
    with pytest.raises(seriatim.InputError, match=r"did you mean fixed_account\.credited_rate or loan"):
        seriatim.check(life({}, credited_rate=0.03))


def test_universal_life_credits_what_charges_leave_and_not_a_loans_collateral():
    loan = {"balance": 20_000, "interest": 0, "credited_rate": 0}
    found = traces(life({"cap": 0.08, "option_budget": 0.04}, policy_charge=100, loan=loan))["P1"]
    assert found["option_cost"][0] == pytest.approx(0.04 * 79_900)
    assert found["account_at_end"][11] == pytest.approx(20_000 + 78_800 * 1.08)


def test_monthly_segments_in_force_each_earn_their_own_year():
    segments = {f"value_{age}": 0 for age in range(1, 13)}
    segments |= {"value_12": 3e4, "growth_12": 1.05, "value_4": 7e4, "growth_4": 0.98}
    found = traces(life({"option_budget": 0.04}, segments=segments, premium=1000, premium_mode="monthly"))[
        "P1"
    ]
    assert found["option_cost"][:2] == pytest.approx([0.04 * (7e4 + 31_500 + 1000), 40])
    assert found["index_credits"][[6, 7, 11, 12]] == pytest.approx(
        [0, 7e4 * (0.98 * 1.06 - 1), 32_500 * 0.13, 130]
    )
    with pytest.raises(seriatim.InputError, match="value_1"):
        seriatim.check(life({}, segments={}))


def test_a_segment_for_which_no_options_were_bought_has_no_payoff():
    segments = {f"value_{age}": 0 for age in range(1, 13)}
    keys = {"segments": segments, "premium": 1000, "premium_mode": "monthly"}
    found = traces(life({"option_budget": [0, 0, 0.04]}, **keys))["P1"]
    assert found["index_credits"][11:23].all()
    assert not found["option_payoff"][:24].any()
    assert found["option_payoff"][24] == pytest.approx(0.8 * found["index_credits"][23])


def test_the_bonus_on_a_later_premium_earns_the_credit():
    found = trace({"cap": 0.08}, premium=1000, premium_mode="quarterly", premium_bonus=0.1)
    assert found["account_at_end"][11] == pytest.approx(104_400 * 1.08)


def test_an_equity_shock_moves_the_segment_under_way_and_not_the_account():
    valuation = annuity({"growth": 1.1}, [{"issue_date": date(2026, 7, 1)}], us=0, term_years=1)
    run = seriatim.value(valuation, progress=False)
    shocked = seriatim.sensitivities(run, {"up": seriatim.Shock("equity", times=1.2)}, progress=False)
    assert run.stochastic_reserve == pytest.approx(110_000)
    assert shocked.table["reserve"][-1] == pytest.approx(132_000)


def test_the_deterministic_reserve_has_options_return_their_cost_whatever_equities_do():
    paths = scenario_frame(312, ust_1y=0.04, us=0.02)
    settings = {"deterministic_scenarios": paths.with_columns(scenario=12)}
    index = {"cap": 0.1, "option_budget": 0.03, "hedge_margin": 0}
    run = seriatim.value(life(index, paths, settings, term_years=26), progress=False)
    growth = 1.02**2

    def reserve(credits):
        accounts = 1e5 * np.cumprod([1, *(1 + credits)])
        discount = growth ** -np.arange(26.0)
        return accounts[-1] * discount[-1] + accounts[:-1] @ (0.03 * discount[:-1] - credits * discount[1:])

    prescribed = 0.03 * growth * np.repeat([1, 1.08], [20, 5])
    assert run.filed.deterministic_reserve == pytest.approx(reserve(prescribed), rel=1e-9)
    paid = run.cashflows["net_cashflow"][300]
    assert paid == pytest.approx(-1e5 * 1.1**24)


@pytest.mark.parametrize("model", uslib_indexed.MODELS)
def test_the_listed_conventions_are_the_whole_difference_from_uslib(model):
    points, product, conventions = uslib_indexed.MODELS[model]
    for convention in conventions:
        product = convention(product)
    assert max(uslib.worst_gap(point, uslib.ours(point, product)) for point in points()) < 1e-10
