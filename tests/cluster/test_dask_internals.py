"""Each use of a part of Dask that is not public still has its effect, and closing leaves nothing behind."""

import asyncio
import re
import subprocess
import sys
import threading

from distributed import Client, Event, LocalCluster, Variable

from cluster.rig import local_cluster, until
from seriatim.runtime import cluster, dask_internals
from seriatim.runtime.concurrency import run_sync

# Dask's profiler samples every thread's frames, which can deadlock Python 3.11.
COLLECTS_WHILE_SAMPLING = """
import gc, sys, threading

class Garbage:
    def __init__(self):
        self.cycle, self.needs_the_list_of_threads = self, threading.local()

def sample():
    Garbage()
    return sys._current_frames()

thresholds = gc.get_threshold()
for n in range(2000):
    gc.set_threshold(1 + n % 13)
    (lambda: sample())()
gc.set_threshold(*thresholds)
assert gc.isenabled()
"""


def test_sampling_cannot_deadlock_once_it_is_guarded():
    guard = "from seriatim.runtime.dask_internals import guard_profiler; guard_profiler()"
    assert (
        subprocess.run([sys.executable, "-c", guard + COLLECTS_WHILE_SAMPLING], timeout=120).returncode == 0
    )


def test_a_run_guards_the_users_workers(processes, value, digest):
    processes.scheduler()
    processes.worker(env={"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "True"})
    assert value(scheduler=processes.address, chunk_rows=None).digest == digest
    with Client(processes.address, set_as_default=False) as client:
        assert client.submit(exec, COLLECTS_WHILE_SAMPLING, {}).result(timeout=120) is None


def test_queued_calls_wait_on_the_scheduler_and_not_behind_their_shared_input():
    with local_cluster(2) as local, Client(local) as client:
        release = Event()
        shared = client.submit(Event, release.name)
        calls = [dask_internals.queued_call(("call", n), Event.wait, shared, 60) for n in range(6)]
        futures = client.compute(calls)
        until(lambda: local.scheduler.queued and all(client.processing().values()))
        release.set()
        assert client.gather(futures) == [True] * 6


def test_worker_info_is_current_and_lists_every_worker():
    async def main():
        async with local_cluster(0, asynchronous=True) as local, cluster.connect(local) as client:
            local.scale(7)
            await local
            return await cluster.list_workers(client, 60), set(local.scheduler.workers)

    workers, addresses = asyncio.run(main())
    assert {worker.address for worker in workers} == addresses
    assert [(worker.threads, worker.last_seen > 0) for worker in workers] == [(1, True)] * 7


def test_a_task_knows_its_worker():
    with local_cluster(threads=3, memory_limit=10**10) as local, Client(local) as client:
        [(address, worker)] = local.scheduler.workers.items()
        assert client.submit(dask_internals.this_worker).result() == (address, 3, worker.memory_limit)


def test_a_task_learns_that_it_was_cancelled():
    def watch():
        before = dask_internals.is_task_cancelled()
        Event("started").set()
        until(dask_internals.is_task_cancelled)
        Variable("before").set(before)

    with local_cluster() as local, Client(local) as client:
        future = client.submit(watch)
        Event("started").wait(60)
        future.cancel()
        assert Variable("before").get(60) is False


def test_our_own_cluster_is_prompt_and_unmonitored_and_leaves_no_timers(monkeypatch):
    clusters, start = [], dask_internals.start_unmonitored
    monkeypatch.setattr(dask_internals, "start_unmonitored", lambda new: clusters.append(new) or start(new))

    async def main():
        async with cluster.connect(threads=1) as client:
            [worker] = clusters[0].workers.values()
            assert "heartbeat" in worker.periodic_callbacks
            assert not [name for name in worker.periodic_callbacks if re.match("profile|tick|monitor", name)]
            assert (stream := client.scheduler_comm).interval == 0.001
            async with cluster.open_semaphore(client, 1, "shared") as leases, leases:
                timer = leases._semaphore.refresh_callback
                assert timer.is_running()
            assert not timer.is_running()
        assert stream.please_stop

    run_sync(main())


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
    monkeypatch.setattr(cluster, "CLOSE_SECONDS", 0.05)
    assert not run_sync(open_and_leave())
    assert closed.wait(10)


def test_a_result_can_be_fetched_though_every_request_is_stuck():
    async def fetch():
        private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
        async with (
            LocalCluster(n_workers=1, protocol="tcp", asynchronous=True, **private) as local,
            Client(local, asynchronous=True, set_as_default=False) as client,
        ):
            while not client._gather_semaphore.locked():
                await client._gather_semaphore.acquire()
            wait = asyncio.ensure_future(client.submit(abs, -1).result())
            assert not (await asyncio.wait([wait], timeout=0.3))[0]
            dask_internals.allow_another_fetch(client)
            return await asyncio.wait_for(wait, 30)

    assert asyncio.run(fetch()) == 1
