"""One total over every standard, with the policies that are only carried."""

import json
from datetime import date

import polars as pl
import pytest

import seriatim
from filed.blocks import WRITTEN, by_month, owing
from filed.test_filed_runs import mixed
from reserves.test_naic_tables import TABLES
from seriatim import InputError
from support import one_plan

CARRIED = pl.DataFrame(
    {
        "policy_id": ["old term", "old life", "preneed"],
        "plan": ["term", "life", "preneed"],
        "issue_date": [date(2016, 12, 31), date(1980, 5, 5), date(2026, 6, 1)],
        "policy_count": [2, 1, 1],
        "quota_share": [0.25, None, None],
        "formula_reserve": [1000.0, 500.0, 70.0],
    }
)


def with_rated_bonds():
    bonds = {"ladder": [{"years": 1, "share": 1, "pbr_rating": 3}], "investment_expense": 0.001}
    return mixed(policy_reserves=False, naic_tables=TABLES).replace({"segments.term.bonds": bonds})


def with_carried(rows=CARRIED):
    valuation = with_rated_bonds().replace(statutory=True)
    inforce = pl.concat([valuation.inforce, rows], how="diagonal_relaxed")
    return valuation.replace(inforce=inforce, plans=valuation.plans | {"preneed": {"product": "formula"}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    seriatim.value(with_carried(), path := tmp_path_factory.mktemp("statutory") / "run", chunk_rows=8)
    return path


def test_the_total_is_the_modelled_reserves_without_the_carried_policies_plus_their_own(folder):
    run, modelled = seriatim.open_run(folder), seriatim.value(with_rated_bonds())
    assert modelled.statutory_reserve is None and "untested" not in run.summary()
    assert run.stochastic_reserve == modelled.stochastic_reserve
    for found, parts, carried in [(run.filed, modelled.filed, 2070), (run.gross, modelled.gross, 2570)]:
        assert found.headline == pytest.approx(parts.minimum_reserve + parts.aggregate_reserve + carried)
    assert {name: each.governing for name, each in run.filed.segments.items()} == {
        "formula": "formula",
        "term": "stochastic",
        "variable_annuity": "standard projection",
        "variable_life": "net premium",
    }


def test_it_is_printed_and_stored_first_and_the_policies_add_up_to_it(folder):
    run, summary = seriatim.open_run(folder), json.loads((folder / "summary.json").read_text())
    net, gross = run.policy_reserves.select("reserve", "gross_reserve").sum().row(0)
    assert next(iter(summary.items())) == ("statutory_reserve", pytest.approx(net))
    assert summary["gross"]["statutory_reserve"] == pytest.approx(gross)
    assert summary["ceded"]["statutory_reserve"] == pytest.approx(gross - net)
    assert repr(run).startswith(f"Statutory reserve at 2026-12-31: {net:,.2f}")
    assert run.policy_reserves.tail(3).select("plan", "part_of", "reserve").rows() == [
        ("term", "formula_reserve", 1500),
        ("life", "formula_reserve", 500),
        ("preneed", "formula_reserve", 70),
    ]
    assert run.policy_reserves["cash_value"].null_count() == 3


def test_it_verifies_and_does_not_depend_on_the_chunks_or_the_order_of_rows(folder):
    valuation = with_carried()
    again = seriatim.value(valuation.replace(inforce=valuation.inforce.reverse()), chunk_scenarios=4)
    verified = seriatim.verify(folder)
    assert verified.digest == again.digest
    assert verified.summary()["statutory_reserve"] == again.statutory_reserve
    assert f"the statutory reserve of {again.statutory_reserve:,.2f} agrees" in str(verified)


@pytest.mark.parametrize(
    ("segment", "issued"),
    [
        ({"standard": "vm22"}, date(2025, 12, 31)),
        ({"standard": "vm22", "stochastic_exclusion": "documented"}, date(2026, 6, 1)),
        ({"operative_date": date(2020, 1, 1)}, date(2019, 12, 31)),
    ],
)
def test_a_block_may_be_carried_whole(segment, issued, tmp_path):
    rows = [{"issue_date": issued, "formula_reserve": 12.5}]
    run = seriatim.value(
        owing(by_month(1, {}), {"ust_1y": 0}, segment, rows, statutory=True), tmp_path / "run"
    )
    assert (run.statutory_reserve, run.stochastic_reserve) == (12.5, 0)
    assert "formula" in repr(run)


def test_every_missing_part_is_listed_at_once():
    valuation = with_carried(CARRIED.with_columns(formula_reserve=pl.Series([None, 500.0, -1.0])))
    segments = {
        "term": {"bonds": mixed().segments["term"].bonds},
        "variable_life": {"standard": "pv"},
        "variable_annuity": {"additional_standard_projection_amount": 0},
    }
    with pytest.raises(InputError) as refusal:
        seriatim.check(valuation.replace(segments=segments, deterministic_scenarios=None, naic_tables=None))
    for part in [
        "segments.term.reserving_category is required for the statutory reserve",
        "plans.term: the minimum reserve needs the NAIC's 16 scenarios",
        "segments.term.bonds need [naic_tables] for the statutory reserve",
        "standard pv gives no statutory reserve",
        "gross_additional_standard_projection_amount is required",
        "is required, as the policy is outside principle-based reserving",
        "must be from 0",
    ]:
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("product", "issued", "segment", "problem"),
    [
        ("term", date(2024, 1, 1), {}, "is given, but VM-20 applies to the policy"),
        (
            "term",
            date(2024, 1, 1),
            {"stochastic_exclusion": "documented"},
            "used only with reserving_category",
        ),
        ("term", date(2024, 1, 1), {"operative_date": date(2010, 1, 1)}, "cannot be before VM-20's own"),
        ("variable_annuity", date(2005, 1, 1), {}, "VM-21 applies to segment variable_annuity whatever"),
        ("variable_annuity", date(2005, 1, 1), {"operative_date": date(2020, 1, 1)}, "is for vm20 or vm22"),
    ],
)
def test_a_policy_within_a_standard_cannot_be_carried(product, issued, segment, problem):
    rows = [{"issue_date": issued, "formula_reserve": 5.0}]
    valuation = one_plan(
        product, rows, WRITTEN | {"term_years": 25}, segments={product: segment}, statutory=True
    )
    with pytest.raises(InputError, match=problem):
        seriatim.check(valuation)


def test_a_carried_policy_keeps_its_plans_coinsurance_and_needs_no_other_key():
    rows = pl.DataFrame(
        {"policy_id": ["A"], "issue_date": [date(1999, 1, 1)], "formula_reserve": ["1,000.00"]}
    )
    plan = {"product": "universal_life", "coinsurance": {"share": 0.3}}
    run = seriatim.value(one_plan(inforce=rows, plans={"UL": plan}, statutory=True))
    assert (run.gross.statutory_reserve, run.statutory_reserve) == pytest.approx((1000, 700))


def test_a_carried_policy_takes_its_given_credit_for_renewable_term_before_coinsurance():
    rows = [{"issue_date": date(2012, 5, 5), "formula_reserve": 900.0, "quota_share": 0.5}] * 2
    rows = [rows[0] | {"account_value": 5.0}, rows[1]]  # A carried row may leave it blank.
    yrt = {"retention": 100, "mortality_table": "table", "premium_multiplier": 1}
    with pytest.raises(InputError, match="add the column yrt_reserve_credit"):
        seriatim.check(one_plan("term", rows, {"yrt": yrt}, statutory=True))
    rows = [row | {"yrt_reserve_credit": credit} for row, credit in zip(rows, [100.0, 1000.0], strict=True)]
    run = seriatim.value(one_plan("term", rows, {"yrt": yrt}, statutory=True))
    assert run.policy_reserves.select("gross_reserve", "reserve").rows() == [(900, 400), (900, 0)]
    assert (run.gross.statutory_reserve, run.statutory_reserve) == (1800, 400)
