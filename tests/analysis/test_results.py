import numpy as np
import polars as pl
import pytest

import seriatim
from support import flat_table, one_plan, scenario_frame


def test_the_interval_is_that_of_a_normal_tail():
    """For a standard normal, CTE70 is 1.159, and the variance of its estimate is 1.819 / n."""
    factors = np.random.default_rng(1).normal(size=20_000)
    rows = [{"segment": "one", "face_amount": 1.0}, {"segment": "two", "face_amount": 2.0}]
    run = seriatim.value(one_plan("factor", rows, scenarios=factors), progress=False)
    table = seriatim.cte_table(run, 0.7).table
    assert table["cte"].to_list() == pytest.approx([1.159, 2.318, 3.477], rel=0.03)
    # The segments move together, so their errors add.
    errors = np.array([1, 2, 3]) * (1.819 / 20_000) ** 0.5
    assert table["standard_error"].to_list() == pytest.approx(errors, rel=0.04)
    assert (table["high"] - table["low"]).to_list() == pytest.approx(3.92 * errors, rel=0.04)
    assert seriatim.tail_scenarios(run)["worst_year"].null_count() == 12_000


def test_a_tail_of_one_scenario_has_no_interval(run):
    assert seriatim.cte_table(run, 0.98).table["low"].null_count() == 3


def test_tail_scenarios_and_their_worst_year():
    """The guarantee matures in month 59, in the fifth year."""
    scenarios = scenario_frame(72, ust_1y=0, us=np.array([[0.01], [-0.02], [0.02], [-0.01], [0.03]]))
    run = seriatim.value(
        one_plan("variable_annuity", plan={"gmab": True, "account_value": 900}, scenarios=scenarios)
    )
    tail = seriatim.tail_scenarios(run)
    assert tail.select("scenario", "worst_year").rows() == [(2, 5), (4, 5)]
    assert tail["weight"].to_list() == pytest.approx([2 / 3, 1 / 3])
    assert tail["reserve"].to_list() == pytest.approx([1900 - 900 * 0.98**59, 1900 - 900 * 0.99**59])


@pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")
@pytest.mark.parametrize("level", [0.7, 0.9])
@pytest.mark.parametrize("assets", [None, 5_000.0])
def test_contributions_add_up(run, level, assets):
    run = run.with_assets(starting_assets=assets)
    shares = seriatim.contributions(run, "segment", level, progress=False)
    summed = dict(shares.group_by("segment").agg(pl.sum("contribution")).rows())
    assert summed == pytest.approx({name: tail.cte for name, tail in run.tails(level).items()}, rel=1e-10)


def test_a_contribution_is_what_a_little_more_of_the_policy_costs(run, block):
    shares = seriatim.contributions(run, progress=False)
    count = pl.when(pl.col("policy_id") == "003").then(1.00001).otherwise(1.0)
    more = seriatim.value(
        block.replace(inforce=block.inforce.with_columns(policy_count=count)), progress=False
    )
    marginal = (more.stochastic_reserve - run.stochastic_reserve) / 0.00001
    assert shares.filter(policy_id="003")["contribution"].item() == pytest.approx(marginal, rel=1e-5)


def test_groups_by_a_column_that_the_model_does_not_read_and_by_an_expression():
    rows = [
        {"face_amount": face, "Sales Region": region, "policy_count": count}
        for face, region, count in [(1e3, "north", 1), (2e3, "north", 1), (5e3, None, 2), (9e3, "west", 0)]
    ]
    valuation = one_plan(
        rows=rows, mortality_tables={"table": flat_table(0.1)}, keep_columns=["Sales Region"]
    )
    run, die = seriatim.value(valuation, chunk_rows=3, progress=False), 1 - 0.9 ** (59 / 12)
    shares = seriatim.contributions(run, "Sales Region", progress=False)
    assert shares["sales_region"].to_list() == ["north", "west", None]
    assert shares["contribution"].to_list() == pytest.approx([3e3 * die, 0, 1e4 * die])
    shares = seriatim.contributions(run, pl.col("face_amount") > 1500, progress=False)
    assert shares["contribution"].to_list() == pytest.approx([1e3 * die, 12e3 * die])
    with pytest.raises(seriatim.InputError, match="did you mean sales_region"):
        seriatim.contributions(run, "sales_regoin")


def test_a_chart_shows_any_cash_flow_of_a_run_with_detail(run, block):
    deaths = run.cashflows.filter(pl.col("month") < 12, segment="term", scenario=1)["death_benefits"].sum()
    band, *_ = seriatim.cashflow_chart(run, "death_benefits").to_dict()["datasets"].values()
    assert band[0]["high"] == pytest.approx(deaths)
    with pytest.raises(seriatim.InputError, match="did you mean death_benefits"):
        seriatim.cashflow_chart(run, "death_benefit")
    with pytest.raises(seriatim.InputError, match="detail=True"):
        seriatim.cashflow_chart(seriatim.value(block), "death_benefits")
