"""Clients and cluster objects of the user's own."""

import asyncio
import copy
import time

import dask
import pytest
from distributed import Client, Event, Security, get_worker, span

import seriatim
from cluster.rig import CHUNKS, local_cluster, until
from filed.test_filing_rules import filing
from seriatim import InputError, RunError
from seriatim.projection.passes import Pass
from seriatim.runtime import executor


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


def test_an_adaptive_cluster_grows_from_nothing_on_real_tasks(value, digest, events, before_chunk):
    before_chunk(lambda *_: time.sleep(0.1))
    with local_cluster(0) as cluster:
        cluster.adapt(minimum=0, maximum=3, interval="100ms", target_duration="100ms")
        assert value(scheduler=cluster, chunk_rows=3).digest == digest
        until(lambda: not cluster.scheduler.tasks)
    assert len({event.worker for event in events.named("chunk computed")}) > 1


def test_a_cluster_without_workers(value):
    with local_cluster(0) as cluster, pytest.raises(RunError, match=r"has had no worker for 0\.2 s"):
        value(scheduler=cluster, patience=0.2)


def test_scenarios_reach_each_worker_once(value, events, monkeypatch, before_chunk):
    before_chunk(lambda *_: time.sleep(0.1))
    arrivals = []

    def arrive(job, state):
        arrivals.append(state)
        vars(job).update(state)

    monkeypatch.setattr(Pass, "__setstate__", arrive, raising=False)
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


def test_the_default_client_is_used_unless_workers_are_asked_for(value, events, digest):
    with local_cluster() as cluster, Client(cluster):
        [theirs] = cluster.scheduler.workers
        assert value(out=None).digest == digest
        assert {event.worker for event in events.named("chunk computed")} == {theirs}
        value(out=None, workers=1)
        assert events.named("chunk computed")[-1].worker != theirs


def test_annotations_and_spans_apply(value, events, before_chunk):
    seen = []

    def look(*_):
        task = cluster.scheduler.tasks[get_worker().get_current_task()]
        seen.append((task.priority[0], spans.spans[task.group.span_id].name))

    before_chunk(look)
    with local_cluster(2) as cluster, Client(cluster):
        chosen, spans = max(cluster.scheduler.workers), cluster.scheduler.extensions["spans"]
        with dask.annotate(workers=[chosen], priority=7), span("quarter-end"):
            value()
    assert {event.worker for event in events.named("chunk computed")} == {chosen}
    assert seen == [(-7, ("quarter-end",))] * CHUNKS


def test_the_scheduler_sees_the_tasks_by_run_and_chunk_and_all_that_are_left(value, events, before_chunk):
    def chunk_keys():
        return [key for key in list(cluster.scheduler.tasks) if isinstance(key, tuple)]

    seen = []
    before_chunk(
        lambda chunk, _: chunk or seen.extend(until(lambda: chunk_keys()[CHUNKS - 1 :] and chunk_keys()))
    )
    with local_cluster() as cluster:
        value(scheduler=cluster)
    name = f"seriatim-value-{events.named('run finished')[0].run_id}"
    assert sorted(key[:2] for key in seen) == [(name, chunk) for chunk in range(CHUNKS)]


@pytest.mark.parametrize("chunk_rows", [10, 60, None])
def test_another_users_long_task_does_not_hold_up_the_run(chunk_rows, value, digest, events):
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as other:
        for busy in list(cluster.scheduler.workers):
            release = Event(client=other)
            long_task = other.submit(release.wait, 120, workers=[busy], pure=False)
            until(lambda: other.processing()[busy])  # noqa: B023
            assert value(scheduler=cluster, out=None, chunk_rows=chunk_rows).digest == digest
            assert not long_task.done()
            release.set()
            long_task.result()
    assert not events.warnings


def test_dasks_configuration_is_never_changed(value, before_chunk):
    before, seen = copy.deepcopy(dask.config.config), []
    before_chunk(lambda *_: seen.append(copy.deepcopy(dask.config.config)))
    value()
    assert [*seen, dask.config.config] == [before] * (CHUNKS + 1)


def test_one_command_opens_one_connection(tmp_path, monkeypatch):
    connections, connect = [], executor.connect
    monkeypatch.setattr(executor, "connect", lambda *given: connections.append(given) or connect(*given))
    valuation = filing("term", rows=[{"quota_share": 0.0}, {"quota_share": 0.5}], policy_reserves=True)
    seriatim.value(valuation, tmp_path / "run", progress=False)
    assert len(connections) == 1
    seriatim.verify(tmp_path / "run", recompute=True, progress=False)
    assert len(connections) == 2
