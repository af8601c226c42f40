"""Reserves on cash flows that the scenario dictates, against sums done by hand."""

import warnings
from datetime import date

import numpy as np
import pytest

import seriatim
from seriatim import InsuredPolicy, Product, number
from seriatim_kernels.assets.accounts import CashAccount
from seriatim_kernels.reserves.scenario_reserves import Liabilities, scenario_reserves
from support import flat_table, one_plan, random_scenarios, scenario_frame

pytestmark = pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")


class Exposed(InsuredPolicy):
    share: float = number("of the scenario's loss", default=1, low=-1)


def lose(policy, month, state):
    state.expenses = state.policies * policy.share * month.series("loss")


def losing(losses, ust_1y=0.0, rows=None, **segment):
    """Two years of cover from next month, which loses so much in each month of each scenario."""
    by_month = np.zeros((len(losses), 25))
    for scenario, months in enumerate(losses):
        by_month[scenario, list(months)] = list(months.values())
    return one_plan(
        Product(name="exposure", standard="vm20", policy=Exposed, monthly=[lose]),
        rows=[{"issue_date": date(2027, 1, 1)} | row for row in rows or [{}]],
        plan={"term_years": 2, "lapse_rate": None, "premium": None},
        scenarios=scenario_frame(24, ust_1y=ust_1y, loss=by_month),
        segments={"exposure": segment},
        new_business=True,
    )


def reserves(valuation):
    return seriatim.value(valuation).scenario_reserves["reserve"].to_list()


def test_policies_are_netted_before_the_tail_is_taken():
    assert reserves(losing([{0: 100}, {0: -100}], rows=[{"share": 1}, {"share": -1}])) == [0, 0]
    assert reserves(losing([{0: 100}, {0: -100}])) == pytest.approx([100, 0])


def test_only_year_ends_count_and_a_later_profit_does_not_excuse_an_earlier_loss():
    assert reserves(losing([{2: 90, 5: -90}, {2: 90, 15: -500}])) == pytest.approx([0, 90])


@pytest.mark.parametrize(("first", "second"), [(0.02, 0.10), (-0.01, -0.01)])
def test_vm20_discounts_each_year_at_105_percent_of_its_opening_yield(first, second):
    yields = np.where(np.arange(25) < 12, first, second)
    owed = 100 * (1 + second / 2) ** (1 / 6)
    expected = owed / (1 + 1.05 * first) / (1 + 1.05 * second)
    assert reserves(losing([{23: 100}], yields, starting_assets=0)) == pytest.approx([expected], rel=1e-13)


def test_the_scenario_reserve_in_the_academys_vm20_practice_note():
    # This is the example that stands before question 6.3 in the edition of 2020.
    assets, rates = [1000, 500, -100, -50, -105, 500], np.array([0.002, 0.01, 0.03, 0.03, 0.02])
    flows = np.zeros((60, 1))
    flows[::12, 0] = np.diff(assets)
    liabilities, idle = Liabilities(flows, np.zeros((6, 1)), np.zeros(1)), np.ones((60, 1))
    found = scenario_reserves(
        "vm20", liabilities, CashAccount(idle, idle), rates.repeat(12)[:, None], 1000, 0
    )
    assert round(found.by_scenario[0]) == 1099


def test_vm21_discounts_at_the_earned_rate_and_borrows_at_its_own():
    valuation = losing(
        [{12: 100}], 0.04, standard="vm21", starting_assets=0, spread=0.01, borrowing_spread=0.03
    )
    assert reserves(valuation) == pytest.approx([100 * 1.035**2 / 1.025**4], rel=1e-13)


def test_a_present_value_may_be_negative():
    assert reserves(losing([{6: -103}], 0.04, standard="pv", spread=0.02)) == pytest.approx([-100], rel=1e-13)


def test_vm21_is_floored_at_the_cash_value_on_each_scenario():
    plan = {"gmab": True, "account_fee": "12%", "surrender_charge": [0.02, 0], "term_years": 1}
    valuation = one_plan(
        "variable_annuity", plan=plan, scenarios=scenario_frame(12, ust_1y=0, us=[[0.05], [0]])
    )
    assert reserves(valuation) == pytest.approx([980, 1000])


@pytest.mark.parametrize("product", ["term", "variable_annuity"])
def test_starting_assets_are_solved_to_equal_the_reserve(product):
    valuation = one_plan(
        product,
        plan={"gmab": True, "account_value": 600} if product != "term" else {},
        mortality_tables={"table": flat_table(0.05)},
        scenarios=random_scenarios(50, 60),
        segments={product: {"spread": 0.01, "borrowing_spread": 0.05}},
    )
    run = seriatim.value(valuation)
    segment = run.segments[product]
    assert segment.starting_assets + segment.separate_account == pytest.approx(
        run.stochastic_reserve, rel=1e-12
    )
    assert run.with_assets(starting_assets=segment.starting_assets).digest == run.digest


def test_a_profitable_segment_needs_no_assets():
    run = seriatim.value(losing([{0: -5}]))
    assert (run.stochastic_reserve, run.segments["exposure"].starting_assets) == (0, 0)


def test_given_assets_outside_the_collar_draw_a_warning():
    with pytest.warns(seriatim.StartingAssetsWarning, match="97.0% of its reserve"):
        seriatim.value(losing([{0: 100}], starting_assets=97))
    with warnings.catch_warnings():
        warnings.simplefilter("error", seriatim.StartingAssetsWarning)
        assert seriatim.value(losing([{0: 100}], starting_assets=101)).stochastic_reserve == pytest.approx(
            100
        )


def test_a_stored_run_is_reserved_again_on_other_assets_without_projecting(tmp_path):
    losses = [{3: 100, 20: 50}, {14: 10}]
    seriatim.value(losing(losses, 0.03), tmp_path)
    again = seriatim.open_run(tmp_path).with_assets("exposure", spread=0.02)
    assert again.chunks["computed"] == 0
    assert again.digest == seriatim.value(losing(losses, 0.03, spread=0.02)).digest
    assert again.digest != seriatim.open_run(tmp_path).digest
