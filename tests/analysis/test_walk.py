from datetime import date
from itertools import pairwise

import numpy as np
import polars as pl
import pytest

import seriatim
from reserves.test_other_assets import ASSETS, backed_by
from seriatim_kernels.products.features import life
from seriatim_kernels.products.term import term
from support import flat_table, one_plan, random_scenarios

STEPS = ["time", "exits", "equity markets", "continuing policies", "rates", "assumptions", "model", "assets"]
STEPS += ["new business"]


class TaxedPolicy(term.policy):
    levy: float = seriatim.number("per policy, a month")


def pay_levy(policy, month, state):
    state.expenses += state.policies * policy.levy


taxed_term = term.replace(life.pay_expenses, with_=[life.pay_expenses, pay_levy], policy=TaxedPolicy)


def valued(valuation, out=None):
    return seriatim.value(valuation, out, progress=False)


def moves(prior, current):
    """The steps that are not exactly 0."""
    amounts = dict(seriatim.walk(prior, current, progress=False).table.select("step", "amount").rows())
    assert amounts["prior reserve"] == prior.stochastic_reserve
    assert amounts["current reserve"] == current.stochastic_reserve
    change = current.stochastic_reserve - prior.stochastic_reserve
    assert sum(amounts[step] for step in STEPS) == pytest.approx(change, abs=1e-7)
    return [step for step in STEPS if amounts[step]]


def test_each_step_is_the_difference_of_two_valuations(run, block, with_plans, tmp_path):
    stayed = block.inforce.filter(~pl.col("policy_id").is_in(["002", "005", "011"]))
    grown = stayed.with_columns(pl.col("account_value") * 1.04).reverse()
    aged = grown.with_columns(pl.col("face_amount") * 1.01)
    sold = block.inforce[2:4].with_columns(policy_id="N" + pl.col("policy_id"), issue_date=date(2026, 12, 1))
    changes = [
        lambda v: v.replace(inforce=stayed),
        lambda v: v.replace(inforce=grown),
        lambda v: v.replace(inforce=aged),
        lambda v: v.replace(scenarios=random_scenarios(20, 120, seed=2)),
        lambda v: with_plans(v, A={"lapse_rate": 0.03}).replace(
            mortality_tables={"table": flat_table(0.012)}
        ),
        lambda v: with_plans(v, T={"product": taxed_term, "levy": 3}),
        lambda v: v.replace(segments={"term": {"spread": 0.01}}),
        lambda v: v.replace(inforce=pl.concat([sold, aged])),
    ]
    valuations = [block]
    for change in changes:
        valuations.append(change(valuations[-1]))
    reserves = [valued(each).stochastic_reserve for each in valuations[:-1]]
    reserves.append(valued(valuations[-1], tmp_path).stochastic_reserve)

    table = seriatim.walk(str(run.record.folder), tmp_path, progress=False).table
    assert table["step"].to_list() == ["prior reserve", *STEPS, "current reserve"]
    expected = [reserves[0], *(after - before for before, after in pairwise(reserves)), reserves[-1]]
    assert all(expected)
    expected.insert(1, 0)  # No time passes.
    assert table["amount"].to_list() == pytest.approx(expected, abs=1e-6)
    assert table["rows"].drop_nulls().to_list() == [12, -3, 2, 11]
    with pytest.raises(seriatim.InputError, match="Swap"):
        seriatim.walk(valued(block.replace(valuation_date=date(2027, 1, 31))), run)


def test_the_same_block_in_another_order_moves_nothing_and_projects_nothing(run, block, no_projecting):
    assert moves(run, valued(block.replace(inforce=block.inforce.reverse()))) == []


def test_an_assumption_that_moves_from_a_column_to_the_plan_is_an_assumption(block, with_plans):
    prior = block.replace(inforce=block.inforce.with_columns(mortality_multiplier=1.5))
    current = with_plans(block, T={"mortality_multiplier": 1.2})
    assert moves(valued(prior), valued(current)) == ["assumptions"]


def test_an_input_that_only_the_prior_model_had_is_part_of_the_model(run, block, with_plans):
    prior = with_plans(block, T={"product": taxed_term})
    assert moves(valued(prior.replace(inforce=block.inforce.with_columns(levy=2))), run) == ["model"]
    assert moves(valued(with_plans(prior, T={"levy": 2})), run) == ["model"]


def test_a_longer_term_needs_months_that_the_prior_run_did_not_keep(run, block, with_plans):
    longer = valued(block.replace(inforce=block.inforce.with_columns(term_years=10)))
    assert moves(run, longer) == ["continuing policies", "rates"]
    assert "held flat" in str(seriatim.walk(run, longer, progress=False))


def test_policies_that_move_to_a_new_plan_and_segment_leave_and_come_back(run, block):
    converted = block.inforce.with_columns(plan=pl.when(policy_id="002").then(pl.lit("U")).otherwise("plan"))
    plans = block.plans | {"U": block.plans["T"] | {"segment": "converted", "premium": 10}}
    current = valued(block.replace(inforce=converted, plans=plans))
    assert moves(run, current) == ["exits", "new business"]
    assert "1 rows that are in both" in str(seriatim.walk(run, current, progress=False))


def test_a_segment_that_is_regrouped_is_an_assumption(run, block, with_plans):
    assert moves(run, valued(with_plans(block, T={"segment": "life"}))) == []
    by_segment = seriatim.walk(run, valued(with_plans(block, T={"segment": "life"}))).by_segment
    moved = dict(by_segment.filter(step="assumptions").select("segment", "amount").rows())
    reserve = run.segments["term"].stochastic_reserve
    assert moved == {"life": reserve, "term": -reserve, "variable_annuity": 0}


def test_supplied_assets_change_with_the_scenarios_in_a_step_that_says_so():
    richer = ASSETS.with_columns(pl.col("cash_flow") * 1.25)  # The worse scenario repays 100 in place of 80.
    steps = seriatim.walk(valued(backed_by(ASSETS)), valued(backed_by(richer))).table[1:-1]
    moved = dict(steps.filter(pl.col("amount") != 0).select("step", "amount").rows())
    assert moved == {"rates and other assets": pytest.approx(-20)}


def test_blocks_with_nothing_in_common(run):
    other = valued(one_plan("factor", scenarios=np.array([1.0, 2.0])))
    assert moves(run, other) == ["exits", "new business"]


def test_a_projection_that_is_cut_short(block):
    prior = block.replace(projection_years=3)
    current = prior.replace(inforce=block.inforce[3:])
    assert moves(valued(prior), valued(current)) == ["exits"]
