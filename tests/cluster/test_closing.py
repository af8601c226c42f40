import asyncio
import threading

from distributed import LocalCluster
from seriatim.execution import cluster

from seriatim.runtime.concurrency import run_sync


def test_a_slow_close_is_not_waited_for_but_is_seen_through(monkeypatch):
    close, closed = LocalCluster.close, threading.Event()

    async def slowly(local):
        await asyncio.sleep(0.3)
        await close(local)
        closed.set()

    async def open_and_leave():
        async with cluster.connect(threads=1):
            pass
        return closed.is_set()

    monkeypatch.setattr(LocalCluster, "close", slowly)
    monkeypatch.setattr(cluster, "GOODBYE_SECONDS", 0.05)
    assert not run_sync(open_and_leave())
    assert closed.wait(10)
