"""A reader can rebuild each reserve from its trace, with the arithmetic of the manual."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from filed.blocks import owing
from filed.test_filed_runs import sixteen
from filed.test_vm22 import with_tests
from reserves import test_hedging, test_netting
from reserves.test_other_assets import ASSETS, backed_by

pytestmark = pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")

CLAIMS = np.random.default_rng(3).normal(8, 30, (4, 37))
YIELDS = {"ust_1y": np.linspace(0.01, 0.06, 4)[:, None], "ust_5y": np.linspace(0.02, 0.08, 37)}
PORTFOLIO = pl.DataFrame({"book_value": 150.0, "coupon_rate": 0.05, "maturity_date": date(2031, 6, 30)})
BONDS = {"ladder": [{"years": 5, "share": 1}], "default_cost": 0.002, "investment_expense": 0.001}
SOLD = BONDS | {"portfolio": PORTFOLIO, "shortfall": "sell", "portfolio_spread": 0.01}


def rolled_forward(months):
    """Return what is invested on each row, from the first row's amount and the cash flows alone."""
    flows = pl.selectors.by_name(
        "net_cashflow", "other_assets_cashflow", "investment_income", "realised_gains", require_all=False
    )
    invested = (
        months["invested"][0]
        + months.select(pl.sum_horizontal(flows).cum_sum().shift(fill_value=0)).to_series()
    )
    assert invested.to_list() == pytest.approx(months["invested"].to_list(), abs=1e-9)
    if "bonds" in months:
        gains = months.filter(pl.col("realised_gains").abs() > 1e-9)["month"]
        assert set(gains % 12) <= {0, 11}  # Bonds are sold only at a year's end.
    else:
        held = months.select(pl.sum_horizontal("invested", flows - pl.selectors.by_name("investment_income")))
        income = held.to_series() * ((1 + months["earned_rate"]) ** (1 / 12) - 1)
        assert income[:-1].to_list() == pytest.approx(months["investment_income"][:-1].to_list(), abs=1e-9)


def rebuilt(months):
    rolled_forward(months)
    ends = months.drop_nulls("discount_factor")
    assets = ends["general_account"] + ends["separate_account"]
    deficiency = -ends["discount_factor"] * assets
    assert deficiency.to_list() == pytest.approx(ends["deficiency"].to_list())
    return max(assets[0] + deficiency.max() - months["pimr"][0], months["floor"][0])


@pytest.mark.parametrize(
    "valuation",
    [
        owing(CLAIMS, YIELDS, {"spread": 0.01, "borrowing_spread": 0.03, "pimr": 4}),
        owing(CLAIMS, YIELDS, {"standard": "vm21", "bonds": BONDS}),
        owing(CLAIMS, YIELDS, {"bonds": SOLD}),
        backed_by(ASSETS, ust_1y=0.04),
        test_hedging.block(
            test_hedging.PROGRAMME | {"held": test_hedging.held({}), "trading_cost": 0.001},
            test_hedging.lognormal(4),
        ),
    ],
    ids=["cash", "bonds", "sales", "other assets", "hedges"],
)
def test_each_scenarios_reserve_is_rebuilt(valuation):
    run = seriatim.value(valuation)
    [(name, _)], reserves = run.segments.items(), run.scenario_reserves
    traces = seriatim.trace_assets(run, name, reserves["scenario"])
    columns = (
        {"best_efforts": "reserve", "adjusted": "adjusted_reserve"} if "run" in traces else {None: "reserve"}
    )
    for label, column in columns.items():
        own = (traces.filter(run=label) if label else traces).partition_by("scenario")
        assert [rebuilt(months) for months in own] == pytest.approx(reserves[column].to_list())
        assert [months["reserve"][0] for months in own] == reserves[column].to_list()


def test_other_assets_and_vm20s_discount_by_hand():
    run = seriatim.value(backed_by(ASSETS, ust_1y=0.04, segment={"standard": "vm20", "starting_assets": 120}))
    months = seriatim.trace_assets(run, "block", 2)
    assert (months["general_account"] - months["invested"]).drop_nulls().to_list() == pytest.approx(
        [100, 90, 80, 0]
    )
    assert months["other_assets_cashflow"][24] == 80
    assert months["discount_factor"].drop_nulls().to_list() == pytest.approx(1.042 ** -np.arange(4.0))
    assert months["earned_rate"][0] == pytest.approx(1.02**2 - 1)


def test_a_present_value_and_a_netting_group_are_rebuilt():
    run = seriatim.value(owing(CLAIMS, YIELDS, {"standard": "pv"}))
    months = seriatim.trace_assets(run, "block", 3)
    assert -months["net_cashflow"].dot(months["discount_factor"]) == pytest.approx(
        run.scenario_reserves["reserve"][2]
    )
    run = seriatim.value(test_netting.netted({"standard": "vm20", "spread": 0.02}))
    a, b = (seriatim.trace_assets(run, name, 9) for name in "ab")
    together = (a["deficiency"] + b["deficiency"]).drop_nulls()
    assert together.max() - together[0] == pytest.approx(a["reserve"][0] + b["reserve"][0])


@pytest.mark.parametrize(
    "segment", [{"spread": 0.01, "pimr": 4}, {"bonds": BONDS | {"ladder": [{"years": 1, "share": 1}]}}]
)
def test_the_deterministic_reserve_is_the_assets_that_run_off_to_nothing(block, segment):
    deterministic = sixteen(0.04)
    run = seriatim.value(block.replace(deterministic_scenarios=deterministic, segments={"term": segment}))
    months = seriatim.trace_assets(run, "term", 12, deterministic=True)
    rolled_forward(months)
    assert months["invested"][-1] == pytest.approx(0, abs=1e-6)
    assert months["invested"][0] - months["pimr"][0] == pytest.approx(run.filed.deterministic_reserve)
    policies = seriatim.trace(run, block.inforce.filter(plan="T")["policy_id"], 12, deterministic=True)
    assert policies.filter(month=5)["net_cashflow"].sum() == pytest.approx(months["net_cashflow"][5])


def test_vm22s_single_scenario_reserve_is_rebuilt():
    run = seriatim.value(with_tests(single_scenario="documented"))
    months = seriatim.trace_assets(run, "payout_annuity", 12, deterministic=True)
    assert rebuilt(months) == pytest.approx(run.filed.deterministic_reserve)
