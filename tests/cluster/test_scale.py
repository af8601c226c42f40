"""More chunks, threads and scenarios than a client's pool or a worker's memory might allow."""

import asyncio
from functools import partial

import dask

from cluster.gathering import THREADS, Gathering
from cluster.rig import FULL, local_cluster, write_block
from seriatim.execution.cluster import connect
from seriatim.execution.crew import Crew


def test_a_thousand_threads_all_work_at_once():
    delivered = []

    async def work(crew, n):
        return await crew.run(f"Task {n}", lambda: b"%d" % n, 1, lambda result: asyncio.sleep(0, int(result)))

    async def deliver(done):
        delivered.append((done.result, done.tries))

    async def main():
        async with connect(cluster) as client:
            crew = Crew(client, Gathering(), lambda worker: worker.threads, patience=120, transfers=32)
            await crew.map(partial(work, crew), range(THREADS), deliver)

    # Dask's profiler would spend the test sampling the threads.
    with (
        dask.config.set({"distributed.worker.profile.enabled": False}),
        local_cluster(10, THREADS // 10) as cluster,
    ):
        asyncio.run(main())
    assert delivered == [(n, 1) for n in range(THREADS)]


def test_more_chunks_than_the_client_has_connections(tmp_path, value):
    count = 10_000 if FULL else 520
    valuation = write_block(tmp_path / "long", count)
    run = value(valuation=valuation, chunk_rows=1)
    assert run.chunks == {"total": count, "computed": count, "reused": 0}
    assert run.digest == value(valuation=valuation, out=None, chunk_rows=None).digest
