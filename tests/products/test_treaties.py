"""Reinsurance treaties, against closed forms and against the same block without them."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from seriatim import InputError, Shock
from seriatim.inputs.block import check_block
from seriatim.products import cash_flow, life, term
from seriatim.projection.model import Model
from seriatim.projection.totals import GROSS
from seriatim.standards.reinsurance import totals_on
from seriatim_kernels.backends import get_backend
from seriatim_kernels.ir import interpreter
from seriatim_kernels.products.term import TermState
from support import flat_table, one_plan, scenario_frame

Q, RATE, MONTHS = 0.012, 0.02, np.arange(60)
DYING, CHARGED = (1 - (1 - q) ** (1 / 12) for q in (Q, RATE))
ALIVE = (1 - DYING) ** MONTHS
YRT = {"retention": 300, "mortality_table": "rates", "premium_multiplier": 0.9}
COINSURANCE = {"share": 0.4, "premium_allowance": [0.5, 0.1], "policy_allowance": 6}
TERM = {"premium": 2, "premium_mode": "monthly", "maintenance_expense": 12, "commission_rate": 0.05}
ANNUITY = {"account_fee": 0.02, "maintenance_expense": 30, "surrender_charge": 0.1, "lapse_rate": 0.05}


def block(product="term", rows=None, plan=TERM, q=Q, settings=None, **treaties):
    """Policies of 1,000 that are issued on the day after the valuation date."""
    rows = [{"issue_date": date(2027, 1, 1)} | row for row in rows or [{}]]
    tables = {"mortality_tables": {"table": flat_table(q), "rates": flat_table(RATE)}}
    return one_plan(product, rows, plan | treaties, new_business=True, **tables | (settings or {}))


def annuities(rows=({},), **treaties):
    returns = scenario_frame(120, ust_1y=0.03, us=0)
    scenarios = pl.concat(
        returns.with_columns(scenario=n, us=pl.lit((n - 3) / 200) * (pl.col("month") > 0))
        for n in range(1, 5)
    )
    rows = [{"issue_date": date(2026, 6, 1)} | row for row in rows]
    settings = {"scenarios": scenarios, "policy_reserves": True}
    return block("variable_annuity", rows, ANNUITY, settings=settings, **treaties)


def flows(valuation):
    table = seriatim.value(valuation, detail=True).cashflows
    return {name: table[name].to_numpy()[:60] for name in table.columns}


def close(expected):
    return pytest.approx(expected, rel=1e-12, abs=1e-12)


def test_yearly_renewable_term_agrees_with_its_closed_form():
    run = seriatim.value(block(yrt=YRT), detail=True)
    assert run.cashflows["yrt_premiums"].to_numpy() == close(ALIVE * 700 * 0.9 * CHARGED)
    assert run.cashflows["yrt_claims"].to_numpy() == close(ALIVE * 700 * DYING)
    assert run.cashflows["death_benefits"].to_numpy() == close(ALIVE * 300 * DYING)
    cost = (1 - (1 - DYING) ** 60) / DYING * 700 * (0.9 * CHARGED - DYING)
    assert run.cashflows["yrt_net_cashflow"].sum() == close(cost)
    assert run.manifest.control_totals["plan"]["ceded_amount"] == 700


def test_a_premium_is_due_without_deaths_and_nothing_is_ceded_below_the_retention():
    found = flows(block(rows=[{}, {"face_amount": 250.0}], q=0, yrt=YRT))
    assert found["yrt_premiums"] == close(np.full(60, 700 * 0.9 * CHARGED))
    assert not found["yrt_claims"].any()


def test_the_premium_follows_the_rating_and_the_flat_extra():
    rated = [{"rating": 2.0, "flat_extra": 5.0, "flat_extra_years": 2}]
    found = flows(block(rows=rated, yrt=YRT))
    charged = 1 - (1 - 2 * RATE - 0.005 * (MONTHS < 24)) ** (1 / 12)
    assert found["yrt_premiums"] == close(found["policies"] * 700 * 0.9 * charged)


def test_coinsurance_agrees_with_its_closed_form():
    found = flows(block(coinsurance=COINSURANCE))
    allowances = 0.4 * ALIVE * (2 * np.where(MONTHS < 12, 0.5, 0.1) + 6 / 12)
    assert found["coinsurance_premiums"] == close(0.4 * ALIVE * 2)
    assert found["coinsurance_claims"] == close(0.4 * ALIVE * DYING * 1000)
    assert found["coinsurance_allowances"] == close(allowances)
    assert found["net_cashflow"] == close(ALIVE * (0.6 * (2 - 1000 * DYING) - 1 - 0.1) + allowances)


def test_treaties_apply_in_the_order_of_their_numbers():
    layer = YRT | {"retention": 100, "limit": 200, "share": 0.5}
    valuation = block(yrt=YRT | {"retention": 800}, coinsurance_1=COINSURANCE, yrt_2=layer, quota_share=0.25)
    found = flows(valuation)
    # They leave 800, then 480, then 380 and then 285.
    ceded = {"yrt": 200, "coinsurance_1": 320, "yrt_2": 100, "quota_share": 95}
    for treaty, amount in ceded.items():
        assert found[f"{treaty}_claims"] == close(ALIVE * DYING * amount)
    assert found["death_benefits"] == close(ALIVE * DYING * 285)
    assert seriatim.check(valuation).control_totals["ceded_amount"].item() == 715
    gross = flows(block())
    for net, part in {"net_cashflow": "net_cashflow", "premiums": "premiums"}.items():
        assert found[net] + sum(found[f"{treaty}_{part}"] for treaty in ceded) == close(gross[net])
    outgo = found["death_benefits"] + found["expenses"] + found["commissions"]
    assert found["net_cashflow"] == close(found["premiums"] - outgo)


def test_universal_life_cedes_its_death_benefit_less_its_account():
    plan = {"account_value": 400, "coi_multiplier": 1, "guaranteed_rate": 0.03, "credited_rate": 0.03}
    rows = [{"issue_date": date(2026, 1, 1)}]
    trace = seriatim.trace(seriatim.value(block("universal_life", rows, plan, yrt=YRT)), "P1", 1).head(48)
    at_risk = trace["death_benefits"] + trace["yrt_claims"] - trace["deaths"] * trace["account_mid_month"]
    assert trace["yrt_claims"].to_numpy() == close((at_risk - 300 * trace["deaths"]).to_numpy())
    assert trace["yrt_claims"].min() > 0


class LateState(TermState):
    death_benefits: float = cash_flow("paid at the month's end", "out", timing="end", role="death benefit")


def pay_double(policy, month, state):
    state.death_benefits = state.deaths * 2 * policy.face_amount


def pay_without_deaths(policy, month, state):
    state.death_benefits = state.policies * 0.001 * policy.face_amount


def test_a_users_product_recovers_its_own_benefit_when_it_pays_it():
    late = term.replace("pay_face_amount", with_=pay_double, state=LateState)
    table = seriatim.value(block(late, yrt=YRT), detail=True).cashflows
    assert table["yrt_claims"].to_numpy() == close(np.append(0, ALIVE * DYING * 1700))
    assert table["death_benefits"].to_numpy() == close(np.append(0, ALIVE * DYING * 300))


def test_those_who_leave_at_the_shock_lapse_pay_no_premium():
    def leave(policy, month, state):
        state.policies -= state.policies * 0.5 * (month.policy_month == 12)

    found = flows(block(term.replace(life.pay_commissions, with_=[leave, life.pay_commissions]), yrt=YRT))
    assert found["yrt_premiums"] == close(ALIVE * np.where(MONTHS < 12, 1, 0.5) * 700 * 0.9 * CHARGED)


def test_coinsurance_moves_the_account_and_the_floor_and_gross_is_the_block_without_treaties():
    rows = [{"coinsurance_share": 0.4}, {"coinsurance_share": 0.0, "issue_date": date(2026, 9, 1)}]
    ceding, gross = (
        annuities(rows, coinsurance=COINSURANCE, yrt=YRT | {"retention": 0}),
        annuities([{}, {"issue_date": date(2026, 9, 1)}]),
    )
    run, whole = seriatim.value(ceding), seriatim.value(gross)
    assert run.segments["variable_annuity"].separate_account == close(1600)
    assert run.policy_reserves["cash_value"].to_list() == close([540, 900])
    assert run.policy_reserves["reserve"].sum() == close(run.stochastic_reserve)
    assert run.policy_reserves["gross_reserve"].to_numpy() == close(
        whole.policy_reserves["reserve"].to_numpy()
    )
    assert run.gross.stochastic_reserve == close(whole.stochastic_reserve)
    for key, sums in totals_on(GROSS, run.record.totals_by_basis).items():
        assert sums.floats() == close(whole.record.totals[key].floats())
    divided = seriatim.value(ceding, chunk_rows=1, chunk_scenarios=2)
    assert divided.digest == run.digest


def test_the_kernel_and_the_interpreter_agree(tmp_path):
    checked = check_block(annuities(coinsurance=COINSURANCE, yrt=YRT | {"retention": 0}), tmp_path)
    model = Model.of(checked.basis, checked.rates, checked.scenarios)
    [policies] = model.groups(checked.extracts[0].read(0, 1))
    given = policies.formulas, model.rows(policies), 4, ["net_cashflow", "ceded_net_cashflow"]
    expected, found = interpreter.project(*given), get_backend().project(*given)
    assert expected.keys() == found.keys() >= {"ceded_cash_value", "ceded_year_end_account"}
    for name, sums in found.items():
        assert sums.floats() == close(expected[name].floats())


def test_a_stored_run_verifies_and_its_treaties_can_be_shocked(tmp_path):
    run = seriatim.value(block(yrt=YRT), tmp_path / "run", detail=True)
    assert seriatim.verify(tmp_path / "run", recompute=True, progress=False).largest_gap == 0
    shocked = seriatim.sensitivities(run, {"Dearer": Shock("yrt.premium_multiplier", to=3)}).table
    dearer = seriatim.value(block(yrt=YRT | {"premium_multiplier": 3})).stochastic_reserve
    assert dearer > run.stochastic_reserve
    assert shocked["reserve"][-1] == close(dearer)


def test_terms_may_come_from_tables():
    by_year = pl.DataFrame({"policy_year": ["1", "2+"], "premium_multiplier": [0.0, 1.0]})
    found = flows(block(yrt=YRT | {"premium_multiplier": {"file": by_year, "by": ["policy_year"]}}))
    assert found["yrt_premiums"] == close(ALIVE * (MONTHS >= 12) * 700 * CHARGED)
    shares = {"file": pl.DataFrame({"policy_year": ["1", "2+"], "share": [0.5, 0.0]}), "by": ["policy_year"]}
    with pytest.raises(InputError, match="one value for the life of a policy"):
        seriatim.check(block(coinsurance={"share": shares}))


def test_coinsurance_takes_its_share_of_the_net_premium_reserve():
    rows, npr = [{"issue_date": date(2025, 6, 15)}], {"mortality_table": "rates", "interest": 0.04}
    run = seriatim.value(block(rows=rows, npr=npr, coinsurance=COINSURANCE, quota_share=0.5))
    whole = seriatim.value(block(rows=rows, npr=npr)).filed.net_premium_reserve
    assert (run.filed.net_premium_reserve, run.gross.net_premium_reserve) == close((0.3 * whole, whole))
    assert whole > 0


@pytest.mark.parametrize(
    ("product", "keys", "message"),
    [
        (term.replace("pay_face_amount", with_=pay_without_deaths), {}, "has no death benefit that is"),
        ("term", {"coinsurance": {}}, "coinsurance.share: is required"),
        ("term", {"coinsurance": {"share": 1.2}}, "from 0 to 1"),
    ],
)
def test_what_cannot_be_valued_is_refused(product, keys, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(block(product, yrt=YRT, **keys))
