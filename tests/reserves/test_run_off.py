"""A reserve does not depend on where the projection happens to stop."""

from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from filed.blocks import by_month, owing
from reserves.ledger import Ledger, a_month_at
from seriatim.standards.reserves import reserves_of, share_of_tail
from support import flat_table, one_plan, scenario_frame

pytestmark = pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")

YEARS = 25
TEN_YEAR = {"ladder": [{"years": 10, "share": 1}], "default_cost": 0, "investment_expense": 0}


class RandomBlock:
    """Sixteen scenarios of a few years' claims, backed by bonds that last longer. Yields never settle."""

    def __init__(self, seed):
        random = np.random.default_rng(seed)
        self.years, shape = int(random.integers(1, 7)), (16, 12 * YEARS + 1)
        self.claims = random.normal(10, 15, shape)
        self.claims[:, 12 * self.years - 1] += 500
        moves = random.normal(random.choice([-0.0005, 0, 0.0008]), 0.002, shape)
        short = np.clip(0.04 + moves.cumsum(axis=1), 0.001, 0.2)
        self.yields = {"ust_1y": short, "ust_5y": 0.01 + 0.9 * short, "ust_20y": 0.025 + 0.7 * short}
        self.portfolio = [(400, 0.05, 360), (300, 0.03, 36)] if seed % 2 else []
        rows = [(par, rate, date(2026 + months // 12, 12, 1)) for par, rate, months in self.portfolio]
        columns = ["book_value", "coupon_rate", "maturity_date"]
        share = random.uniform(0.1, 0.9)
        self.segment = {
            "standard": ["vm20", "vm21", "vm22"][seed % 3],
            "starting_assets": [None, random.uniform(-200, 1500)][seed // 6 % 2],
            "spread": 0.01,
            "borrowing_spread": random.uniform(0, 0.04),
            "bonds": {
                "ladder": [{"years": 5, "share": share}, {"years": 20, "share": 1 - share}],
                "default_cost": 0.002,
                "investment_expense": 0.001,
                "portfolio": pl.DataFrame(rows, columns, orient="row") if rows else None,
            },
        }

    def value(self, long_count=0.0, **settings):
        rows = [
            {"term_years": self.years, "policy_count": 1.0},
            {"term_years": YEARS, "policy_count": long_count},
        ]
        if self.segment["standard"] == "vm20":
            settings["deterministic_scenarios"] = scenario_frame(
                12 * YEARS, claims=self.claims, **self.yields
            )
        return seriatim.value(owing(self.claims, self.yields, self.segment, rows, **settings))

    def ledgers(self, long_count):
        counts = long_count + (np.arange(12 * YEARS) < 12 * self.years)
        for scenario, claims in enumerate(self.claims):
            yields = {name: values[scenario] for name, values in self.yields.items()}
            yield Ledger(self.segment, yields, self.portfolio), (claims[:-1] * counts)[counts > 0]


def figures(run):
    found = [*run.scenario_reserves["reserve"], run.stochastic_reserve]
    if (filed := run.filed.segments["block"]).deterministic_reserve is not None:
        found += [filed.deterministic_reserve, filed.exclusion_ratio]
    return found


@pytest.mark.parametrize("seed", range(12))
def test_a_negligible_long_row_moves_no_figure(seed):
    block = RandomBlock(seed)
    alone = figures(block.value())
    assert figures(block.value(1e-9)) == pytest.approx(alone, rel=1e-6)
    assert figures(block.value(1e-9, projection_years=block.years + seed)) == pytest.approx(alone, rel=1e-6)
    assert figures(block.value(5e-4)) == pytest.approx(alone, rel=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_reserves_agree_with_a_ledger_that_sells_its_bonds_and_the_weights_add_up(seed):
    block, long_count = RandomBlock(seed), [0, 0.001, 0.001, 0.01][seed % 4]
    run = block.value(long_count)
    found, adjusted = run.segments["block"], run.filed.segments["block"].adjusted_reserves
    paid = []
    for scenario, (ledger, claims) in enumerate(block.ledgers(long_count)):
        expected = ledger.scenario_reserve(claims, found.starting_assets)
        assert found.scenario_reserves[scenario] == pytest.approx(expected, rel=1e-9)
        if adjusted:
            assert ledger.left_over(claims, adjusted[str(scenario + 1)]) == pytest.approx(0, abs=1e-7)
        paid.append(np.append(claims, 0))

    basis = run.manifest.segments["block"]
    reserves = reserves_of("block", basis, run.record.totals, run.record.scenarios)
    weights, from_assets = share_of_tail(basis, reserves, 0.7)
    weighed = -weights.by_measure["net_cashflow"] * np.array(paid)[weights.scenarios].T
    assert weighed.sum() + from_assets == pytest.approx(run.stochastic_reserve, rel=1e-9)


@pytest.mark.parametrize("standard", ["vm20", "vm21", "vm22"])
def test_the_loss_on_bonds_that_outlast_the_liabilities_is_reserved_for(standard):
    # A bond is bought at 4%, and yields go to 8% at once. Its coupons repay the debt that paid the claim.
    level = np.where(np.arange(13) == 0, 0.04, 0.08)
    claims, yields = by_month(1, {1: 1000}), {"ust_1y": level, "ust_10y": level}
    run = seriatim.value(owing(claims, yields, {"standard": standard, "bonds": TEN_YEAR}))
    coupon, rate = a_month_at(0.04), a_month_at(0.08)
    price = sum(coupon / (1 + rate) ** month for month in range(120)) + 1 / (1 + rate) ** 119
    assert run.stochastic_reserve == pytest.approx(1000 / price, rel=1e-11)
    assert seriatim.tail_scenarios(run)["worst_year"].to_list() == [1]


def test_a_gain_lowers_the_deterministic_reserve_but_excuses_no_deficiency_at_book_value():
    level = np.where(np.arange(13) == 0, 0.08, 0.04)
    claims, yields = by_month(1, {1: 1000}), {"ust_1y": level, "ust_10y": level}
    twelfth = scenario_frame(12, claims=claims, **yields).with_columns(scenario=12)
    run = seriatim.value(owing(claims, yields, {"bonds": TEN_YEAR}, deterministic_scenarios=twelfth))
    coupon, rate = a_month_at(0.08), a_month_at(0.04)
    price = sum(coupon / (1 + rate) ** month for month in range(120)) + 1 / (1 + rate) ** 119
    at_book = sum(coupon / (1 + rate) ** month for month in range(12)) + 1 / (1 + rate) ** 11
    assert run.filed.deterministic_reserve == pytest.approx(1000 / price, rel=1e-11)
    assert run.stochastic_reserve == pytest.approx(1000 / at_book, rel=1e-11)


@pytest.mark.parametrize("projection_years", [None, 2, 5])
def test_policies_shares_add_up_when_bonds_are_sold(projection_years):
    level = 0.03 + np.array([[0.0], [0.0005], [0.001]]) * np.minimum(np.arange(121), 40)
    valuation = one_plan(
        "variable_annuity",
        [{"term_years": 3, "policy_count": 1.0}, {"term_years": 10, "policy_count": 0.002}],
        {"gmab": True, "account_value": 600},
        mortality_tables={"table": flat_table(0.01)},
        scenarios=scenario_frame(120, ust_1y=level, ust_10y=level, us=0),
        segments={"variable_annuity": {"bonds": TEN_YEAR}},
        projection_years=projection_years,
    )
    run = seriatim.value(valuation)
    assert seriatim.contributions(run)["contribution"].sum() == pytest.approx(run.stochastic_reserve, 1e-9)


def test_cash_that_borrows_at_its_discount_rate_and_any_deterministic_reserve_ignore_the_horizon():
    earning, borrowing = RandomBlock(7), RandomBlock(0)
    earning.segment |= {"bonds": None, "borrowing_spread": 0.01}
    borrowing.segment |= {"bonds": None}
    assert figures(earning.value(1e-9)) == pytest.approx(figures(earning.value()), rel=1e-6)
    assert figures(borrowing.value(1e-9))[-2:] == pytest.approx(figures(borrowing.value())[-2:], rel=1e-6)


def test_analyses_of_a_run_stored_on_an_earlier_method_keep_that_change_apart():
    level = np.where(np.arange(13) == 0, 0.04, 0.08)
    run = seriatim.value(
        owing(by_month(1, {1: 1000}), {"ust_1y": level, "ust_10y": level}, {"bonds": TEN_YEAR})
    )
    at_book = replace(run.segments["block"], stochastic_reserve=900.0, scenario_reserves=np.array([900.0]))
    stored = replace(run, record=run.record.amended(method_version=1), segments={"block": at_book})
    loss = run.stochastic_reserve - 900

    assert seriatim.contributions(stored)["contribution"].sum() == pytest.approx(run.stochastic_reserve)
    shocks = {"doubled": seriatim.Shock("share", times=2)}
    assert seriatim.sensitivities(stored, shocks).table["change"][0] == pytest.approx(run.stochastic_reserve)
    steps = dict(seriatim.walk(stored, stored).table.select("step", "amount").rows())
    assert [steps["method"], steps["exits"], steps["recorded method"]] == pytest.approx([loss, 0, -loss])
