"""Reserves by policy, gross and net figures, and the run folder that holds them."""

import json
import shutil
from datetime import date
from typing import get_args

import numpy as np
import polars as pl
import pytest

import seriatim
from filed.blocks import WRITTEN, by_month, owing
from seriatim import InputError, RunError, Valuation
from seriatim.standards.filing import METHODS
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.reserves.standards import STANDARDS
from support import ON, flat_table, random_scenarios, run_command


def sixteen(long_yield):
    curve = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.03, long_yield]})
    return {"generator": "academy", "years": 13, "curve": curve}


def mixed(share=0.4, **changes):
    random, count = np.random.default_rng(3), 30
    plans = np.resize(["term", "life", "annuity"], count)
    inforce = pl.DataFrame(
        {
            "policy_id": [f"P{i:02d}" for i in range(count)],
            "plan": plans,
            "issue_date": [date(2019 + i % 8, 1 + i % 12, 1 + i % 28) for i in range(count)],
            "issue_age": random.integers(30, 60, count),
            "face_amount": random.integers(5, 50, count) * 1e4,
            "account_value": random.integers(5, 40, count) * 1e4,
            "policy_count": [0, *random.integers(1, 4, count - 1)],
            "quota_share": np.where(np.arange(count) % 2, share, 0.0),
        }
    ).with_columns(net_premium_reserve=pl.when(plan="life").then("account_value"))
    common = WRITTEN | {
        "mortality_table": "flat",
        "term_years": 12,
        "lapse_rate": 0.05,
        "premium_mode": "quarterly",
    }
    account = common | {"fund": "us", "fund_expense": 0, "account_fee": 0.01, "surrender_charge": 0.03}
    ladder = {
        "ladder": [{"years": 1, "share": 1, "long_term_spread": 0}],
        "default_cost": 0.001,
        "investment_expense": 0.001,
    }
    settings = {
        "valuation_date": ON,
        "inforce": inforce,
        "scenarios": random_scenarios(10, 150).with_columns(
            pl.when(month=0).then(0.03).otherwise("ust_1y").alias("ust_1y")
        ),
        "deterministic_scenarios": sixteen(0.04),
        "policy_reserves": True,
        "mortality_tables": {"flat": flat_table(0.004), "cso": "soa:3291"},
        "plans": {
            "term": common
            | {"product": "term", "premium": 60, "npr": {"mortality_table": "cso", "interest": 0.04}},
            "life": account
            | {"product": "variable_life", "premium": 100, "coi_multiplier": 1, "coi_table": "flat"},
            "annuity": account | {"product": "variable_annuity", "gmab": True},
        },
        "segments": {
            "term": {"reserving_category": "term", "bonds": ladder, "pimr": 500},
            "variable_life": {"reserving_category": "other"},
            "variable_annuity": {"additional_standard_projection_amount": 1000}
            | {"gross_additional_standard_projection_amount": 1000},
        },
    }
    return Valuation(**(settings | changes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    seriatim.value(mixed(), path := tmp_path_factory.mktemp("filed") / "run", chunk_rows=8)
    return path


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "run")


def test_the_manuals_example_of_allocation_to_contracts():
    # VM-21 section 13: cash values of 28, 40 and 52, measures of 38, 52 and 50, and a reserve of 140.
    rows = [{"cash": cash, "share": measure / 100} for cash, measure in [(28, 38), (40, 52), (52, 50)]]
    rows = [row | {"issue_date": date(2026, 12, 1)} for row in rows]
    valuation = owing(by_month(1, {0: 100}), {"ust_1y": 0}, {"standard": "vm21"}, rows, policy_reserves=True)
    run = seriatim.value(valuation)
    assert run.policy_reserves["reserve"].to_list() == pytest.approx([37.09, 50.91, 52.00], abs=0.005)
    assert set(run.policy_reserves["part_of"]) == {"stochastic_reserve"}
    assert run.filed.aggregate_reserve is None


def test_vm21_reports_cte98_and_adds_the_standard_projection_amount():
    claims = by_month(1, *({0: amount} for amount in range(1, 101)))
    segment = {"standard": "vm21", "additional_standard_projection_amount": 4}
    summary = seriatim.value(owing(claims, {"ust_1y": 0}, segment)).summary()
    assert summary["stochastic_reserve"] == pytest.approx(85.5)
    assert summary["aggregate_reserve"] == pytest.approx(89.5)
    assert summary["segments"]["block"]["cte98"] == pytest.approx(99.5)


@pytest.mark.parametrize("standard", ["vm20", "pv"])
def test_without_a_rule_of_allocation_a_policy_holds_its_own_part_of_the_tail(standard):
    rows = [{"share": 3.0}, {"share": -1.0}]
    valuation = owing(
        by_month(1, {0: 10}, {0: 1}), {"ust_1y": 0}, {"standard": standard}, rows, policy_reserves=True
    )
    assert seriatim.value(valuation).policy_reserves["reserve"].to_list() == pytest.approx([30, -10])


def test_every_standard_has_its_facts_and_its_method():
    assert set(get_args(Standard)) == set(STANDARDS) == set(METHODS)


def test_figures_print_as_a_table_with_their_totals():
    life = seriatim.SegmentFigures(1200.0, minimum_reserve=1500.0)
    figures = seriatim.Figures({"life": life, "a<b": seriatim.SegmentFigures(34.0)})
    assert [line.split() for line in repr(figures).splitlines()[2:]] == [
        ["segment", "stochastic", "reserve", "minimum", "reserve"],
        ["life", "1,200", "1,500"],
        ["a<b", "34"],
        ["(all)", "1,234", "1,500"],
    ]
    assert "a&lt;b" in figures._repr_html_()


def test_policies_add_up_to_each_filed_figure(folder):
    run, rows = seriatim.open_run(folder), pl.read_parquet(folder / "policy_reserves.parquet")
    assert rows["policy_id"].equals(mixed().inforce["policy_id"])
    assert rows["reserve"][0] == 0
    for prefix, figures in [("", run.filed), ("gross_", run.gross)]:
        sums = dict(rows.group_by("part_of").agg(pl.sum(f"{prefix}reserve")).iter_rows())
        expected = {
            "minimum_reserve": figures.minimum_reserve,
            "aggregate_reserve": figures.aggregate_reserve,
        }
        assert sums == pytest.approx(expected, rel=1e-13)
    term = rows.filter(pl.col("net_premium_reserve") > 0, segment="term")
    multiple = run.filed.segments["term"].minimum_reserve / term["net_premium_reserve"].sum()
    assert multiple > 1
    assert (term["reserve"] / term["net_premium_reserve"]).to_numpy() == pytest.approx(multiple)
    assert (
        rows.filter(segment="variable_annuity")
        .select((pl.col("reserve") >= pl.col("cash_value")).all())
        .item()
    )


def test_gross_figures_are_those_of_the_block_without_its_treaty(folder):
    run, unceded = seriatim.open_run(folder), seriatim.value(mixed(share=0))
    assert unceded.gross is None and "gross" not in unceded.summary()
    assert run.gross.totals() == pytest.approx(unceded.filed.totals(), rel=1e-11)
    assert run.gross.stochastic_reserve == pytest.approx(unceded.stochastic_reserve, rel=1e-11)
    rows, whole = run.policy_reserves, unceded.policy_reserves
    assert rows["gross_reserve"].to_numpy() == pytest.approx(whole["reserve"].to_numpy())
    kept = whole["net_premium_reserve"] * (1 - mixed().inforce["quota_share"])
    assert rows["net_premium_reserve"].to_list() == pytest.approx(kept.to_list())


def test_a_gross_figure_is_left_out_when_an_amount_is_given_only_net():
    segments = {name: segment.model_copy() for name, segment in mixed().segments.items()}
    segments["variable_life"] = {"reserving_category": "other", "due_and_deferred_premium": 100}
    run = seriatim.value(mixed(segments=segments))
    assert set(run.gross.totals()) == {"net_premium_reserve", "deterministic_reserve", "aggregate_reserve"}
    assert "give the gross_ form" in repr(run)
    assert run.policy_reserves.filter(part_of="minimum_reserve")["gross_reserve"].is_null().all()


def test_no_figure_depends_on_the_chunks_or_the_order_of_rows(folder):
    stored = seriatim.open_run(folder)
    again = seriatim.value(mixed(inforce=mixed().inforce.reverse()), chunk_rows=30)
    assert again.digest == stored.digest
    assert again.policy_reserves.reverse().equals(stored.policy_reserves)
    assert (again.filed, again.gross) == (stored.filed, stored.gross)
    assert repr(again).split("cells;")[0] == repr(stored).split("cells;")[0]
    assert seriatim.value(mixed(policy_reserves=False)).digest != stored.digest


def test_a_finished_folder_projects_nothing(copy, monkeypatch):
    monkeypatch.delattr("seriatim.runtime.executor.Executor.map")
    before = (copy / "policy_reserves.parquet").stat().st_mtime_ns
    assert seriatim.value(mixed(), copy).chunks["computed"] == 0
    assert (copy / "policy_reserves.parquet").stat().st_mtime_ns == before


def test_other_assets_project_no_stochastic_chunk_again(copy):
    segments = dict(mixed().segments)
    segments["term"] = segments["term"].model_copy(update={"spread": 0.02})
    with pytest.raises(InputError, match="the settings for segments"):
        seriatim.value(mixed(segments=segments), copy)
    with pytest.raises(InputError, match="deterministic_scenarios"):
        seriatim.value(mixed(deterministic_scenarios=sixteen(0.05)), copy)
    before = seriatim.open_run(copy)
    quickly = before.with_assets("term", spread=0.02)
    run = seriatim.value(mixed(segments=segments), copy, overwrite=True)
    assert run.chunks["computed"] == 0
    assert quickly.filed == run.filed
    assert run.filed.deterministic_reserve < before.filed.deterministic_reserve
    with pytest.raises(InputError, match="no reserves by policy"):
        _ = quickly.policy_reserves


def test_verification_rebuilds_every_figure(copy):
    done = run_command("verify", copy, "--recompute")
    assert done.returncode == 0 and "bit for bit" in done.stdout, done.stderr
    summary = json.loads((copy / "summary.json").read_text())
    summary["segments"]["term"]["gross"]["minimum_reserve"] += 0.01
    (copy / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(RunError, match=r"segments\.term\.gross\.minimum_reserve"):
        seriatim.verify(copy)


@pytest.mark.parametrize(
    "name", ["policy_reserves.parquet", "filed_totals.parquet", "inputs/deterministic_scenarios.parquet"]
)
def test_a_damaged_file_is_named_and_then_mended(copy, name):
    digest = seriatim.open_run(copy).digest
    (copy / name).write_bytes((copy / name).read_bytes()[:-1])
    with pytest.raises(RunError, match=name):
        seriatim.verify(copy)
    assert seriatim.value(mixed(), copy).digest == digest == seriatim.verify(copy).digest


def test_a_segment_with_nothing_left_in_force_has_reserves_of_nothing():
    inforce = mixed().inforce.with_columns(policy_count=pl.col("policy_count") * (pl.col("plan") != "term"))
    run = seriatim.value(mixed(inforce=inforce))
    assert (
        run.filed.categories["term"]["net_premium_reserve"]
        == run.filed.categories["term"]["minimum_reserve"]
        == 0
    )
    assert run.filed.segments["term"].exclusion_ratio is None
    assert not run.policy_reserves.filter(segment="term")["reserve"].to_numpy().any()


def test_annuities_under_vm22_hold_their_cash_values_and_share_the_rest():
    inforce = mixed().inforce.filter(plan="annuity").drop("quota_share", "plan", "face_amount")
    plan = {"product": "fixed_annuity", "mortality_table": "flat", "term_years": 12, "lapse_rate": 0.05}
    plan |= {"credited_rate": 0.07, "guaranteed_rate": 0.05, "surrender_charge": 0.03}
    run = seriatim.value(
        mixed(inforce=inforce, plans={"fixed": plan}, segments={}, deterministic_scenarios=None)
    )
    rows = run.policy_reserves
    assert rows["cash_value"].to_list() == pytest.approx(
        (0.97 * inforce["account_value"] * inforce["policy_count"]).to_list()
    )
    assert (rows["reserve"] > rows["cash_value"]).all()
    assert rows["reserve"].sum() == pytest.approx(run.stochastic_reserve, rel=1e-13)
