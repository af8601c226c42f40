"""A shock moves what it names, and leaves the contract's own terms alone."""

import pytest

import seriatim
from seriatim import InputError, Product, Shock, fund, number
from seriatim.products import account, life
from support import flat_table, one_plan, scenario_frame


def shocked(valuation, shock):
    run = seriatim.value(valuation, progress=False)
    return seriatim.sensitivities(run, {"shock": shock}, progress=False)


class Indexed(account.AccountPolicy):
    index: str = fund("the index that is credited, with a floor of 0")


def credit_index(policy, month, state):
    state.account *= 1 + max(month.total_return(policy.index), 0)


def test_an_equity_shock_leaves_an_account_in_the_general_account_alone():
    indexed = Product(
        name="indexed",
        standard="pv",
        policy=Indexed,
        separate_account=False,
        opening=[account.open_account],
        monthly=[credit_index],
        maturity=[account.pay_account],
    )
    scenarios = scenario_frame(60, ust_1y=0, us=0, own_index=0)
    valuation = one_plan("variable_annuity", [{"plan": "plan"}, {"plan": "floored"}], scenarios=scenarios)
    plan = valuation.plans["plan"]
    floored = {key: plan[key] for key in plan.keys() - {"fund"}} | {"product": indexed, "index": "own_index"}
    valuation = valuation.replace(plans={"plan": plan, "floored": floored})
    changes = shocked(valuation, Shock("equity", times=0.8)).by_segment.select("segment", "change")
    assert dict(changes.iter_rows()) == pytest.approx({"indexed": 0, "variable_annuity": -200})
    with pytest.raises(InputError, match="reaches nothing"):
        shocked(valuation, Shock("equity", times=0.8, only="floored"))


def test_under_pv_the_general_account_change_is_the_change():
    segments = {"variable_annuity": {"standard": "pv"}}
    valuation = one_plan("variable_annuity", plan={"gmab": True}, segments=segments)
    table = shocked(valuation, Shock("equity", times=0.8)).table
    assert table.select("change", "general_account_change").row(0) == pytest.approx((200, 200))


def test_heavier_mortality_leaves_the_cost_of_insurance_as_it_is():
    plan = {"account_value": 500, "coi_multiplier": 1, "credited_rate": 0, "guaranteed_rate": 0}
    valuation = one_plan(
        "universal_life",
        [{"issue_age": 95}],  # The corridor no longer applies.
        plan | {"term_years": 1},
        mortality_tables={"table": flat_table(0.1)},
        segments={"universal_life": {"standard": "pv"}},
    )
    left, survivors = 500, (1 - 0.2) ** (11 / 12)
    for _ in range(11):
        left -= (1 - 0.9 ** (1 / 12)) * (1000 - left)
    reserve = shocked(valuation, Shock("mortality_multiplier", times=2)).table["reserve"].item()
    assert reserve == pytest.approx(1000 * (1 - survivors) + left * survivors)


class Charged(life.LifePolicy):
    charge_multiplier: float = number("multiple of the table that is charged", same_as="mortality_multiplier")


def charge(policy, month, state):
    state.premiums = state.policies * policy.charge_multiplier
    state.expenses = state.policies * policy.mortality_multiplier * 10


def test_a_charge_that_defaults_to_an_assumption_does_not_follow_its_shock():
    product = Product(name="charged", standard="pv", policy=Charged, monthly=[charge])
    found = shocked(one_plan(product, plan={"term_years": 1}), Shock("mortality_multiplier", times=2))
    assert found.table["reserve"].item() == pytest.approx(11 * (20 - 1))
