"""Shocks to tables, whole numbers and costs, and sensitivities by group, level and statutory part."""

import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import seriatim
from analysis.test_trace_assets import CLAIMS, PORTFOLIO, SOLD, YIELDS
from filed.blocks import owing
from filed.test_statutory import with_carried
from reserves import test_hedging
from reserves.test_naic_tables import table
from seriatim import InputError, RunError, Shock, age_table, number
from seriatim.analysis.shocks import Case
from seriatim.projection.passes import Pass
from seriatim.runtime.worker import MemoryUse
from support import one_plan, scenario_frame


def shocked(run, *shocks, **options):
    return seriatim.sensitivities(run, {str(at): shock for at, shock in enumerate(shocks)}, **options)


def agree(run, *pairs):
    """Each shock gives the reserve of the valuation that is paired with it."""
    shocks, valuations = zip(*pairs, strict=True)
    found = shocked(run, *shocks).table
    expected = [seriatim.value(each).filed.headline for each in valuations]
    assert found["reserve"].to_list() == pytest.approx(expected, rel=1e-10)
    assert found["change"].abs().min() > 1e-6


def test_whole_numbers_move_the_horizon_and_only_takes_a_segment(run, block, with_plans):
    older = block.replace(inforce=block.inforce.with_columns(pl.col("issue_age") + 2))
    agree(
        run,
        (Shock("term_years", plus=-2, only="Variable_Annuity"), with_plans(block, A={"term_years": 6})),
        (
            [Shock("lapse_rate", plus=0.01, only="term"), Shock("issue_age", plus=2)],
            with_plans(older, T={"lapse_rate": [0.11, 0.09, 0.07, 0.05]}).replace(
                inforce=older.inforce.with_columns(pl.col("lapse_rate").replace(0.9, 0.91))
            ),
        ),
    )
    for shock, message in [
        (Shock("term_years", plus=2), "the run kept only"),
        (Shock("term_years", to=1), "the term ended"),
        (Shock("issue_age", plus=0.5), "is a whole number"),
    ]:
        with pytest.raises(InputError, match=message):
            shocked(run, shock)
    with pytest.raises(InputError, match="has no derivative"):
        seriatim.greeks(run, "issue_age")


class Tabled(seriatim.InsuredPolicy):
    cost: seriatim.AgeTable = age_table("a month", high=100)
    charge: seriatim.AgeTable = age_table("a month", same_as="cost", high=100)
    fee: float = number("a month", by_policy_year=True)
    refund: float = number("a month", by_policy_year=True, same_as="fee")


def pay(policy, month, state):
    state.expenses = state.policies * (10 * month.at_age(policy.cost) + 1000 * policy.refund)
    state.premiums = state.policies * (month.at_age(policy.charge) + 100 * policy.fee)


def test_an_age_table_moves_for_the_input_and_plans_that_are_named_and_no_others(tmp_path):
    (tmp_path / "own.csv").write_text("attained_age,cost\n0+,3\n")
    product = seriatim.Product(name="tabled", standard="pv", policy=Tabled, monthly=[pay])
    keys = {"lapse_rate": None, "premium": None, "term_years": 1, "fee": [1, 2], "cost": "named"}
    rows = [
        {"plan": "plan", "segment": "a"},
        {"plan": "own", "segment": "a"},
        {"plan": "own", "segment": "b"},
    ]
    valuation = one_plan(
        product, rows, keys, age_tables={"named": pl.DataFrame({"age": range(121), "rate": 2.0})}
    )
    own = valuation.plans["plan"] | {"cost": {"file": str(tmp_path / "own.csv"), "by": ["attained_age"]}}
    run = seriatim.value(valuation.replace(plans=valuation.plans | {"own": own}))
    shocks = [Shock("cost", times=2), Shock("cost", plus=1, only="plan"), Shock("charge", times=2)]
    shocks += [Shock("fee", times=2), Shock("refund", times=2)]
    assert (shocked(run, *shocks).table["change"] / 11).to_list() == pytest.approx([80, 10, -8, -300, 3000])
    assert seriatim.greeks(run, "cost")["derivative"].item() == pytest.approx(11 * 80)
    with pytest.raises(InputError, match="Name plans in only"):
        shocked(run, Shock("cost", times=2, only="b"))


def test_the_costs_of_bonds_and_hedges():
    def with_bonds(**costs):
        return owing(CLAIMS, YIELDS, {"bonds": SOLD | costs})

    agree(
        run := seriatim.value(with_bonds()),
        (Shock("bonds.default_cost", times=2), with_bonds(default_cost=0.004)),
        (Shock("bonds.investment_expense", plus=0.002), with_bonds(investment_expense=0.003)),
    )
    slope = shocked(run, Shock("bonds.default_cost", times=1.001)).table["change"].item() * 1000
    assert seriatim.greeks(run, "bonds.default_cost")["derivative"].item() == pytest.approx(slope, rel=1e-3)

    def hedged(**terms):
        terms = {"index": "us", "trading_cost": 0.001, "error_factor": 0.2} | terms
        return test_hedging.block(terms, test_hedging.lognormal(4, drift=0))

    both = [Shock("hedging.trading_cost", times=3), Shock("hedging.error_factor", to=0.5)]
    agree(run := seriatim.value(hedged()), (both, hedged(trading_cost=0.003, error_factor=0.5)))
    with pytest.raises(InputError, match="a sensitivity gives its derivative"):
        seriatim.greeks(run, "hedging.error_factor")
    with pytest.raises(InputError, match="reaches nothing"):
        shocked(run, Shock("bonds.default_cost", times=2))


def test_prescribed_default_costs_move_as_the_naics_table_would():
    """Spreads are at their long-term level, and the portfolio's is low, so only the baseline is charged."""

    def with_costs(rule):
        spreads = table(lambda rating, life: 30 * rating)
        tables = {"default_costs": table(rule), "current_spreads": spreads, "long_term_spreads": spreads}
        portfolio = PORTFOLIO.with_columns(pbr_rating=pl.lit("6"), option_adjusted_spread=0.005)
        bonds = {"ladder": [{"years": 5, "share": 1, "pbr_rating": 9}], "investment_expense": 0.001}
        return owing(CLAIMS, YIELDS, {"bonds": bonds | {"portfolio": portfolio}}, naic_tables=tables)

    agree(
        seriatim.value(with_costs(lambda rating, life: 3 * rating)),
        (Shock("bonds.default_cost", times=2), with_costs(lambda rating, life: 6 * rating)),
        (Shock("bonds.default_cost", plus=0.001), with_costs(lambda rating, life: 3 * rating + 10)),
        (Shock("bonds.default_cost", to=0.004), with_costs(lambda rating, life: 40)),
    )


def test_the_workers_read_the_rows_that_they_shock_and_check_their_hash(block, tmp_path):
    block.inforce.write_parquet(path := tmp_path / "inforce.parquet")
    run = seriatim.value(block.replace(inforce=path))
    sources = Case.of(run, [Shock("lapse_rate", to=0.5)], run.record.extracts).sources
    job = pickle.loads(pickle.dumps(Pass("shock", len, sources, None, memory=MemoryUse(0, 0, 1, 0))))
    (chunk, sent), _ = job.payload(run.manifest.chunks[0])
    assert not sent
    assert job.read(chunk, sent)["lapse_rate"][0] == 0.5
    with pytest.raises(RunError, match="has changed"):
        job.read(replace(chunk, input_hash="of other rows"), sent)


def test_groups_at_a_level_are_the_change_in_contributions(run, block, with_plans):
    found = shocked(run, Shock("maintenance_expense", times=2, only="A"), by="plan", level=0.9)
    after = seriatim.value(with_plans(block, A={"maintenance_expense": 120}))
    assert found.table["change"].item() == pytest.approx(after.cte(0.9) - run.cte(0.9))
    assert found.by_group["change"].sum() == pytest.approx(found.table["change"].item(), abs=0.02)
    old, new = (seriatim.contributions(each, "plan", 0.9)["contribution"] for each in (run, after))
    assert found.by_group["change"].to_list() == pytest.approx((new - old).to_list())
    assert "CTE90" in found.title


def test_the_change_before_the_cash_value_floor():
    """A cash value of 100 hides claims of 30, even when they double."""
    claims = 0 * CLAIMS + [[30, *[0] * 36]]
    run = seriatim.value(
        owing(claims, {"ust_1y": 0}, {"standard": "vm21"}, [{"cash": 100.0, "issue_date": "2026-12-01"}])
    )
    found = shocked(run, Shock("share", times=2)).table
    assert found.select("change", "unfloored_change").row(0) == pytest.approx((0, 30))


def test_a_statutory_run_explains_the_statutory_reserve(with_plans):
    block = with_carried()
    run = seriatim.value(block)
    fixed = {
        name: np.pad(path.T, ((0, 0), (0, 151 - len(path))), "edge")
        for name, path in run.record.deterministic_scenarios.series.items()
    }
    lower = [
        each.with_columns(pl.col("ust_1y") - 0.005)
        for each in (block.scenarios.path, scenario_frame(150, **fixed))
    ]
    cases = [
        (
            Shock("mortality_multiplier", to=10, only="life"),
            with_plans(block, life={"mortality_multiplier": 10}),
        ),
        (Shock("yields", plus=-0.005), block.replace(scenarios=lower[0], deterministic_scenarios=lower[1])),
    ]
    found = shocked(run, *(shock for shock, _ in cases), Shock("cte_level", to=0.9))
    assert found.table["change"][2] == pytest.approx(run.cte(0.9) - run.cte())
    for at, (_, valuation) in enumerate(cases):
        again, row = seriatim.value(valuation), found.table.row(at, named=True)
        assert row["reserve"] == pytest.approx(again.statutory_reserve, rel=1e-10)
        assert row["stochastic_change"] == pytest.approx(again.stochastic_reserve - run.stochastic_reserve)
        governing = dict(found.by_segment.filter(shock=str(at)).select("segment", "governing").rows())
        assert governing == {name: each.governing for name, each in again.filed.segments.items()}
    assert found.table["governing"][0] in ("stochastic", "deterministic")
    assert any("governs variable_life changes from net premium" in note for note in found.notes)
