"""The coordinator's benchmark, and the chunks that keep the coordinator from being the limit."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import seriatim
from cluster.fixtures import events  # noqa: F401
from cluster.rig import local_cluster
from seriatim.benchmark import WORKLOADS, valuation_of
from seriatim.projection.chunks import ResourceEstimate, Workload, chunk_count, plan_chunks
from seriatim.projection.tiles import range_starts
from seriatim.runtime.cluster import THIS_MACHINE
from simulated_cluster import Simulation

TOTALS_BYTES = 2_000_000


def test_the_simulated_steps_lead_the_real_client_through_a_whole_run(tmp_path, monkeypatch, events):  # noqa: F811
    monkeypatch.setattr("seriatim.projection.checking.MOST_ROWS_ON_CLIENT", 0)
    valuation = valuation_of(WORKLOADS["annuity"], 64, 32, 2, inforce := tmp_path / "inforce")
    simulation = Simulation.of(valuation, tmp_path)
    (inforce / "link.parquet").hardlink_to(next(inforce.iterdir()))
    for stand_in in simulation.stand_ins():
        monkeypatch.setattr(*stand_in)
    with local_cluster() as cluster:
        run = seriatim.value(valuation, scheduler=cluster, chunk_rows=32, chunk_scenarios=16, progress=False)
    assert (run.manifest.policies, run.manifest.cells, run.chunks["total"]) == (128, 128 * 25 * 32, 8)
    assert not events.warnings


@pytest.mark.parametrize(("threads", "seconds"), [(2, 4), (64, 4), (1000, 22), (4000, 88)])
def test_chunks_lengthen_with_the_cluster(threads, seconds):
    work = 176 * threads
    assert work / chunk_count(work, TOTALS_BYTES, threads, math.inf) == pytest.approx(seconds)


def test_a_small_block_takes_part_of_a_large_cluster_and_all_of_a_small_one():
    assert chunk_count(700, TOTALS_BYTES, 1000, math.inf) == 252
    assert chunk_count(0.8, TOTALS_BYTES, 2, math.inf) == 2


def test_chunks_are_even_across_the_ends_of_files():
    files = [SimpleNamespace(rows=rows) for rows in (7000, 9000)]
    workload = Workload(files, np.array([0.0, 16_000]), np.array([0.0, 16 * 2e8 - 150 * 16_000]))
    workers, estimate = [THIS_MACHINE], ResourceEstimate(0, 0, 0)
    layout = plan_chunks(workload, estimate, workers, is_local=True, max_concurrency=1)
    assert [sum(span.rows for span in spans) for spans in layout] == [2000] * 8
    assert layout[3] == ((0, 6000, 1000), (1, 0, 1000))


def test_ranges_are_even_for_one_round_and_end_narrow_after_long_chunks():
    def widths(scenarios, **plan):
        return np.diff([*range_starts(scenarios, threads=1000, **plan), scenarios]).tolist()

    assert widths(10_000, most=40, chunks=1000, work=44_000) == [400] * 25
    assert widths(1000, most=4, chunks=12_000, work=144_000) == [304, 304, 304, 88]
    assert widths(1000, most=4, chunks=12_000, work=48_000) == [240, 256, 256, 248]
