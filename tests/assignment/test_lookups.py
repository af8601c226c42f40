"""Look-ups run together under a cap, and any failure fails closed."""

import asyncio
import contextlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace

import pytest
from distributed import Semaphore

from assignment.support import DAY, Remote, claims, frame, outcomes, raising, rationales, roster, run, shares
from seriatim.assignment import (
    Claim,
    Refused,
    Roster,
    Settings,
    Unavailable,
    assign_async,
    explain,
    summarize,
    verify_ledger,
)
from seriatim.assignment.lookups import open_lookups
from seriatim.errors import InputError, RunError
from seriatim.runtime.cluster import connect

FOREVER = 3600
LOOKUPS = ["skills", "workload", "licenses", "conflicts"]


@pytest.fixture(scope="module")
def facts():
    return roster("a", "b")


def test_the_four_run_together_and_the_roster_wide_ones_once(facts, ledger):
    one = Remote(facts, lambda *call: 0.05)
    run(claims(1), one, ledger)
    assert one.most_in_flight == 4

    many = Remote(facts, lambda *call: 0.01)
    run(claims(150, "D"), many, ledger)
    assert many.calls == {"skills": 1, "workload": 1, "licenses": 1, "conflicts": 150}
    assert many.most_in_flight == 64


def test_the_cap_holds_in_one_event_loop_after_another(facts, ledger):
    source = Remote(facts, lambda *call: 0.002)
    for prefix in "CD":
        assert shares(run(claims(20, prefix), source, ledger, max_concurrency=2)) == {"a": 10, "b": 10}
    assert source.most_in_flight == 2


@pytest.mark.parametrize("failing", LOOKUPS)
def test_one_failure_cancels_the_other_three_and_is_named(failing, facts, ledger):
    def delay(name, *claim):
        return 0.02 if name == failing else FOREVER

    source = Remote(facts, delay, **{failing: raising(Refused("no"))})
    batch = run(claims(1), source, ledger, timeout=FOREVER)
    assert batch.decisions.rows() == [("C0000", None, "facts_unavailable", f"Lacks facts from {failing}: no")]
    assert source.cancelled == set(LOOKUPS) - {failing}
    assert source.calls == dict.fromkeys(LOOKUPS, 1)
    assert verify_ledger(ledger).entry == 1


def test_claims_that_hang_or_fail_do_not_stop_the_batch_and_are_tried_next_time(facts, ledger):
    def conflicts(claim):
        return raising(KeyError())() if claim.claim_id == "C0001" else facts.conflicts(claim)

    def delay(name, claim=None):
        return FOREVER if claim and claim.claim_id == "C0000" else 0

    batch = run(claims(6), Remote(facts, delay, conflicts=conflicts), ledger, timeout=0.2)
    assert list(outcomes(batch).values()) == ["facts_unavailable"] * 2 + ["a", "b", "a", "b"]
    assert batch.decisions["rationale"][0] == "Lacks facts from conflicts: timed out"
    assert outcomes(run([], facts, ledger)) == {"C0000": "a", "C0001": "b"}


@pytest.mark.parametrize(("failures", "outcome"), [(3, "a"), (4, "facts_unavailable")])
def test_a_transient_error_gets_four_tries(failures, outcome, facts, ledger):
    replies = iter([raising(ConnectionResetError())] * failures + [facts.skills])
    assert shares(run(claims(1), Remote(facts, skills=lambda: next(replies)()), ledger)) == {outcome: 1}


def test_a_hung_service_trips_the_breaker_instead_of_timing_out_every_claim(facts, ledger):
    source = Remote(facts, lambda name, *claim: FOREVER if claim else 0)
    batch = run(claims(2000), source, ledger, timeout=0.2)
    assert shares(batch) == {"facts_unavailable": 2000}
    assert rationales(batch) == {"Lacks facts from conflicts: timed out"}
    assert source.calls["conflicts"] <= (64 + 16) * 4


def test_scattered_failures_do_not_trip_the_breaker(facts, ledger):
    def conflicts(claim):
        return raising(Unavailable())() if claim.claim_id.endswith("7") else facts.conflicts(claim)

    batch = run(claims(200), Remote(facts, conflicts=conflicts), ledger, max_concurrency=4)
    assert shares(batch) == {"a": 90, "b": 90, "facts_unavailable": 20}


def test_the_deadline_bounds_a_look_up_whatever_its_timeout(facts, ledger):
    source = Remote(facts, lambda *call: FOREVER)
    batch = run(claims(3), source, ledger, timeout=FOREVER, deadline=0.05, max_concurrency=1)
    assert shares(batch) == {"facts_unavailable": 3}


def test_a_bug_in_a_source_is_raised_as_itself(facts, ledger):
    for name in "skills", "conflicts":
        with pytest.raises(AttributeError, match="oops"):
            run(claims(3), Remote(facts, **{name: raising(AttributeError("oops"))}), ledger)


def test_another_librarys_message_stays_off_the_ledger(facts, ledger):
    batch = run(claims(1), Remote(facts, skills=raising(RuntimeError("password=hunter2"))), ledger)
    assert rationales(batch) == {"Lacks facts from skills: RuntimeError"}
    assert b"hunter2" not in ledger.read_bytes()


def test_cancelling_a_batch_cancels_its_calls_and_records_no_failure(facts, ledger):
    source = Remote(facts, lambda *call: FOREVER)

    async def cancel():
        task = asyncio.create_task(assign_async(frame(claims(5)), source, ledger, create_ledger=True, on=DAY))
        while source.in_flight < 8:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert source.in_flight == 0

    asyncio.run(cancel())
    assert verify_ledger(ledger).entry == 0


def test_silence_about_an_adjuster_excludes_them(facts, ledger):
    def conflicts(claim):
        return {
            "claim_id": claim.claim_id,
            "clear": ["b"] if claim.claim_id == "C0000" else [],
            "conflicted": [],
        }

    batch = run(claims(2), Remote(facts, conflicts=conflicts), ledger)
    assert outcomes(batch) == {"C0000": "b", "C0001": "facts_unavailable"}
    assert explain(ledger, "C0000").exclusions == {"a": ["not screened for conflicts"]}
    assert verify_ledger(ledger).entry == 2


def test_a_missing_workload_is_unknown_not_zero_and_a_stranger_is_no_candidate(facts, ledger):
    rows = [
        {"adjuster_id": id, "open_claims": load, "capacity": 9} for id, load in [("b", 8), ("stranger", 0)]
    ]
    assert shares(run(claims(1), Remote(facts, workload=lambda: {"adjusters": rows}), ledger)) == {"b": 1}
    assert explain(ledger, "C0000").exclusions == {"a": ["workload unknown"]}


@pytest.mark.parametrize(
    ("name", "reply", "cause"),
    [
        ("workload", {"adjusters": [{"adjuster_id": "a", "open_claims": -1, "capacity": 9}]}, "open_claims"),
        ("workload", {"adjusters": [{"adjuster_id": "a", "open_claims": 0, "capacity": 9}] * 2}, "twice"),
        ("skills", {"adjusters": [{"adjuster_id": "a", "authority": 5}, {"adjuster_id": "b"}]}, "authority"),
        (
            "licenses",
            {"as_of": None, "licenses": [{"adjuster_id": "a", "state": "TX", "expiry": ""}]},
            "expiry",
        ),
        ("licenses", {"as_of": "2026-08-27", "licenses": []}, "older than max_license_age_days (7)"),
        ("conflicts", {"claim_id": "other", "clear": ["a", "b"], "conflicted": []}, "another claim"),
        ("conflicts", {"claim_id": "C0000", "clear": ["a", "b"]}, "conflicted"),
        ("conflicts", None, "bad reply"),
    ],
)
def test_a_bad_or_stale_reply_decides_nothing(name, reply, cause, facts, ledger):
    batch = run(claims(1), Remote(facts, **{name: lambda *claim: reply}), ledger)
    ((_, owner, queue, rationale),) = batch.decisions.rows()
    assert (owner, queue) == (None, "facts_unavailable")
    assert name in rationale and cause in rationale


def test_a_blocking_client_is_called_from_several_threads_at_once(facts, ledger):
    meeting = threading.Barrier(4, timeout=30)

    class Mixed(Roster):
        def __init__(self):
            vars(self).update(vars(facts))

        def conflicts(self, claim):
            meeting.wait()
            return {"claim_id": claim.claim_id, "clear": ["b"], "conflicted": ["a"]}

    assert shares(run(claims(8), Mixed(), ledger, max_concurrency=4, timeout=30)) == {"b": 8}


def test_a_blocking_call_that_hangs_keeps_its_place_under_the_cap(facts, ledger):
    started, end = [], threading.Event()

    def conflicts(claim):
        started.append(claim)
        end.wait()

    source = SimpleNamespace(
        skills=facts.skills, workload=facts.workload, licenses=facts.licenses, conflicts=conflicts
    )
    try:
        assert shares(run(claims(6), source, ledger, max_concurrency=3, timeout=0.05)) == {
            "facts_unavailable": 6
        }
        assert len(started) == 3
    finally:
        end.set()


@contextlib.asynccontextmanager
async def semaphore(client, leases):
    """Yield the semaphore that batches share by default, as another program would open it."""
    shared = await Semaphore(leases, "seriatim-lookups", scheduler_rpc=client.scheduler, loop=client.loop)
    try:
        yield shared
    finally:
        await shared.close()


@pytest.fixture
def with_scheduler():
    """Runs `work(address)` in a thread beside a scheduler, then counts the leases that it left behind."""

    def beside(work):
        async def main():
            async with connect(threads=1) as client, semaphore(client, 5) as leases:
                result = await asyncio.to_thread(work, client.scheduler.address)
                assert await leases.get_value() == 0
                return result

        return asyncio.run(main())

    return beside


def test_routers_share_one_cap_through_a_dask_scheduler(facts, ledger, with_scheduler):
    source = Remote(facts, lambda *call: 0.02)

    def two_routers(address):
        def route(prefix):
            return shares(run(claims(50, prefix), source, ledger, scheduler=address, max_concurrency=5))

        with ThreadPoolExecutor() as threads:
            return sum(threads.map(route, "CD"), Counter())

    assert with_scheduler(two_routers) == {"a": 50, "b": 50}
    assert 1 < source.most_in_flight <= 5


def test_another_cap_under_the_same_name_is_refused(facts, ledger, with_scheduler):
    with pytest.raises(InputError, match="another limit"):
        with_scheduler(lambda address: run(claims(1), facts, ledger, scheduler=address, max_concurrency=6))


def test_a_call_cancelled_while_it_waits_leaves_no_lease(facts):
    source, settings = Remote(facts), Settings(max_concurrency=1)

    async def main():
        async with connect(threads=1) as client, semaphore(client, 1) as other:
            async with open_lookups(source, DAY, settings, client) as lookups, other:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(lookups.fetch(Claim("1", "TX", datetime(2026, 9, 1))), 0.1)
                assert not source.calls
            return await other.get_value()

    assert asyncio.run(main()) == 0


def test_losing_the_scheduler_stops_the_run_rather_than_blaming_a_service(facts, ledger, monkeypatch):
    monkeypatch.setattr("seriatim.runtime.cluster.CONNECT_SECONDS", 3)

    async def main():
        source = Remote(facts, lambda *call: 0.05)
        async with connect(threads=1) as client:
            options = {"on": DAY, "create_ledger": True, "scheduler": client, "max_concurrency": 2}
            routing = asyncio.create_task(assign_async(frame(claims(5000)), source, ledger, **options))
            while not source.calls:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        await routing

    with pytest.raises(RunError, match=r"scheduler was lost.\nWhat was recorded stands"):
        asyncio.run(main())
    assert summarize(ledger).queues == {}
