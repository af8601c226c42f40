import polars as pl

from seriatim.analysis import grouping
from seriatim.analysis.staging import scan


def test_rows_are_sorted_into_their_groups(run, block, tmp_path, monkeypatch):
    monkeypatch.setattr("seriatim.inputs.inforce.extract.BATCH_ROWS", 5)
    monkeypatch.setattr(grouping, "BATCH_ROWS", 5)
    is_older = pl.col("issue_age") > pl.col("issue_age").median()
    groups, staged = grouping.Groups.of(run, ["plan", is_older], None, tmp_path).sorted_rows(run.record.model)
    expected = block.inforce.group_by("plan", is_older).agg("policy_id").sort("plan", "issue_age")
    assert groups.equals(expected.select("plan", "issue_age", rows=pl.col("policy_id").list.len()))
    found = scan(staged).collect().group_by(grouping.GROUP, maintain_order=True).agg("policy_id")
    assert found.rows() == list(enumerate(expected["policy_id"].to_list()))
