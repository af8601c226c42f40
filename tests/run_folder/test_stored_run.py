"""A run that was written earlier, by write_stored_run.py, still opens, verifies and traces."""

import json
from pathlib import Path

import polars as pl
import pytest

import seriatim

STORED = Path(__file__).with_name("stored_run")


def test_it_opens_with_the_figures_that_it_was_written_with():
    run, written = seriatim.open_run(STORED), json.loads((STORED / "summary.json").read_text())
    assert run.stochastic_reserve == pytest.approx(written["stochastic_reserve"], rel=1e-9)
    assert run.filed.net_premium_reserve == pytest.approx(written["net_premium_reserve"], rel=1e-9)


def test_it_verifies_and_is_projected_again():
    verified = seriatim.verify(STORED, recompute=True, progress=False)
    assert verified.recomputed == verified.chunks == 2


@pytest.mark.parametrize(("segment", "ids"), [("term", ["001", "002"]), ("variable_annuity", ["003", "004"])])
def test_its_traces_add_up_to_its_cash_flows(segment, ids):
    traces = pl.concat(seriatim.trace(STORED, policy, scenario=2) for policy in ids)
    traced = traces.group_by("month").agg(pl.col("net_cashflow").sum()).sort("month")
    written = pl.read_parquet(STORED / "cashflows.parquet").filter(segment=segment, scenario=2)
    assert traced["net_cashflow"].to_list() == pytest.approx(written["net_cashflow"].to_list(), abs=1e-6)
