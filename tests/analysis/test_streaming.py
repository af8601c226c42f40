"""An in-force that spans many batches, files and chunks gives the same answers as one that does not."""

import polars as pl
from polars.testing import assert_frame_equal

import seriatim
from quick_mode import annuity_block
from seriatim import Shock
from seriatim.runtime import executor


def test_a_walk_matches_policies_across_partitions(run, block, with_plans, monkeypatch):
    sold = block.inforce[:2].with_columns(policy_id="N" + pl.col("policy_id"))
    inforce = pl.concat([sold, block.inforce[3:].reverse()])
    current = seriatim.value(with_plans(block, A={"lapse_rate": 0.03}).replace(inforce=inforce))
    whole = seriatim.walk(run, current).table
    monkeypatch.setattr("seriatim.analysis.walk.BATCH_ROWS", 2)
    assert seriatim.walk(run, current).table.equals(whole)
    assert whole["rows"].drop_nulls().to_list() == [12, -3, 2, 11]


def test_a_shock_may_reach_only_the_last_file(run, block, tmp_path):
    for number, rows in enumerate(block.inforce.sort("plan").iter_slices(3)):
        rows.write_parquet(tmp_path / f"{number}.parquet")
    in_files = seriatim.value(block.replace(inforce=tmp_path), chunk_rows=2)
    shocks = {
        "Term": Shock("lapse_rate", times=0.5, only="T"),
        "Both": [Shock("equity", times=0.8), Shock("lapse_rate", plus=0.01)],
    }
    for question in (
        lambda each: seriatim.sensitivities(each, shocks).table,
        lambda each: seriatim.contributions(each, pl.col("issue_age") > pl.col("issue_age").median()),
    ):
        assert_frame_equal(question(in_files), question(run), rel_tol=1e-12)


def test_a_seed_draws_the_same_sample_in_batches(tmp_path, monkeypatch):
    block = annuity_block(tmp_path, policies=2_000, scenarios=10)
    whole = seriatim.estimate(block, 200).table
    monkeypatch.setattr("seriatim.analysis.sampling.BATCH_ROWS", 300)
    (folder := tmp_path / "files").mkdir()
    rows = pl.read_parquet(block.inforce)
    for number, some in enumerate([rows[:1], rows[1:700], rows[700:1999], rows[1999:]]):
        some.write_parquet(folder / f"{number}.parquet")
    assert_frame_equal(seriatim.estimate(block.replace(inforce=folder), 200).table, whole, rel_tol=1e-12)


def test_a_report_connects_once(run, block, tmp_path, monkeypatch):
    current = seriatim.value(block.replace(inforce=block.inforce[2:]))
    connections, connect = [], executor.connect
    monkeypatch.setattr(executor, "connect", lambda *given: connections.append(given) or connect(*given))
    seriatim.report(current, tmp_path / "r.html", prior=run, by="plan", workers=1)
    assert connections == [(None, 1)]
