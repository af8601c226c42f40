import polars as pl
import pytest

import seriatim
from seriatim import InputError, Shock
from support import one_plan, random_scenarios


def reserves(run, *shocks):
    named = {str(position): shock for position, shock in enumerate(shocks)}
    return seriatim.sensitivities(run, named, progress=False).table["reserve"].to_list()


def valued(*valuations):
    return pytest.approx(
        [seriatim.value(v, progress=False).stochastic_reserve for v in valuations], rel=1e-12
    )


def test_each_shock_is_the_valuation_edited_by_hand(run, block, with_plans):
    def with_column(valuation, column):
        return valuation.replace(inforce=block.inforce.with_columns(column))

    lapse, heavier = pl.col("lapse_rate"), {"mortality_multiplier": 1.1}
    more_lapses = with_plans(block, T={"lapse_rate": [0.15, 0.12, 0.09, 0.06]}, A={"lapse_rate": 0.075})
    lower_yields = block.scenarios.path.with_columns(pl.col("ust_1y") - 0.01)
    before = seriatim.trace(run, "001", 1)
    assert reserves(
        run,
        Shock("mortality_multiplier", times=1.1),
        Shock("lapse_rate", times=1.5),
        Shock("lapse_rate", to=0.2, only="t"),
        Shock("equity", times=0.8, funds={"intl": 0.5}),
        [Shock("yields", plus=-0.01), Shock("mortality_multiplier", plus=0.1, only=["A"])],
        Shock("lapse_rate", times=1),
    ) == valued(
        with_plans(block, T=heavier, A=heavier),
        with_column(more_lapses, (lapse * 150).clip(0, 100)).replace(percent_columns=["lapse_rate"]),
        with_column(with_plans(block, T={"lapse_rate": 0.2}), lapse.replace(0.9, None)),
        with_column(block, pl.col("account_value") * pl.when(fund="us").then(0.8).otherwise(0.9)),
        with_plans(block, A=heavier).replace(scenarios=lower_yields),
        block,
    )
    assert seriatim.trace(run, "001", 1).equals(before)
    assert run.with_assets().digest == run.digest


def test_a_shock_reaches_a_file_and_a_users_own_input_and_series(tmp_path):
    class Rider(seriatim.InsuredPolicy):
        cost: float = seriatim.number("a month", by_policy_year=True)
        unused: float = seriatim.number("never read", default=1)

    def pay(policy, month, state):
        state.expenses = state.policies * policy.cost * (1 + month.series("ust_1y"))

    (tmp_path / "cost.csv").write_text("policy_year,cost\n1,10\n2,20\n")
    product = seriatim.Product(name="rider", standard="pv", policy=Rider, monthly=[pay])
    plan = {"lapse_rate": None, "premium": None, "cost": {"file": str(tmp_path / "cost.csv")}}
    run = seriatim.value(one_plan(product, plan=plan), progress=False)
    at_two_percent = sum((10 if t < 11 else 20) * 1.02 / 1.01 ** (t / 6) for t in range(59))
    assert reserves(run, Shock("cost", times=2), Shock("yields", plus=0.02)) == pytest.approx(
        [2 * (11 * 10 + 48 * 20), at_two_percent]
    )
    with pytest.raises(InputError, match="No product of this run reads"):
        reserves(run, Shock("unused", times=2))


def test_assets_yields_and_the_level_project_nothing(run, block, no_projecting):
    wider = block.replace(segments={"variable_annuity": {"spread": 0.007, "borrowing_spread": 0.02}})
    higher = block.replace(scenarios=block.scenarios.path.with_columns(pl.col("ust_1y") + 0.01))
    *found, cte90 = reserves(
        run,
        Shock("spread", plus=0.002, only="variable_annuity"),
        Shock("yields", plus=0.01),
        Shock("cte_level", to=0.9),
    )
    assert found == valued(wider, higher)
    worst = run.scenario_reserves.group_by("segment").agg(pl.col("reserve").top_k(3).mean())
    assert cte90 == pytest.approx(worst["reserve"].sum())


def test_a_segment_that_is_shocked_away_has_no_reserve(run):
    left = run.segments["variable_annuity"].stochastic_reserve
    assert reserves(run, Shock("policy_count", times=0, only="T")) == [left]


def test_the_general_account_change_leaves_out_the_fall_in_accounts(run):
    table = seriatim.sensitivities(run, {"Crash": Shock("equity", times=0.8)}, progress=False).table
    assert (table["general_account_change"] - table["change"]).item() == pytest.approx(0.2 * 6 * 9e4)


@pytest.mark.parametrize(
    ("shock", "message"),
    [
        (Shock("lapse_rte", times=0.8), "did you mean lapse_rate"),
        (Shock("mortality", times=1.1), "did you mean mortality_multiplier"),
        (Shock("coi_multiplier", times=1.1), "No product of this run reads"),
        (Shock("commission_rate", times=1.1), "reaches nothing"),
        (Shock("account_fee", times=1.1, only="T"), "reaches nothing"),
        (Shock("equity", times=0.8, only="T"), "reaches nothing"),
        (Shock("spread", times=2, only="term"), "reaches nothing"),
        (Shock("lapse_rate", times=0.8, only="B"), "no plan B"),
        (Shock("lapse_rate", to=5), "write 5% as 0.05"),
        (Shock("yields", plus=-100), "plus=-0.01"),
        (Shock("cte_level", to=90), "0.7 for CTE70"),
        (Shock("equity", times=0.8, funds={"usa": 1}), "did you mean us"),
        (Shock("premium", plus=10), "policy 001's premium_mode is required"),
        (0.8, "not a Shock"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_projected(run, shock, message, no_projecting):
    with pytest.raises(InputError, match=message):
        reserves(run, Shock("lapse_rate", times=0.8), shock)


@pytest.mark.parametrize("amounts", [{}, {"times": 110}, {"times": 1.1, "plus": 1}, {"plus": "1%"}])
def test_a_shock_takes_one_plausible_number(amounts):
    with pytest.raises(InputError):
        Shock("lapse_rate", **amounts)


def test_an_unknown_fund_is_not_guessed_at():
    scenarios = random_scenarios(3, 72).rename({"us": "growth"})
    run = seriatim.value(one_plan("variable_annuity", plan={"fund": "growth"}, scenarios=scenarios))
    with pytest.raises(InputError, match=r"funds=\{'growth': 1\}"):
        reserves(run, Shock("equity", times=0.8))
    assert reserves(run, Shock("equity", times=0.8, funds={"Growth": 1})) == pytest.approx([800])


def test_a_worker_too_small_for_the_rows_is_given_none(run, monkeypatch):
    monkeypatch.setattr("seriatim.projection.chunks.ROW_BYTES", 10**15)
    with pytest.raises(InputError, match="needs a worker with"):
        seriatim.sensitivities(run, {"Lapse": Shock("lapse_rate", times=0.8)}, patience=1, progress=False)
