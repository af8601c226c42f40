"""The coordinator's benchmark, and the chunks that keep the coordinator from being the limit."""

import math

import pytest

import seriatim
from cluster.fixtures import events  # noqa: F401
from cluster.rig import local_cluster
from seriatim.benchmark import WORKLOADS, valuation_of
from seriatim.projection.chunks import chunk_count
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
