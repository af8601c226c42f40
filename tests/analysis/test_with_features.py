"""The analyses on blocks with several funds, riders, reinsurance and bonds."""

import polars as pl
import pytest

import seriatim
from seriatim import Shock
from support import one_plan, random_scenarios, small_demo


def valued(valuation):
    return seriatim.value(valuation, progress=False)


def shocked(run, shock):
    return seriatim.sensitivities(run, {"shock": shock}, progress=False).table["reserve"].item()


def test_equities_fall_in_each_fund_of_a_contract():
    def block(account, share, value):
        rows = [{"plan": "by_share"}, {"plan": "by_value"}]
        plan = {"gmab": True, "account_value": account, "ratchet": {"to_age": 80}}
        valuation = one_plan("variable_annuity", rows, plan, scenarios=random_scenarios(20, 72))
        by_share = valuation.plans["plan"] | {"fund_2": {"name": "intl", "share": share}}
        by_value = valuation.plans["plan"] | {"fund_2": {"name": "intl", "value": value}}
        return valuation.replace(plans={"by_share": by_share, "by_value": by_value})

    # 600 in us falls to 480, and 400 in intl, which is half in equities, to 360.
    after = shocked(valued(block(1000, 0.4, 400)), Shock("equity", times=0.8, funds={"intl": 0.5}))
    assert after == pytest.approx(valued(block(840, 360 / 840, 360)).stochastic_reserve, rel=1e-12)


@pytest.fixture(scope="module")
def with_bonds(block, with_plans):
    scenarios = block.scenarios.path.with_columns(
        ust_5y=pl.col("ust_1y") + 0.005, ust_7y=pl.col("ust_1y") + 0.01
    )

    def valuation(years=5, spread=0.01, ceded=0.3):
        ladder = [{"years": years, "share": 1.0, "spread": spread}]
        bonds = {"ladder": ladder, "default_cost": 0.001, "investment_expense": 0.001}
        segments = {"term": {"bonds": bonds, "pimr": 500.0, "borrowing_spread": 0.02}}
        return with_plans(block, T={"quota_share": ceded}).replace(scenarios=scenarios, segments=segments)

    return valuation


def test_bonds_and_reinsurance(with_bonds):
    run = valued(with_bonds())
    assert seriatim.run_checks(run).passed
    shares = seriatim.contributions(run, "plan", progress=False)
    assert shares["contribution"].sum() == pytest.approx(run.stochastic_reserve, rel=1e-10)
    assert seriatim.estimate(with_bonds()).estimated_reserve == pytest.approx(run.stochastic_reserve)
    for shock, edited in [
        (Shock("spread", plus=0.005, only="term"), with_bonds(spread=0.015)),
        (Shock("quota_share", to=0.5, only="T"), with_bonds(ceded=0.5)),
    ]:
        assert shocked(run, shock) == pytest.approx(valued(edited).stochastic_reserve, rel=1e-12)
    assert "change under rates" in str(seriatim.walk(run, valued(with_bonds(years=7)), progress=False))


def test_a_feature_that_is_added_or_dropped_is_an_assumption(run, block, with_plans):
    improved = with_plans(block, T={"improvement": {"scale": "scale", "table_year": 2020}})
    prior = valued(improved.replace(age_tables={"scale": {"0": 0.01}}))
    for runs in (prior, run), (str(run.record.folder), prior):
        steps = seriatim.walk(*runs, progress=False).table[1:-1]
        assert steps.filter(pl.col("amount") != 0)["step"].to_list() == ["assumptions"]


def test_every_plan_of_the_demo(tmp_path):
    demo = seriatim.Valuation.read(small_demo(tmp_path, scale=0.001, scenarios=10))
    run, inforce = valued(demo), pl.read_parquet(demo.inforce)
    shares = seriatim.contributions(run, progress=False)
    assert shares["contribution"].sum() == pytest.approx(run.stochastic_reserve, rel=1e-10)
    for policy in inforce.group_by("plan").first()["policy_id"]:
        assert seriatim.trace(run, policy, 1)["net_cashflow"].is_finite().all()
    later = inforce.filter(pl.int_range(pl.len()) % 5 > 0)
    steps = seriatim.walk(run, valued(demo.replace(inforce=later)), progress=False).table[1:-1]
    assert steps.filter(pl.col("amount") != 0)["step"].to_list() == ["exits"]
