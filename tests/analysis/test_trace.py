import io
from datetime import date

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import seriatim
from seriatim.cli.analysis import trace
from support import flat_table, one_plan, run_command, scenario_frame


def test_traces_add_up_to_the_runs_cash_flows(run, block):
    measures = run.cashflows.columns[3:]
    for plan, segment in {"T": "term", "A": "variable_annuity"}.items():
        traces = [seriatim.trace(run, policy, 7) for policy in block.inforce.filter(plan=plan)["policy_id"]]
        summed = pl.concat(traces).group_by("month").agg(pl.col(measures).sum()).sort("month")
        expected = run.cashflows.filter(segment=segment, scenario=7).select("month", *measures)
        assert_frame_equal(summed, expected, rel_tol=1e-11, abs_tol=1e-8)


def test_a_future_issue_by_hand():
    valuation = one_plan(
        "variable_annuity",
        [{"issue_date": date(2027, 3, 5), "account_value": 0, "premium": 1000, "premium_mode": "single"}],
        {"term_years": 1, "premium": None},
        new_business=True,
        scenarios=scenario_frame(24, ust_1y=0, us=[[0], [0.01]]).with_columns(pl.col("scenario") * 10),
        mortality_tables={"table": flat_table(0.12)},
    )
    months = seriatim.trace(seriatim.value(valuation, progress=False), "P1", 20)
    assert months["month"].to_list() == list(range(2, 15))
    assert months["age"].to_list() == [40] * 12 + [41]
    assert months["fund_return"].to_list() == [0.01] * 12 + [None]
    assert months["deaths"][0] == pytest.approx(1 - 0.88 ** (1 / 12))
    assert months["maturity_benefits"][-1] == pytest.approx(0.88 * 1000 * 1.01**12)


def test_the_command_prints_the_same_trace(run):
    done = run_command("trace", run.record.folder, "--policy", "003", "--scenario", 2, "--csv")
    assert_frame_equal(pl.read_csv(io.StringIO(done.stdout)), seriatim.trace(run, "003", 2))


@pytest.mark.parametrize(
    ("policy", "scenario", "message"), [("3", 1, "no policy 3"), ("003", 0, "run from 1 to 30")]
)
def test_what_is_not_there_is_named(run, policy, scenario, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.trace(run, policy, scenario)


def test_a_moved_inforce_is_asked_for_and_found(block, run, tmp_path):
    block.inforce.write_parquet(was := tmp_path / "inforce.parquet")
    seriatim.value(block.replace(inforce=was), tmp_path / "run", progress=False)
    moved = was.rename(tmp_path / "archive.parquet")
    with pytest.raises(seriatim.InputError, match=r"no longer at .*inforce="):
        seriatim.trace(tmp_path / "run", "001", 1)
    assert seriatim.trace(tmp_path / "run", "001", 1, inforce=moved).equals(seriatim.trace(run, "001", 1))


def test_several_policies_and_scenarios_are_the_single_traces_end_to_end(run):
    both = seriatim.trace(run, ["001", "000"], [7, 2])
    keys = [("001", 7), ("001", 2), ("000", 7), ("000", 2)]
    assert both.select("policy_id", "scenario").unique(maintain_order=True).rows() == keys
    for policy, scenario in keys:
        alone = seriatim.trace(run, policy, scenario)
        assert both.filter(policy_id=policy, scenario=scenario).select(alone.columns).equals(alone)
    with pytest.raises(seriatim.InputError, match="no deterministic scenarios"):
        seriatim.trace(run, "001", 12, deterministic=True)


def test_the_command_takes_lists_and_assets(run, capsys):
    trace(str(run.record.folder), [2, 3], ["003", "004"], csv=True)
    found = pl.read_csv(
        io.StringIO(capsys.readouterr().out),
        schema_overrides={"policy_id": pl.String},
        infer_schema_length=None,
    )
    assert_frame_equal(found, seriatim.trace(run, ["003", "004"], [2, 3]))
    trace(str(run.record.folder), [2], assets="term")
    assert capsys.readouterr().out.split()[:3] == ["scenario", "month", "invested"]
