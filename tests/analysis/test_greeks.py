"""Greeks against differences of whole valuations, and against closed forms where there are jumps."""

import math
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl
import pytest
from scipy.stats import norm

import seriatim
from pricing.test_market_consistent_value import VOLATILITY, YEARS, YIELD, assert_near, guarantee, put
from reserves import test_hedging, test_netting
from reserves.test_naic_tables import TABLES
from seriatim import InputError, Shock, interp, number
from seriatim.analysis.greeks.adjoints import TailWeights
from seriatim.products import variable_annuity
from seriatim.projection.model import Weights
from seriatim_kernels.ir import interpreter
from seriatim_kernels.products.features import life
from seriatim_kernels.products.variable_annuity import VariableAnnuityPolicy
from support import flat_table, one_plan, random_scenarios, scenario_frame, small_demo

pytestmark = pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")

FIVE = ["equity", "lapse_rate", "mortality_multiplier", "account_fee", "yields"]
LAST_YEAR = {"issue_date": date(2023, 1, 1)}  # Five years of cover then leave twelve months.
LADDER = {"ladder": [{"years": 1, "share": 1}], "default_cost": 0.002, "investment_expense": 0}
PORTFOLIO = pl.DataFrame(
    {"par_value": [1e6], "book_value": 1e6, "coupon_rate": 0.07, "maturity_date": date(2030, 12, 31)}
)


@pytest.fixture(autouse=True)
def interpreted(request, monkeypatch):
    """Spare the compiler these many variants, except in a test that takes the shared run."""
    if "run" not in request.fixturenames:
        monkeypatch.setattr("seriatim.projection.model.get_backend", lambda: interpreter)


def differences(run, inputs, level=0.7, steps=(1e-7, 0)):
    """Return each input's difference quotient by segment, from sensitivities."""
    shocks = inputs.values() if isinstance(inputs, dict) else [Shock(name, times=2) for name in inputs]

    def scaled(shock, step):
        return replace(
            shock, **{"plus": step * shock.plus} if shock.plus else {"times": 1 + step * (shock.times - 1)}
        )

    def reserves(step):
        if not step:
            return np.array([tail.cte for tail in run.tails(level).values()])
        cases = {at: [scaled(shock, step), Shock("cte_level", to=level)] for at, shock in enumerate(shocks)}
        return seriatim.sensitivities(run, cases).by_segment["reserve"].to_numpy().reshape(len(cases), -1)

    return (reserves(steps[0]) - reserves(steps[1])) / (steps[0] - steps[1])


def assert_exact(run, inputs, level=0.7, **options):
    found = seriatim.greeks(run, inputs, level)
    np.testing.assert_allclose(
        found["derivative"], differences(run, inputs, level, **options).sum(axis=1), rtol=1e-5, atol=1e-4
    )
    assert set(found["method"]) == {"pathwise"}
    return found


def annuities(segment=None, plan=None, rows=None, **settings):
    keys = {"gmab": True, "gmdb": True, "account_fee": 0.02, "lapse_rate": 0.1, "surrender_charge": 0.02}
    scenarios = random_scenarios(20, 36).with_columns(ust_5y=1.2 * pl.col("ust_1y"))
    defaults = {"scenarios": scenarios, "mortality_tables": {"table": flat_table(0.02)}}
    rows = rows or [{"issue_date": date(2024, 1, 1)}]
    segments = {"variable_annuity": {"spread": 0.01} | (segment or {})} if segment is not None else {}
    return one_plan("variable_annuity", rows, keys | (plan or {}), segments=segments, **defaults | settings)


def test_compiled_derivatives_are_the_limits_of_shocks_in_any_chunks(run, block):
    found = assert_exact(run, FIVE)
    in_pieces = seriatim.greeks(seriatim.value(block, chunk_rows=8), FIVE)
    np.testing.assert_allclose(in_pieces["derivative"], found["derivative"], rtol=1e-12)
    assert found.columns == ["input", "derivative", "general_account", "standard_error", "method"]
    accounts = run.segments["variable_annuity"].separate_account
    np.testing.assert_allclose(
        found["derivative"] - found["general_account"], [accounts, 0, 0, 0, 0], atol=0.01
    )


def test_groups_have_their_own_derivatives_and_add_up(run):
    inputs, is_older = FIVE[:4], (pl.col("issue_age") > 55).alias("is_older")
    found = seriatim.greeks(run, inputs, by=["segment", is_older])
    assert found.columns[:4] == ["input", "segment", "is_older", "rows"]
    by_segment = found.group_by("input", "segment", maintain_order=True).agg(pl.sum("derivative"))
    np.testing.assert_allclose(by_segment["derivative"], differences(run, inputs).ravel(), rtol=1e-5)


def test_a_groups_derivative_is_that_of_its_contribution():
    rows = [LAST_YEAR | {"face_amount": 1300.0}, {"issue_date": date(2024, 1, 1), "face_amount": 1100.0}]
    block = annuities({"borrowing_spread": 0.03}, rows=rows)

    def contributions(step):
        moved = block.scenarios.path.with_columns(pl.col("ust_1y") + step)
        return seriatim.contributions(seriatim.value(block.replace(scenarios=moved)))["contribution"]

    run, expected = seriatim.value(block), (contributions(1e-6) - contributions(-1e-6)) / 2e-4
    for method in ("auto", "differences"):
        found = seriatim.greeks(run, {"rho": Shock("yields", plus=0.01)}, by="policy_id", method=method)
        np.testing.assert_allclose(found["derivative"], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("segment", "level"),
    [
        ({"standard": "vm20", "borrowing_spread": 0.03, "pimr": 5}, 0.9),
        ({"starting_assets": 20, "borrowing_spread": 0.03}, 0.7),
        ({"bonds": LADDER}, 0.2),  # Some of this tail is at the floor.
        (
            {
                "standard": "vm20",
                "bonds": LADDER | {"ladder": [{"years": 5, "share": 1}], "shortfall": "sell"},
            },
            0.7,
        ),
        ({"standard": "vm20", "bonds": LADDER | {"portfolio": PORTFOLIO}}, 0.7),
    ],
)
def test_the_reserve_is_differentiated_whatever_its_assets(segment, level):
    assert_exact(seriatim.value(annuities(segment)), ["equity", "yields", "spread"], level)


def test_the_strategy_that_governs_is_differentiated():
    bonds = {"ladder": [{"years": 1, "share": 1, "pbr_rating": 12}], "investment_expense": 0.001}
    run = seriatim.value(annuities({"standard": "vm20", "bonds": bonds}, naic_tables=TABLES))
    assert run.segments["variable_annuity"].strategy == "guardrail"
    assert_exact(run, ["equity", "bonds.default_cost"], 0.9)


def test_assets_that_are_set_aside_for_loans_move_with_them():
    plan = {"account_value": 500, "credited_rate": 0.03, "guaranteed_rate": 0.01, "coi_multiplier": 1}
    plan["loan"] = {"balance": 200, "interest": 0.05, "credited_rate": 0.02}
    segments = {"universal_life": {"bonds": LADDER | {"portfolio": PORTFOLIO}}}
    scenarios = random_scenarios(10, 24).with_columns(ust_5y=1.2 * pl.col("ust_1y"))
    run = seriatim.value(
        one_plan("universal_life", [LAST_YEAR], plan, scenarios=scenarios, segments=segments)
    )
    found = seriatim.greeks(run, "loan.balance")["derivative"].item()
    assert found == pytest.approx(differences(run, ["loan.balance"]).item(), rel=1e-5)


def test_a_projection_that_is_cut_short_and_ceded_is_differentiated():
    block = annuities({}, {"quota_share": 0.3}, projection_years=1)
    assert_exact(seriatim.value(block), ["equity", "quota_share"])


@pytest.mark.parametrize("hedging", ["held", "programme"])
def test_hedges_move_with_the_market(hedging):
    settings = (
        {"held": test_hedging.held({"units": 0.1})}
        if hedging == "held"
        else test_hedging.PROGRAMME | {"trading_cost": 0.001, "error_factor": 0.4}
    )
    block = test_hedging.block(settings, rows=[{"issue_date": date(2019, 1, 1)}])
    assert_exact(seriatim.value(block), ["equity", "face_amount", "yields"], 0.8)


def test_netted_segments_move_together():
    run = seriatim.value(test_netting.netted({"standard": "vm22", "spread": 0.02}))
    inputs = {"claims": Shock("share", plus=0.1), "rho": Shock("yields", plus=0.001)}
    found = seriatim.greeks(run, inputs, by="segment")
    np.testing.assert_allclose(found["derivative"], differences(run, inputs).ravel(), rtol=1e-5)
    shares = seriatim.contributions(run, "segment")
    assert shares["source"].to_list() == ["policies", "policies", "netting", "netting"]
    by_segment = shares.group_by("segment").agg(pl.sum("contribution")).sort("segment")["contribution"]
    np.testing.assert_allclose(by_segment, [each.stochastic_reserve for each in run.segments.values()])


def test_every_built_in_product_is_differentiated(tmp_path):
    demo = seriatim.Valuation.read(small_demo(tmp_path, scale=0, scenarios=10))
    run = seriatim.value(demo.replace(projection_years=1))
    inputs = ["mortality_multiplier", "yields"]
    found = seriatim.greeks(run, inputs, by="segment", method="pathwise")
    expected = differences(run, inputs)
    np.testing.assert_allclose(found["derivative"], expected.ravel(), rtol=1e-4, atol=0.01)


def test_volatility_is_an_input_where_scenarios_are_generated():
    curve = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.04, 0.045]})
    generated = {"generator": "academy", "count": 20, "years": 3, "seed": 1, "curve": curve}
    assert_exact(seriatim.value(annuities({}, scenarios=generated)), ["fund_volatility", "rate_volatility"])


def test_the_greeks_of_a_price_are_black_scholes():
    inputs = {"delta": "equity", "vega": "fund_volatility", "rho": Shock("yields", plus=1e-4)}
    found = seriatim.greeks(seriatim.value(guarantee()), inputs)
    delta, vega, rho = found.select("derivative", "standard_error").rows()
    assert_near(*delta, (put(account=1000.1) - put()) / 1e-4)
    assert_near(*vega, (put(variance=(1.0001 * VOLATILITY) ** 2 * YEARS) - put()) / 1e-4)
    assert_near(*rho, put(annual_yield=YIELD + 1e-4) - put())


def test_a_shock_gives_the_unit_and_what_moves():
    funds = {"fund_2": {"name": "intl", "share": 0.4}, "lapse_rate": [0.1, 0.1, 0.1, 0.2, 0.05]}
    inputs = {
        "fall abroad": Shock("equity", times=0.9, funds={"us": 0}),
        "lapses": Shock("lapse_rate", plus=0.01, only="plan"),
        "expenses from nothing": Shock("maintenance_expense", plus=10),
        "rho": Shock("yields", plus=0.01, only="ust_1y"),
    }
    assert_exact(seriatim.value(annuities({}, funds)), inputs, steps=(1e-5, 0))


@pytest.mark.parametrize("method", ["auto", "differences"])
def test_a_rate_at_the_top_of_its_range_stays_there(method):
    run = seriatim.value(annuities({}, {"lapse_rate": [0.1, 0.1, 0.1, 0.1, 1]}))
    found = seriatim.greeks(run, "lapse_rate", method=method, step=0.001)["derivative"].item()
    assert found == pytest.approx(differences(run, ["lapse_rate"], steps=(1e-6, 0)).sum(), rel=1e-3)


def test_assumption_tables_move_and_their_bands_are_jumps():
    lapses = pl.DataFrame({"attained_age": ["0-43", "44+"], "lapse_rate": [0.1, 0.2]})
    costs = pl.DataFrame(
        {"face_amount": ["under 1000", "1000 to under 1100", "1100+"], "maintenance_expense": [0, 50, 80]}
    )
    plan = {"lapse_rate": {"file": lapses, "by": ["attained_age"]}}
    plan["maintenance_expense"] = {"file": costs, "by": ["face_amount"]}
    at_start = {"issue_date": date(2024, 1, 1)}
    run = seriatim.value(annuities({}, plan, [at_start]))
    assert_exact(run, ["lapse_rate", "face_amount"], steps=(1e-6, 0))

    run = seriatim.value(annuities({}, plan, [at_start, at_start | {"face_amount": 1090.0}]))
    found = seriatim.greeks(run, "face_amount").row(0, named=True)
    assert found["method"] == "differences"
    assert found["derivative"] == pytest.approx(differences(run, ["face_amount"], steps=(0.02, 0)).item())


def test_an_age_table_is_pathwise_unless_it_is_compounded():
    plan = {"mortality_margin": {"table": "rising"}, "improvement": {"scale": "rising", "table_year": 2012}}
    run = seriatim.value(annuities({}, plan, age_tables={"rising": {0: 0.01, 44: 0.03}}))
    inputs = ["mortality_margin.table", "improvement.scale"]
    found = seriatim.greeks(run, inputs)
    assert found["method"].to_list() == ["pathwise", "differences"]
    np.testing.assert_allclose(
        found["derivative"], differences(run, inputs, steps=(1e-5, 0)).ravel(), rtol=1e-4
    )


def test_a_rate_keeps_its_step_whatever_the_unit():
    inputs = {str(plus): Shock("lapse_rate", plus=plus) for plus in (0.01, 1)}
    per_point, per_unit = seriatim.greeks(seriatim.value(annuities()), inputs, method="differences")[
        "derivative"
    ]
    assert per_unit == pytest.approx(100 * per_point)


def test_a_statutory_run_has_the_greeks_of_its_stochastic_reserve():
    keys = {"standard": "vm22", "annuity_category": "accumulation"}
    run = seriatim.value(test_netting.netted(keys, statutory=True))
    shocked = seriatim.sensitivities(run, {"up": Shock("share", times=1 + 1e-6)}).table
    found = seriatim.greeks(run, "share")["derivative"].item()
    assert found == pytest.approx(1e6 * shocked["stochastic_change"].item(), rel=1e-5)
    with pytest.raises(InputError, match="does not read face_amount"):
        seriatim.greeks(run, "face_amount")


class Barrier(VariableAnnuityPolicy):
    barrier: float = number("the account below which the bonus is lost", default=0)


def lapse_by_moneyness(policy, month, state):
    factor = interp(state.guarantee / state.account, [0.8, 1, 1.5], [1.5, 1, 0.3])
    state.lapse_rate = life.lapsing_share(policy, month, policy.lapse_rate * factor)


def pay_unless_knocked_out(policy, month, state):
    shortfall = (
        policy.face_amount - state.account if policy.gmab and state.account < policy.face_amount else 0
    )
    bonus = 0 if state.account < policy.barrier else 100
    state.maturity_benefits = state.policies * (state.account + shortfall + bonus)


OWN = variable_annuity.replace("lapse_dynamically", with_=lapse_by_moneyness, policy=Barrier).replace(
    "pay_maturity_benefit", with_=pay_unless_knocked_out
)


def test_a_users_branches_that_meet_stay_pathwise():
    assert_exact(seriatim.value(annuities(None, {"product": OWN})), ["equity", "face_amount", "lapse_rate"])


def pay_from_kinks(policy, month, state):
    """Every row starts on a knot, from which its ratio falls as equities rise, and at the foot of a root."""
    on_knot = interp(1000 / policy.account_value, [0.5, 1, 1.5], [0, 100, 400])
    state.maturity_benefits = state.policies * (on_knot + math.sqrt(max(policy.face_amount - 1000, 0)))


def test_a_knot_or_an_infinite_slope_sends_only_its_own_input_to_differences():
    product = variable_annuity.replace("pay_maturity_benefit", with_=pay_from_kinks)
    block = annuities({"standard": "pv"}, {"product": product}, [LAST_YEAR])
    run, inputs = seriatim.value(block), ["equity", "face_amount", "lapse_rate"]
    found = seriatim.greeks(run, inputs)
    assert found["method"].to_list() == ["differences", "differences", "pathwise"]
    expected = differences(run, inputs, steps=(0.01, -0.01))
    np.testing.assert_allclose(found["derivative"], expected.ravel(), rtol=1e-5)


def test_a_knock_out_has_the_delta_of_a_digital_option():
    count, volatility, barrier, level = 4000, 0.2, 1200, 0.7
    returns = np.zeros((count, 14))
    returns[:, 1] = np.expm1(volatility * norm.ppf((np.arange(count) + 0.5) / count))
    scenarios = scenario_frame(13, ust_1y=0, us=returns)
    run = seriatim.value(
        one_plan(
            OWN,
            [LAST_YEAR],
            {"barrier": barrier},
            scenarios=scenarios,
            segments={"variable_annuity": {"standard": "pv"}},
        )
    )
    delta = 100 * norm.pdf(np.log(barrier / 1000) / volatility) / volatility / (1 - level)
    found = seriatim.greeks(run, ["equity", "barrier"], level)
    np.testing.assert_allclose(found["derivative"], [delta, -delta], rtol=0.01)
    assert found["method"].to_list() == ["differences"] * 2
    assert seriatim.greeks(run, "equity", level, method="pathwise")["derivative"].item() == pytest.approx(
        0, abs=1e-6
    )


def test_an_account_that_runs_out_is_taken_by_differences():
    plan = {"coi_multiplier": 1.5, "account_value": 150, "maintenance_expense": 60}
    rows = [LAST_YEAR | {"face_amount": 5000.0}]
    tables = {"table": flat_table(0.03)}
    run = seriatim.value(
        one_plan("variable_life", rows, plan, scenarios=random_scenarios(200, 24), mortality_tables=tables)
    )
    found = seriatim.greeks(run, ["equity", "maintenance_expense"], by="plan")
    assert found["method"].to_list() == ["differences", "pathwise"]
    expected = differences(run, ["equity", "maintenance_expense"], steps=(0.01, -0.01))
    np.testing.assert_allclose(found["derivative"], expected.ravel())


@pytest.mark.parametrize(("premium_rate", "method"), [(20.2, "differences"), (40, "pathwise")])
def test_the_test_of_post_level_profit_is_a_jump_when_it_is_close(premium_rate, method):
    post_level = {"level_years": 4, "premium_rates": "renewal", "shock_lapse": 0.5}
    post_level |= {"lapse_rate": 0, "deterioration": 1}
    plan = {"premium": 1, "premium_mode": "monthly", "post_level": post_level}
    tables = {"mortality_tables": {"table": flat_table(0.02)}, "age_tables": {"renewal": {0: premium_rate}}}
    run = seriatim.value(one_plan("term", [{"issue_date": date(2023, 7, 1)}], plan, **tables))
    assert seriatim.greeks(run, "mortality_multiplier")["method"].item() == method


def test_standard_errors_match_the_spread_over_many_samples():
    random, count, means, errors = np.random.default_rng(1), 1000, [], []
    for _ in range(400):
        reserves, noise = random.normal(size=(2, count))
        tail, shares = np.argsort(-reserves)[:300], np.full(300, 1 / 300)
        weights = TailWeights(Weights(tail, {}), shares, np.full(count, 1 / count))
        values = weights.by_scenario(shares * (3 * reserves + noise)[tail])
        means.append(values.mean())
        errors.append(values.std() / count**0.5)
    assert np.mean(means) == pytest.approx(3 * norm.pdf(norm.ppf(0.7)) / 0.3, rel=0.01)
    assert np.mean(errors) == pytest.approx(np.std(means), rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": ["lapse_rte", "equty"]}, r"(?s)lapse_rte: No product.*lapse_rate.*equty: No product"),
        ({"inputs": []}, "Name the inputs"),
        ({"inputs": [Shock("yields", plus=0.01)]}, "Name the inputs"),
        ({"inputs": {"set": Shock("lapse_rate", to=0.1)}}, "times= or plus="),
        ({"inputs": "cte_level"}, "give level="),
        ({"inputs": "premium_load"}, "reaches nothing"),
        ({"inputs": "fund_volatility"}, "needs a run that generated its scenarios"),
        ({"inputs": "equity", "level": 70}, "such as 0.7"),
        ({"inputs": "equity", "step": 1}, "0.01 for 1%"),
        ({"inputs": "equity", "method": "exact"}, "method is"),
        ({"inputs": "equity", "by": "pln"}, "no column pln"),
        ({"inputs": "equity", "by": pl.col("plan").alias("method")}, "under an alias"),
    ],
)
def test_bad_arguments_are_refused_before_projecting(run, no_projecting, arguments, message):
    with pytest.raises(InputError, match=message):
        seriatim.greeks(run, **arguments)


def test_too_many_groups_are_refused(run, no_projecting, monkeypatch):
    monkeypatch.setattr("seriatim.analysis.greeks.MOST_GROUPS", 10)
    with pytest.raises(InputError, match="12 groups"):
        seriatim.greeks(run, "equity", by="policy_id")
