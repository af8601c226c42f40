"""Each feature against a figure worked out by hand. A December issue is in its month 1 at t = 0."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from products.tracing import traces
from seriatim.products import variable_annuity
from seriatim_kernels.ir.graph import needed
from seriatim_kernels.ir.operations import Varies
from seriatim_kernels.ir.record import record
from seriatim_kernels.ir.rows import layout_of
from seriatim_kernels.ir.simplify import without_idle_adjustments
from support import flat_table, one_plan, scenario_frame

NEW = {"issue_date": date(2027, 1, 1)}
FOR_LIFE = {"term_years": 999}


def traced(product, plan, row=None, **settings):
    return traces(one_plan(product, [row or {}], plan, new_business=True, **settings))["P1"]


@pytest.mark.parametrize(
    ("mode", "paid_to", "first_months"),
    [
        ("monthly", None, [10, 10, 10, 10]),
        ("monthly", date(2027, 1, 15), [10, 10, 10, 10]),
        ("monthly", date(2027, 1, 14), [10, 10, 10, 10]),
        ("monthly", date(2027, 3, 15), [0, 0, 10, 10]),
        ("monthly", date(2026, 11, 15), [30, 10, 10, 10]),
        ("monthly", date(2020, 1, 15), [40, 10, 10, 10]),
        ("quarterly", date(2026, 12, 15), [10, 0, 10, 0]),
        ("quarterly", date(2027, 6, 15), [0, 0, 0, 0]),
    ],
)
def test_premiums_are_collected_from_the_premiums_paid_to(mode, paid_to, first_months):
    row = {"issue_date": date(2025, 3, 15), "premiums_paid_to": paid_to}
    found = traced("term", {"premium": 10, "premium_mode": mode, "premium_expense": 0.02}, row)
    assert found["premiums"][:4].tolist() == first_months
    assert found["expenses"] == pytest.approx(0.02 * found["premiums"])


def renewing(rows, **post_level):
    """Two level years and three more, in which 1,000 of cover costs about 20 a year."""
    rule = {"level_years": 2, "shock_lapse": 0.6, "lapse_rate": 0, "deterioration": 2} | post_level
    return one_plan(
        rows=rows,
        plan={"premium": 11, "premium_mode": "annual", "post_level": rule},
        mortality_tables={"table": flat_table(0.01)},
        age_tables={"dear": {42: 30}, "cheap": {42: 15}},
    )


@pytest.mark.parametrize(("rates", "overdue"), [({42: 24, 43: 36}, 2 + 2 + 3), ({43: 36}, 3 + 3 + 3)])
def test_premiums_overdue_across_an_anniversary_are_at_their_own_years_rate(rates, overdue):
    row = {
        "issue_date": date(2023, 12, 15),
        "premiums_paid_to": date(2026, 10, 15),
        "premium_mode": "monthly",
    }
    valuation = renewing([row], premium_rates="rising", keep_profit=True).replace(
        age_tables={"rising": rates}
    )
    assert traces(valuation)["P1"]["premiums"][0] == pytest.approx(overdue + 3)


def test_a_post_level_profit_is_removed_and_a_loss_is_kept_policy_by_policy():
    issues = {"level": date(2026, 1, 1), "ending": date(2025, 1, 1), "renewed": date(2024, 6, 1)}
    rows = [
        {"policy_id": f"{when} {rates}", "issue_date": issue, "post_level_premium_rates": rates}
        for when, issue in issues.items()
        for rates in ("dear", "cheap")
    ]
    found, kept = traces(renewing(rows)), traces(renewing(rows, keep_profit=True))
    assert found["level cheap"]["premiums"][[0, 12, 24]] == pytest.approx(
        [11, 0.99 * 0.4 * 15, 0.99 * 0.4 * 0.98 * 15]
    )
    assert kept["ending dear"]["premiums"][0] == pytest.approx(0.4 * 30)
    assert (
        found["level dear"]["net_cashflow"][:12].tolist() == kept["level dear"]["net_cashflow"][:12].tolist()
    )
    for when, months_left in {"level": 12, "ending": 0, "renewed": 0}.items():
        assert kept[f"{when} dear"]["net_cashflow"][months_left:].sum() > 0
        assert not found[f"{when} dear"]["net_cashflow"][months_left:].any()
        assert (
            found[f"{when} cheap"]["net_cashflow"].tolist() == kept[f"{when} cheap"]["net_cashflow"].tolist()
        )

    run, chunked = (seriatim.value(renewing(rows), chunk_rows=size) for size in (6, 1))
    assert run.digest == chunked.digest
    by_policy = [seriatim.trace(run, name, 1)["net_cashflow"].sum() for name in found]
    assert by_policy == pytest.approx([trace["net_cashflow"].sum() for trace in found.values()])
    assert run.cashflows["net_cashflow"].sum() == pytest.approx(sum(by_policy))


def test_improvement_and_the_industry_margin_move_the_published_rate():
    def rates(**improvement):
        plan = {
            "improvement": {"scale": "g2_{sex}", "table_year": 2012} | improvement,
            "mortality_margin": {"table": "vm20_industry"},
        }
        tables = {
            "mortality_tables": {"table": "soa:2581"},
            "age_tables": {"g2_m": "soa:2583", "none": {0: 0}},
        }
        return traced("term", plan, NEW | {"issue_age": 65, "sex": "M"}, **tables)["mortality_rate"]

    # The 2012 IAM Basic at 65, G2's 1.5% for each year from 2012 to 2027, and VM-20's 17.4%.
    assert rates()[0] == pytest.approx(0.009007 * 0.985**15 * 1.174)
    assert rates(future_scale="none")[0] == pytest.approx(0.009007 * 0.985**14.5 * 1.174)
    assert rates(future_years=2)[48] / rates()[48] == pytest.approx(0.985**-2.5)


@pytest.mark.parametrize("share", [0.3, 1])
def test_a_quota_share_splits_every_total_and_leaves_the_control_totals(share):
    def valued(share):
        rows = [{"quota_share": share}, {"quota_share": 0.0}]
        plan = {"account_fee": 0.02, "maintenance_expense": 30, "surrender_charge": 0.1}
        return seriatim.value(one_plan("variable_annuity", rows, plan))

    gross, net = valued(0.0), valued(float(share))
    ceded = {"ceded_amount": 1000 * share}
    assert net.manifest.control_totals["plan"] == gross.manifest.control_totals["plan"] | ceded
    assert len(gross.record.totals) == 3
    for (segment, measure), whole in gross.record.totals.items():
        assert net.record.totals_by_basis["ceded"][segment, measure].floats() == pytest.approx(
            whole.floats() * share / 2
        )
        assert net.record.totals[segment, measure].floats() == pytest.approx(whole.floats() * (1 - share / 2))
    assert seriatim.trace(net, "P1", 1)["separate_account"][0] == pytest.approx(1000 * (1 - share))


def test_funds_drift_apart_unless_they_are_rebalanced():
    scenarios = scenario_frame(120, ust_1y=0, us=0.01, intl=-0.02, bonds=0.0)
    plan = {"fund_2": {"name": "intl"}, "fund_3": {"name": "bonds", "share": 0.1}}

    def account(**more):
        return traced("variable_annuity", plan | more, {"fund_2_value": 300.0}, scenarios=scenarios)[
            "account_at_end"
        ]

    def grown(months):
        return 0.6 * 1.01**months + 0.3 * 0.98**months + 0.1

    assert account()[:59] == pytest.approx(1000 * grown(np.arange(1, 60)))
    assert account(rebalancing={"months": 12})[34] == pytest.approx(1000 * grown(11) * grown(12) ** 2)


RIDERS = FOR_LIFE | {
    "partial_withdrawals": {"rate": 0},
    "ratchet": {"to_age": 42},
    "rollup": {"to_age": 43, "rate": 0.05},
    "glwb": {"start_age": 150, "withdrawal_rates": "income"},
}


def with_riders(returns, q=0, **changes):
    return traced(
        "variable_annuity",
        RIDERS | {name: RIDERS[name] | keys for name, keys in changes.items()},
        NEW | {"account_value": 0, "premium": 1000, "premium_mode": "single"},
        scenarios=scenario_frame(300, ust_1y=0, us=returns),
        mortality_tables={"table": flat_table(q, range(61))},
        close_tables=["table"],
        age_tables={"income": {40: 0.1, 42: 0.2}},
    )


def test_the_death_benefit_is_the_greatest_of_ratchet_roll_up_and_account():
    returns = np.zeros(301)
    returns[[5, 17, 29, 41]] = [0.12, -0.5, 1.5, -0.9]
    found = with_riders(returns, q=0.01)
    benefit = found["death_benefits"] / found["deaths"]
    # The account is 1,120 at 41, 560 at 42, and 1,400 at 43, when it is too late to ratchet.
    assert benefit[[2, 20, 27, 38, 60]] == pytest.approx(
        [1000 * 1.05 ** (2 / 12), 1120, 1120, 1400, 1000 * 1.05**3]
    )


def test_partial_withdrawals_take_the_guarantees_down_in_proportion():
    found = with_riders(0.01, partial_withdrawals={"rate": 0.1})
    assert found["surrender_benefits"][0] == pytest.approx(1000 * (1 - 0.9 ** (1 / 12)))
    bases = [found[f"{name}_at_end"][11] for name in ("guarantee", "glwb_base", "rollup_base")]
    assert bases == pytest.approx([900, 900, 945])


def test_lifetime_withdrawals_go_on_after_the_account_is_spent():
    found = with_riders(0, glwb={"start_age": 41, "mode": "annual", "bonus": 0.2, "fee": 0.01})
    # A year's bonus makes the base 1,200, and the rate at 41 stays. Fees are 10, and then 12 a year.
    assert found["surrender_benefits"][12:120:12] == pytest.approx([120] * 7 + [990 - 7 * 132, 0])
    assert found["maturity_benefits"][96::12] == pytest.approx([54] + [120] * 12)
    assert found["net_cashflow"][:96].sum() == pytest.approx(10 + 7 * 12)


@pytest.mark.parametrize(
    ("age", "factor"), [(30, 2.5), (41, 2.43), (57, 1.42), (73, 1.09), (85, 1.05), (97, 1)]
)
def test_the_corridor_follows_section_7702(age, factor):
    plan, row = {"coi_multiplier": 1, "corridor": {}}, {"issue_age": age, "face_amount": 1.0}
    found = traced("variable_life", plan, row, mortality_tables={"table": flat_table(0.01)})
    assert found["death_benefits"][0] / found["deaths"][0] == pytest.approx(
        factor * found["account_mid_month"][0]
    )
    assert found["charges"][0] == pytest.approx(1000 * (factor - 1) * (1 - 0.99 ** (1 / 12)))


UNIVERSAL = {"account_value": 1000, "coi_multiplier": 1, "credited_rate": 0.04, "guaranteed_rate": 0.02}


def test_the_credited_rate_follows_the_plans_yield_on_anniversaries_above_its_floor():
    ust_7y = np.repeat([0.5, 0.08, 0.0, -0.01, 0.06], [11, 12, 12, 12, 74])
    plan = UNIVERSAL | {"crediting": {"reference_yield": "ust_7y", "spread": -0.01, "speed": 0.5}}
    found = traced("universal_life", plan, scenarios=scenario_frame(120, ust_1y=0, ust_7y=ust_7y))
    first = (0.04 + 1.04**2 - 1.01) / 2
    rates = [0.04, first, (first - 0.01) / 2, 0.02, (0.02 + 1.03**2 - 1.01) / 2]
    assert found["credited_rate_at_end"][[10, 11, 23, 35, 47]] == pytest.approx(rates)
    assert found["account_at_end"][22] == pytest.approx(1000 * 1.04 ** (11 / 12) * (1 + first))


@pytest.mark.parametrize(("shadow", "months"), [(None, 4), ({}, 10), ({"account": 5000, "to_age": 42}, 24)])
def test_an_exhausted_policy_lapses_unless_its_shadow_account_holds(shadow, months):
    plan = UNIVERSAL | {"credited_rate": 0, "guaranteed_rate": 0, "policy_charge": 300}
    terms = {"account": 950, "interest": 0, "coi_multiplier": 1, "policy_charge": 100, "lapse_rate": 0}
    found = traced("universal_life", plan | {"shadow": None if shadow is None else terms | shadow})
    assert found["policies"].sum() == months


def test_a_general_account_counts_in_the_control_totals_and_the_cash_value():
    plan = {
        "account_value": 800,
        "credited_rate": 0,
        "guaranteed_rate": 0,
        "surrender_charge": 0.1,
        "free_share": 0.1,
    }
    run = seriatim.value(one_plan("fixed_annuity", [{"policy_count": 2}], plan))
    assert run.manifest.control_totals["plan"]["account_value"] == 1600
    assert run.record.totals["fixed_annuity", "cash_value"].floats()[0, 0] == pytest.approx(1600 * 0.91)
    assert run.stochastic_reserve == pytest.approx(1600)


def test_a_deferred_annuity_is_certain_only_for_those_who_reach_it():
    plan = {"lapse_rate": None, "payment": 100, "payment_mode": "annual", "payment_increase": 0.1}
    plan |= {"deferral_years": 1, "certain_years": 2, "in_arrears": True}
    found = traced("payout_annuity", plan, NEW, mortality_tables={"table": flat_table(0.1)})
    assert found["maturity_benefits"][::12] == pytest.approx([0, 0, 90, 99, 121 * 0.9**4, 133.1 * 0.9**5])


def test_a_plan_pays_nothing_in_the_scenario_loop_for_features_that_it_leaves_out():
    formulas, _ = record(variable_annuity, {"dynamic_lapse": ""})
    defaults = [formulas.inputs[key].default_number for key in layout_of(formulas).columns]
    formulas = without_idle_adjustments(formulas, defaults)
    kept = [formulas.monthly.measures["net_cashflow"], *map(formulas.monthly.state.get, formulas.balances)]
    layout = layout_of(formulas)
    assert layout.scenario_balances == ["policies", "account"]
    assert sum(layout.varies[step] == Varies.BY_SCENARIO for step in needed(formulas, kept)) <= 37


def test_a_row_that_names_its_product_gets_its_plans_features():
    plan = {"product": None, "mortality_margin": {"table": "vm20_industry"}, "glwb": RIDERS["glwb"]}
    valuation = one_plan(
        plan=plan, mortality_tables={"table": flat_table(0.1)}, age_tables={"income": {0: 0}}
    )
    inforce = valuation.inforce.with_columns(product=pl.lit("Term"))
    assert traces(valuation.replace(inforce=inforce))["P1"]["mortality_rate"][0] == pytest.approx(0.1204)
