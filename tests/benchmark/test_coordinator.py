"""The coordinator's benchmark, and the chunks that keep the coordinator from being the limit."""

import math
from ctypes import c_double

import pytest

import seriatim
from seriatim.projection.chunks import chunk_count
from seriatim.projection.passes import Pass
from simulated_cluster import alike, simulation

TOTALS_BYTES = 2_000_000


def test_simulated_chunks_give_the_run_that_real_ones_do(tmp_path, monkeypatch):
    valuation = alike(6, 8, 2, tmp_path / "inforce")
    real = seriatim.value(valuation, chunk_rows=1, progress=False)
    monkeypatch.setattr(Pass, "run", simulation(c_double(0)))
    simulated = seriatim.value(valuation, chunk_rows=1, progress=False)
    assert (simulated.digest, simulated.manifest.chunks) == (real.digest, real.manifest.chunks)


@pytest.mark.parametrize(("threads", "seconds"), [(2, 4), (64, 4), (1000, 22), (4000, 88)])
def test_chunks_lengthen_with_the_cluster(threads, seconds):
    work = 176 * threads
    assert work / chunk_count(work, TOTALS_BYTES, threads, math.inf) == pytest.approx(seconds)


def test_a_small_block_takes_part_of_a_large_cluster_and_all_of_a_small_one():
    assert chunk_count(700, TOTALS_BYTES, 1000, math.inf) == 252
    assert chunk_count(0.8, TOTALS_BYTES, 2, math.inf) == 2
