"""Chunks that take a range of the scenarios give the run that whole chunks do."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from distributed import get_worker

import seriatim
from cluster.rig import ROWS, change_policy, local_cluster
from run_folder.test_verify import mend_hashes
from seriatim import InputError, RunError
from seriatim.analysis.shocks import Shock
from seriatim.benchmark import WORKLOADS, valuation_of
from seriatim.inputs.block import check_block
from seriatim.products import term
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Model
from seriatim.projection.tiles import ChunkSize, plan_tiling
from seriatim.runtime.cluster import Worker
from support import flat_table, one_plan, random_scenarios, scenario_frame


@pytest.fixture
def mixed(valuation):
    """Term reads no scenario. It shares a segment with ceded annuities, and has one of its own."""
    settings = seriatim.Valuation.read(valuation)
    annuity = settings.plans["annuity"] | {"segment": "both"}
    life = {"product": "term", "mortality_table": "table", "term_years": 4, "lapse_rate": 0.1}
    life |= {"premium": 300, "premium_mode": "annual"}
    plans = {"a": annuity, "b": life | {"segment": "both"}, "c": life}
    policies = pl.read_parquet(settings.inforce).with_columns(
        plan=pl.Series(np.resize(list(plans), ROWS)), quota_share=(pl.row_index() % 2) * 0.25
    )
    for number, (start, rows) in enumerate([(0, 70), (70, 50)]):
        policies.slice(start, rows).write_parquet(valuation.with_name(f"part{number}.parquet"))
    changes = {"inforce": valuation.with_name("part*.parquet"), "segments": {"both": {"standard": "vm21"}}}
    return settings.replace(plans=plans, policy_reserves=True, **changes)


def test_every_tiling_gives_the_same_run(mixed, value, out, monkeypatch):
    whole = value(valuation=mixed, out=None, chunk_rows=None, detail=True)
    shocks = {"lapses": Shock("lapse_rate", times=1.5)}
    monkeypatch.setattr("seriatim.projection.tiles.chunk_count", lambda *_: 3)  # Later passes slice the rows.
    for rows, scenarios, chunks in [(None, 19, 2), (50, 9, 9)]:
        size = {"chunk_rows": rows, "chunk_scenarios": scenarios}
        run = value(valuation=mixed, detail=True, overwrite=True, **size)
        assert (run.digest, run.chunks["total"]) == (whole.digest, chunks)
        assert run.manifest.cells == pytest.approx(whole.manifest.cells, abs=chunks)
        assert run.cashflows.equals(whole.cashflows)
        assert run.policy_reserves.equals(whole.policy_reserves)
        assert seriatim.contributions(run).equals(seriatim.contributions(whole))
    assert seriatim.verify(out, recompute=True).largest_gap == 0
    assert seriatim.sensitivities(run, shocks).table.equals(seriatim.sensitivities(whole, shocks).table)


def test_a_worker_is_sent_only_the_range_that_it_projects(value, valuation, digest, monkeypatch):
    totals, seen = Model.totals, []

    def spy(model, *arguments, **options):
        held = [
            data for key, data in list(get_worker().data.items()) if str(key).startswith("seriatim-inputs")
        ]
        seen.append((model.series["us"].shape[1], max(map(len, held))))
        return totals(model, *arguments, **options)

    random_scenarios(1000, 60).write_parquet(valuation.with_name("scenarios.parquet"))
    whole = value(out=None, chunk_rows=None)
    monkeypatch.setattr(Model, "totals", spy)
    with local_cluster(2) as cluster:
        assert value(scheduler=cluster, chunk_rows=60, chunk_scenarios=250).digest == whole.digest
    widths, sizes = zip(*seen, strict=True)
    assert widths == (250,) * 8
    assert max(sizes) < whole.record.model.series["us"].nbytes / 2


def test_tiles_resume_and_a_corrected_policy_repeats_only_its_own(value, valuation, out, digest):
    value(chunk_rows=60, chunk_scenarios=10)
    (out / "summary.json").unlink()
    shutil.copy(out / "chunks/chunk_000000.parquet", out / "chunks/chunk_000002.parquet")  # the same rows
    run = value()
    assert (run.digest, run.chunks) == (digest, {"total": 4, "computed": 1, "reused": 3})
    change_policy(valuation, 0)
    run = value(chunk_rows=None, overwrite=True)
    assert (run.digest, run.chunks["computed"]) == (value(out=None, chunk_rows=None).digest, 2)


def test_verify_notices_a_missing_range(value, out):
    value(chunk_rows=None, chunk_scenarios=10)
    stored = json.loads((out / "manifest.json").read_text())["chunks"]
    assert [chunk["scenarios"] for chunk in stored] == [[0, 10], [10, 20]]
    mend_hashes(out, lambda manifest: manifest["chunks"].pop())
    with pytest.raises(RunError, match="do not add up to its 120 rows on 20 scenarios"):
        seriatim.verify(out)


@pytest.mark.parametrize("scenarios", [1, 0, 2.5])
def test_a_chunk_has_two_scenarios_or_more(scenarios, value):
    with pytest.raises(InputError, match="chunk_scenarios must be a whole number of 2 or more"):
        value(chunk_scenarios=scenarios)


def planned(valuation, threads, scratch, **size):
    block = check_block(valuation, scratch)
    model = Model.of(block.basis, block.rates, block.scenarios)
    estimate = ResourceEstimate.of_valuation(model, block, detail=False)
    return plan_tiling(
        block, model, estimate, [Worker("", threads, 10**12)], ChunkSize(**size), is_local=False
    )


def test_few_policies_on_many_scenarios_have_a_small_chunk_for_every_thread(tmp_path):
    valuation = valuation_of(WORKLOADS["annuity"], 1000, 10_000, 10, tmp_path / "inforce")
    tiling = planned(valuation, 16, tmp_path)
    assert (len(tiling.groups), len(tiling.ranges)) == (1, 16)
    assert {stop - start for start, stop in tiling.ranges} == {624, 640}


def pay_by_the_yield(policy, month, state):
    state.death_benefits = state.deaths * policy.face_amount * month.series("ust_1y") * 100


def test_post_level_profit_is_tested_on_all_the_scenarios_together():
    """The policy makes a profit on the first two scenarios, and a greater loss on the others."""
    after = {
        "level_years": 1,
        "premium_rates": "rates",
        "shock_lapse": 0.1,
        "lapse_rate": 0,
        "deterioration": 1,
    }
    valuation = one_plan(
        term.replace("pay_face_amount", with_=pay_by_the_yield),
        plan={"post_level": after | {"keep_profit": False}},
        age_tables={"rates": {0: 20}},
        mortality_tables={"table": flat_table(0.01)},
        scenarios=scenario_frame(60, ust_1y=np.array([[0.01], [0.01], [0.09], [0.09]])),
    )
    run = seriatim.value(valuation, chunk_scenarios=2, detail=True)
    assert run.chunks["total"] == 1
    assert run.cashflows.filter(month=12)["policies"].min() > 0.8
