"""Retries, deadlines and caps, seen from inside the workers."""

import asyncio
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import get_worker

import seriatim
from cluster.rig import CHUNKS, Command, local_cluster, until
from seriatim import InputError, RunError
from seriatim.projection.passes import PHASES
from seriatim.runtime import worker
from seriatim.runtime.cluster import Watch, Worker
from seriatim.runtime.concurrency import background


def fail(error):
    raise error


def test_a_transient_failure_heals_on_the_fourth_try(before_chunk, value, events, digest):
    tries = before_chunk(lambda chunk, n: chunk == 5 and n < 4 and fail(ConnectionResetError("reset")))
    assert value().digest == digest
    assert tries == dict.fromkeys(range(CHUNKS), 1) | {5: 4}
    assert {event.chunk: event.tries for event in events.named("chunk computed")} == tries


def test_there_is_no_fifth_try(before_chunk, value):
    tries = before_chunk(lambda chunk, _: chunk == 5 and fail(ConnectionResetError("reset")))
    with pytest.raises(RunError, match=r"Chunk 5 \(policies 51 to 60 of .*\) failed 4 times; .* reset"):
        value()
    assert tries[5] == 4


def test_a_deterministic_error_fails_at_once(before_chunk, value, capfd):
    tries = before_chunk(lambda chunk, _: chunk == 5 and fail(KeyError("typo")))
    with pytest.raises(RunError, match=r"Chunk 5 \(policies 51 to 60 of .*\) failed on worker .*typo"):
        value()
    assert tries[5] == 1
    assert capfd.readouterr().err == ""


def test_a_retry_goes_to_another_worker(before_chunk, value, events, digest):
    def broken_mount(*_):
        if get_worker().name == 0:
            raise OSError("stale file handle")

    tries = before_chunk(broken_mount)
    with local_cluster(2) as cluster:
        assert value(scheduler=cluster).digest == digest
    assert max(tries.values()) == 2


def test_a_hung_chunk_is_tried_again(before_chunk, value, events, digest):
    def hang(chunk, tries):
        if (chunk, tries) == (5, 1):
            released.wait(120)

    released = threading.Event()
    events.at("chunk computed", CHUNKS, released.set)
    before_chunk(hang)
    assert value(workers=2, patience=2).digest == digest
    assert "Chunk 5 (policies 51 to 60" in events.warnings
    assert "did not finish it in" in events.warnings


def test_no_deadline_passes_while_a_worker_compiles(before_chunk, value, events, digest):
    def compile_slowly(chunk, _):
        if chunk == 0:
            worker.begin_phase("compile")
            time.sleep(7)

    tries = before_chunk(compile_slowly)
    assert value(workers=1, patience=4, chunk_rows=40).digest == digest
    assert tries == dict.fromkeys(range(3), 1)
    assert not events.warnings


def test_a_worker_that_froze_while_compiling_stops_no_clock(monkeypatch):
    async def frozen(*_):
        return [Worker("frozen", 1, 10**9, 1.0, True), Worker("idle", 1, 10**9, last_seen=time.time())]

    async def main():
        watch = Watch(None, patience=0.08)
        async with background(watch.run()):
            await asyncio.wait_for(watch.sleep_past_compiling(0.1), 60)
            return "overdue"

    monkeypatch.setattr("seriatim.runtime.cluster.list_workers", frozen)
    assert asyncio.run(main()) == "overdue"


def test_a_chunk_that_always_hangs_ends_the_command(processes, valuation, out):
    hanging = (
        "import threading; from seriatim.projection.passes import Pass; from seriatim.cli import main; "
        "Pass.read = lambda *_: threading.Event().wait(); main()"
    )
    arguments = "value", valuation, "--out", out, "--workers", 1, "--patience", 2, "--log", "json"
    status, said = Command(
        processes.start(sys.executable, "-c", hanging, *arguments, stderr=subprocess.PIPE)
    ).end()
    assert status == 1
    assert re.match(r"Chunk 0 .* failed 4 times; the last time, worker .* did not finish it in", said)


@pytest.fixture
def most_at_once(before_chunk):
    running, seen = set(), []

    def linger(*_):
        running.add(threading.get_ident())
        time.sleep(0.15)
        seen.append(len(running))
        running.remove(threading.get_ident())

    before_chunk(linger)
    return lambda: max(seen)


@pytest.mark.parametrize(
    ("options", "expected"), [({"workers": 3}, 3), ({"workers": 6, "max_concurrency": 2}, 2)]
)
def test_threads_and_the_cap_set_the_chunks_in_flight(options, expected, most_at_once, value):
    assert value(**options).manifest.execution["max_concurrency"] == most_at_once() == expected


def test_runs_share_a_named_cap(most_at_once, value, digest):
    with local_cluster(threads=8) as cluster, ThreadPoolExecutor() as threads:
        shared = {"scheduler": cluster, "out": None, "semaphore": "close", "chunk_rows": 20}
        runs = [threads.submit(value, max_concurrency=2, **shared) for _ in range(3)]
        assert [run.result().digest for run in runs] == [digest] * 3
        assert most_at_once() == 2
        with pytest.raises(InputError, match="close exists on this scheduler with another limit"):
            value(max_concurrency=3, **shared)


def test_cancelled_runs_leave_no_lease_or_task(before_chunk, valuation, events):
    released = threading.Event()
    tries = before_chunk(lambda *_: released.wait(120))

    async def main():
        shared = {"scheduler": cluster, "semaphore": "close", "max_concurrency": 2, "progress": False}
        runs = [asyncio.create_task(seriatim.value_async(valuation, chunk_rows=10, **shared)) for _ in "ab"]
        await asyncio.to_thread(until, lambda: tries.total() == 2 and len(events.named("run planned")) == 2)
        for run in runs:
            run.cancel()
        await asyncio.wait(runs)
        await asyncio.sleep(0.7)  # a request that was left waiting would be granted by now

    with local_cluster(threads=4) as cluster:
        asyncio.run(main())
        released.set()
        assert not cluster.scheduler.extensions["semaphores"].leases["close"]
        until(lambda: not cluster.scheduler.tasks)


def test_a_chunks_event_has_its_hashes_and_timings_that_add_up(value, events):
    chunks = value().manifest.chunks
    computed = sorted(events.named("chunk computed"), key=lambda event: event.chunk)
    assert [(e.input_hash, e.output_hash) for e in computed] == [
        (c.input_hash, c.output_hash) for c in chunks
    ]
    for event in computed:
        phases = [getattr(event, f"{phase}_seconds") for phase in PHASES]
        assert min(phases) > 0
        assert sum(phases) == pytest.approx(event.seconds, abs=1e-5)
