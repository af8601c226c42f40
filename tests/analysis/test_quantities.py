"""Sums of named quantities, against closed forms and against the run's own totals."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import seriatim
from seriatim import InputError
from seriatim.products import variable_annuity
from seriatim_kernels.ir.quantities import kinds_of
from seriatim_kernels.ir.record import record
from support import flat_table, one_plan

BY = ["segment", (pl.col("issue_age") > 55).alias("is_old")]
NAMES = ["death_benefits", "policies", "account", "account_at_end", "guarantee_claims"]


class Own(variable_annuity.state):
    bonus: float
    moneyness: float
    crowding: float


def pay_more(policy, month, state):
    state.death_benefits = state.deaths * (policy.face_amount + 100)


def reward_survivors(policy, month, state):
    state.bonus = min(state.account * 0.01, 2) if state.account < 1e5 else 5
    state.commissions += state.policies * state.bonus
    state.moneyness = state.guarantee / (state.account + state.bonus)
    state.crowding = state.policies * state.policies


def pay_and_close(policy, month, state):
    state.maturity_benefits = state.policies * policy.face_amount
    state.account = 0


OWN = variable_annuity.replace(
    "pay_death_benefit", with_=[pay_more, reward_survivors], state=Own, maturity=[pay_and_close]
)


def test_claims_fees_and_a_users_own_amount_by_hand():
    """Accounts of 600 pay a fee of 1 a month, and guarantee 1,100 on death and 1,000 at maturity."""
    rows = [{"policy_count": 3, "quota_share": 0.0}, {"policy_count": 4, "quota_share": 0.5}]
    plan = {"account_value": 600, "ratchet": {"to_age": 0, "fee": 0.012}, "term_years": 1}
    run = seriatim.value(one_plan(OWN, rows, plan, mortality_tables={"table": flat_table(0.12)}))
    names = ["guarantee_claims", "gmab_claims", "rider_fees", "bonus", "commissions", "quota_share_claims"]
    found = seriatim.cashflows(run, names, averages="mortality_rate")
    alive = [5 * 0.88 ** (month / 12) for month in range(12)]
    on_death = [(alive[month] - alive[month + 1]) * (501 + month) for month in range(11)]
    assert found["guarantee_claims"].to_list() == pytest.approx([*on_death, alive[11] * 411])
    assert found["gmab_claims"].to_list() == pytest.approx([0] * 11 + [alive[11] * 411])
    assert found["rider_fees"].to_list() == pytest.approx([*alive[:11], 0])
    for name in "bonus", "commissions":  # Only those who survive the month are paid.
        assert found[name].to_list() == pytest.approx([2 * each for each in alive[1:]] + [0])
    assert found["quota_share_claims"][-1] == pytest.approx(0.4 * alive[11] * 1000)
    assert found["average_mortality_rate"].to_list() == pytest.approx([0.12] * 11 + [None])


def test_a_users_amounts_are_told_from_rates_by_their_units():
    kinds = kinds_of(record(OWN)[0])
    names = "bonus", "moneyness", "crowding", "deaths", "account_mid_month"
    assert [kinds[name] for name in names] == ["amount", "rate", "neither", "total", "amount"]


def test_counting_claims_neither_takes_a_users_names_nor_adds_a_maturity():
    class Counting(variable_annuity.state):
        gmdb_claims: float
        guarantee_claims: float = seriatim.balance()

    def count(policy, month, state):
        state.gmdb_claims, state.guarantee_claims = 400, 7

    product = variable_annuity.replace("roll_up", with_=count, state=Counting)
    formulas, _ = record(product.replace("pay_maturity_benefit", with_=[]))
    left = [formulas.nodes[formulas.monthly.state[name]] for name in ("gmdb_claims", "guarantee_claims")]
    assert [node.constant for node in left] == [400, 7]
    assert formulas.maturity is None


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
    monkeypatch.setattr("seriatim.analysis.cashflows.MOST_VALUES", 10_000)
    with pytest.raises(InputError, match=message):
        seriatim.cashflows(run, **arguments)
