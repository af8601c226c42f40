"""Clients and cluster objects of the user's own."""

import asyncio

import pytest
from distributed import Client, Security

import seriatim
from cluster.rig import local_cluster, until
from seriatim import InputError, RunError
from seriatim.runtime.worker import Performer


def test_a_client_or_its_cluster_is_used_and_left_as_it_was(value, digest):
    with local_cluster(2) as cluster, Client(cluster) as client:
        assert value(scheduler=client).digest == value(scheduler=cluster, out=None).digest == digest
        assert Client.current() is client
        until(lambda: not cluster.scheduler.tasks)
        assert not cluster.scheduler.extensions["semaphores"].max_leases
        assert client.submit(int, "7").result() == 7
    with pytest.raises(InputError, match="closed"):
        value(scheduler=client, out=None)


def test_an_asynchronous_client(valuation, digest):
    async def main():
        async with local_cluster(asynchronous=True) as cluster, Client(cluster, asynchronous=True) as client:
            return await seriatim.value_async(valuation, scheduler=client, progress=False)

    assert asyncio.run(main()).digest == digest


def test_tls(value, digest):
    with (
        local_cluster(protocol="tls://", security=Security.temporary()) as cluster,
        Client(cluster) as client,
    ):
        assert value(scheduler=client).digest == value(scheduler=cluster, out=None).digest == digest
        with pytest.raises(InputError, match="TLS settings"):
            value(scheduler=cluster.scheduler_address, out=None)


def test_an_adaptive_cluster_grows_from_nothing(value, digest, events):
    with local_cluster(0) as cluster:
        cluster.adapt(minimum=0, maximum=3, interval="100ms", target_duration="100ms")
        assert value(scheduler=cluster, chunk_rows=3).digest == digest
        until(lambda: not cluster.scheduler.tasks)
    assert len({event.worker for event in events.named("chunk computed")}) > 1


def test_a_cluster_without_workers(value):
    with local_cluster(0) as cluster, pytest.raises(RunError, match=r"No Dask worker joined within 0\.2 s"):
        value(scheduler=cluster, patience=0.2)


def test_scenarios_reach_each_worker_once(value, events, monkeypatch):
    arrivals = []

    def arrive(performer, state):
        arrivals.append(state)
        vars(performer).update(state)

    monkeypatch.setattr(Performer, "__setstate__", arrive, raising=False)
    with local_cluster(3) as cluster:
        value(scheduler=cluster)
    assert len(arrivals) == len({event.worker for event in events.named("chunk computed")}) == 3


def test_memory_sets_how_many_chunks_a_worker_runs(value):
    with local_cluster(threads=8, memory_limit="100GB") as cluster:
        roomy = value(scheduler=cluster, out=None).manifest.execution
        assert roomy["slots_per_worker"] == roomy["max_concurrency"] == 8
        [worker] = cluster.scheduler.workers.values()

        worker.memory_limit = int((roomy["worker_bytes"] - 4.5 * roomy["chunk_bytes"]) / 0.75)
        assert value(scheduler=cluster, out=None).manifest.execution["slots_per_worker"] == 3

        worker.memory_limit = 100_000_000
        with pytest.raises(InputError, match=r"needs a worker with .* but the largest has 100\.0 MB"):
            value(scheduler=cluster)
