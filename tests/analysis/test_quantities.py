"""Sums of named quantities, against closed forms and against the run's own totals."""

from dataclasses import replace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import seriatim
from seriatim import InputError
from seriatim.products import variable_annuity
from seriatim_kernels.ir.quantities import kinds_of
from seriatim_kernels.ir.record import record
from support import flat_table, one_plan, scenario_frame

BY = ["segment", (pl.col("issue_age") > 55).alias("is_old")]
NAMES = ["death_benefits", "policies", "account", "account_at_end", "guarantee_claims"]


def test_guarantee_claims_and_rider_fees_by_hand():
    """Accounts of 600 pay a fee of 1 a month, and guarantee 1,000 on death and at maturity."""
    rider = {"to_age": 0, "fee": 0.012}
    rows = [{"policy_count": 3, "quota_share": 0.0}, {"policy_count": 4, "quota_share": 0.5}]
    plan = {"account_value": 600, "gmab": True, "ratchet": rider, "term_years": 1}
    valuation = one_plan("variable_annuity", rows, plan, mortality_tables={"table": flat_table(0.12)})
    run = seriatim.value(valuation.replace(scenarios=scenario_frame(12, ust_1y=0, us=0)))
    names = ["guarantee_claims", "gmab_claims", "rider_fees", "quota_share_claims"]
    found = seriatim.cashflows(run, names, averages="mortality_rate")
    alive = [5 * 0.88 ** (month / 12) for month in range(12)]
    on_death = [(alive[month] - alive[month + 1]) * (401 + month) for month in range(11)]
    assert found["guarantee_claims"].to_list() == pytest.approx([*on_death, alive[11] * 411])
    assert found["gmab_claims"].to_list() == pytest.approx([0] * 11 + [alive[11] * 411])
    assert found["rider_fees"].to_list() == pytest.approx([*alive[:11], 0])
    assert found["quota_share_claims"][-1] == pytest.approx(0.4 * alive[11] * 1000)
    assert found["average_mortality_rate"].to_list() == pytest.approx([0.12] * 11 + [None])


@pytest.fixture(scope="module")
def by_age(run):
    return seriatim.cashflows(run, NAMES, BY, averages="lapse_rate")


def test_the_groups_add_up_to_the_runs_own_totals(run, by_age):
    keys = ["segment", "scenario", "month"]
    summed = by_age.group_by(keys).agg(
        pl.sum("death_benefits", "policies"), separate_account=pl.sum("account")
    )
    expected = run.cashflows.select(summed.columns)
    assert_frame_equal(summed.join(expected, keys, "semi").sort(keys), expected.sort(keys), rel_tol=1e-12)


def test_years_means_and_chosen_scenarios_follow_from_the_months(run, by_age):
    chosen = seriatim.cashflows(run, NAMES, BY, [7, 3], averages="lapse_rate")
    assert_frame_equal(
        chosen, by_age.filter(pl.col("scenario").is_in([3, 7])), check_row_order=False, check_exact=True
    )
    keys = by_age.columns[:2]
    years = by_age.group_by(*keys, "scenario", year=pl.col("month") // 12 + 1).agg(
        pl.sum("death_benefits"),
        pl.first("policies", "account"),
        pl.col("account_at_end").filter(pl.col("month") % 12 == 11).sum(),
        pl.sum("guarantee_claims"),
    )
    expected = years.group_by(*keys, "year").agg(pl.mean(*NAMES)).sort(*keys, "year")
    found = seriatim.cashflows(run, NAMES, BY, "mean", averages="lapse_rate", period="year")
    assert_frame_equal(found.drop("average_lapse_rate"), expected, rel_tol=1e-12)
    assert len(seriatim.quantities_chart(found).to_dict()["concat"]) == 6


def test_the_sums_are_the_same_bits_when_groups_are_cut_into_chunks(run, monkeypatch):
    whole = seriatim.cashflows(run, NAMES, "plan", "mean", averages="lapse_rate", period="year")
    monkeypatch.setattr("seriatim.projection.chunks.MOST_ROWS", 4)
    monkeypatch.setattr("seriatim.projection.chunks.MOST_LIGHT_ROWS", 4)
    assert whole.equals(seriatim.cashflows(run, NAMES, "plan", "mean", averages="lapse_rate", period="year"))


def test_a_users_amounts_are_told_from_rates_by_their_units():
    class Own(variable_annuity.state):
        fee: float
        moneyness: float
        crowding: float

    def measure(policy, month, state):
        state.fee = min(state.account * 0.01, 50) if state.account < 1e5 else 5
        state.moneyness = state.guarantee / (state.account + state.fee)
        state.crowding = state.policies * state.policies

    kinds = kinds_of(
        record(replace(variable_annuity, state=Own, monthly=[*variable_annuity.monthly, measure]))[0]
    )
    names = "fee", "moneyness", "crowding", "deaths", "account_mid_month"
    assert [kinds[name] for name in names] == ["amount", "rate", "neither", "total", "amount"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": "lapse_rate"}, r'averages=\["lapse_rate"\]'),
        ({"names": "guarantee_claim"}, "did you mean guarantee_claims"),
        ({}, "Name some quantities"),
        ({"names": "deaths", "scenarios": [31]}, "run from 1 to 30"),
        ({"names": "deaths", "by": "policy_id"}, 'scenarios="mean"'),
    ],
)
def test_a_mistake_is_refused_before_anything_is_projected(
    run, arguments, message, no_projecting, monkeypatch
):
    monkeypatch.setattr("seriatim.analysis.quantities.MOST_VALUES", 10_000)
    with pytest.raises(InputError, match=message):
        seriatim.cashflows(run, **arguments)
