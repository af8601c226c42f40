"""More chunks, threads and scenarios than a client's pool or a worker's memory might allow."""

import polars as pl

from cluster.gathering import THREADS, Gathering
from cluster.rig import FULL, local_cluster
from seriatim.projection.model import Model
from seriatim.runtime.executor import Executor


def test_a_thousand_threads_all_work_at_once():
    async def gather(executor):
        async with executor.map(Gathering(), range(THREADS)) as results:
            return [(done.result, done.tries) async for done in results]

    with local_cluster(10, THREADS // 10) as cluster:
        executor = Executor(scheduler=cluster, patience=600)
        delivered = executor.run(gather(executor))
    assert delivered == [(n, 1) for n in range(THREADS)]


def test_more_chunks_than_the_client_has_connections(value, valuation, monkeypatch):
    count, inforce = 10_000 if FULL else 520, valuation.with_name("inforce.parquet")
    alike = pl.read_parquet(inforce.read_bytes())[[0] * count]
    alike.with_columns(policy_id=pl.int_range(count).cast(pl.String)).write_parquet(inforce)
    in_one_go = value(out=None, chunk_rows=None)

    # The policies are alike, so one projection serves for all, and the time goes to what is being tested.
    totals, first = Model.totals, {}
    monkeypatch.setattr(
        Model, "totals", lambda *given, **named: first or first.update(totals(*given, **named)) or first
    )
    run = value(chunk_rows=1)
    assert run.chunks == {"total": count, "computed": count, "reused": 0}
    assert run.digest == in_one_go.digest
