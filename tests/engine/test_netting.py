"""Net cash flow is rearranged for speed, and must still be what its definition says."""

import numpy as np
import pytest

import seriatim
from products.tracing import traces
from seriatim.products import variable_annuity
from seriatim_kernels.products.features import funds, life
from support import flat_table, one_plan, random_scenarios, scenario_frame

OUTGO = ("death_benefits", "surrender_benefits", "maturity_benefits", "expenses", "commissions")


def lapse_by_survival(policy, month, state):
    state.lapses = state.policies * state.lapse_rate
    state.policies *= 1 - state.lapse_rate


def lapse_in_two_steps(policy, month, state):
    early = state.policies * state.lapse_rate / 2
    state.policies -= early
    if state.interest < 0:
        state.expenses += early * state.account + 3 * state.policies
        state.account += 1
    state.lapses = state.policies * state.lapse_rate
    state.policies -= state.lapses


def keep_a_share(policy, month, state):
    state.fund_income = -(state.policies - state.deaths) * (state.account - state.interest / 2) * 0.01
    state.commissions += (state.policies + state.lapses) * state.interest * state.account_mid_month / 1000


@pytest.mark.parametrize(
    ("event", "instead"),
    [
        (life.lapse, lapse_by_survival),
        (life.lapse, lapse_in_two_steps),
        (funds.count_fund_income, keep_a_share),
    ],
)
def test_net_cash_flow_of_a_users_product_follows_its_definition(event, instead):
    plan = {"lapse_rate": 0.1, "account_fee": 0.02, "surrender_charge": 0.05, "gmdb": True, "term_years": 2}
    valuation = one_plan(
        variable_annuity.replace(event, with_=instead),
        plan=plan | {"premium": 7, "premium_mode": "quarterly", "commission_rate": 0.1},
        scenarios=random_scenarios(1, 36),
        mortality_tables={"table": flat_table(0.05)},
    )
    found = {name: np.nan_to_num(values) for name, values in traces(valuation)["P1"].items()}
    growth = np.diff(found["separate_account"], append=0)
    expected = found["premiums"] - sum(found[name] for name in OUTGO) - (growth - found["fund_income"])
    assert np.abs(expected).max() > 0.5
    assert seriatim.value(valuation).cashflows["net_cashflow"].to_numpy() == pytest.approx(
        expected, abs=1e-10
    )


def valued(event):
    product = seriatim.Product(name="own", standard="pv", policy=seriatim.InsuredPolicy, monthly=[event])
    rows, plan = [{}, {"face_amount": 2000.0}], {"lapse_rate": None, "premium": None, "term_years": 1}
    return seriatim.value(one_plan(product, rows, plan, scenarios=scenario_frame(12, ust_1y=0, x=2)))


def test_a_sum_of_very_many_terms_is_netted():
    def pay_daily(policy, month, state):
        for day in range(365):
            state.expenses += state.policies * day
            state.commissions += state.policies * month.series("x")

    assert valued(pay_daily).cashflows["net_cashflow"].to_list() == 11 * [-2 * (365 * 364 / 2 + 365 * 2)]


def pass_on_a_premium(policy, month, state):
    state.premiums = state.commissions = state.policies * np.sqrt(1500 - policy.face_amount)


def earn_on_the_account(policy, month, state):
    interest = np.sqrt(1500 - policy.face_amount * month.series("x") / 2)
    state.account += interest
    state.fund_income = state.policies * interest


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("event", [pass_on_a_premium, earn_on_the_account])
def test_an_amount_that_is_not_a_number_is_caught_even_if_it_cancels(event):
    with pytest.raises(seriatim.RunError, match="policy P2 of product own: an amount is not a number"):
        valued(event)
