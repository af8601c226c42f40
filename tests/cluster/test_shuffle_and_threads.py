"""A shuffle uses every worker that it is given, and threads are used again by later commands."""

import asyncio
import math
import threading
import time

from distributed import Client, LocalCluster, get_worker

import seriatim
from seriatim.projection.model import Model
from seriatim.runtime.shuffle import shuffle
from seriatim.runtime.threads import DaemonThreads
from support import one_plan

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}


def labelled_pieces(item):
    return [(item, position, get_worker().address) for position in range(4)]


def slow_pieces(item):
    time.sleep(0.5)
    return [item]


def test_a_shuffle_regroups_pieces_on_all_its_workers_or_gives_none():
    async def main():
        options = {"processes": False, "asynchronous": True, "scheduler_kwargs": {"dashboard": False}}
        async with (
            LocalCluster(n_workers=2, threads_per_worker=4, **options, **LOOPBACK) as cluster,
            Client(cluster, asynchronous=True, set_as_default=False) as client,
        ):
            workers = {worker.address for worker in cluster.workers.values()}
            found = await shuffle(client, "test", labelled_pieces, list, "abcd", workers, 600)
            for position, pieces in enumerate(found):
                assert [piece[:2] for piece in pieces] == [(item, position) for item in "abcd"]
            assert {address for _, _, address in found[0]} == workers
            assert await shuffle(client, "test", labelled_pieces, math.sqrt, "abcd", workers, 600) is None
            assert await shuffle(client, "test", {}.get, list, "ab", workers, 600) is None
            assert await shuffle(client, "test", slow_pieces, list, "a", workers, 0.01) is None

    asyncio.run(main())


def test_a_call_never_waits_for_a_busy_thread_and_takes_the_oldest_idle_one():
    threads, release = DaemonThreads(), threading.Event()
    first = threads.submit(lambda: release.wait(600) and threading.get_ident())
    second = threads.submit(threading.get_ident).result()
    release.set()
    assert first.result() != second
    assert isinstance(threads.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
    assert threads.submit(threading.get_ident).result() == first.result()


def test_a_later_valuation_projects_on_the_thread_of_an_earlier_one(monkeypatch):
    used, totals = [], Model.totals

    def noting(*arguments, **options):
        used.append(threading.current_thread())
        return totals(*arguments, **options)

    monkeypatch.setattr(Model, "totals", noting)
    for _ in range(2):
        seriatim.value(one_plan(), workers=1)
    assert len(used) == 2 and used[0] is used[1]
