"""A router that stays open: its facts, its queues and its claims from many threads."""

import asyncio
import contextlib
import json
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import pytest

from assignment.support import (
    DAY,
    Remote,
    adjuster,
    claim,
    claims,
    eventually,
    outcomes,
    raising,
    roster,
    run,
    write_roster,
)
from seriatim.assignment import AsyncRouter, ClaimConflict, Router, Settings, Unavailable, verify_ledger
from seriatim.errors import InputError


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for name in "router.POLL", "reloading.SETTLE", "lookups.FAILURE", "guards.BREAKER":
        monkeypatch.setattr(f"seriatim.assignment.{name}_SECONDS", 0.02)
    monkeypatch.setattr("seriatim.assignment.retries.FIRST_WAIT", 0.02)
    monkeypatch.setattr("seriatim.assignment.retries.LONGEST_WAIT", 0.2)


def opened(source, ledger, **options):
    return Router(source, ledger, **{"create_ledger": True, "on": DAY, "timeout": 30} | options)


def owner_of(router, claim_id):
    return eventually(lambda: router.history(claim_id)[-1].adjuster_id)


def test_claims_sent_in_a_batchs_order_get_its_decisions(ledger, tmp_path):
    facts = roster(adjuster("a", 1, 4), adjuster("b", 0, 3), conflicts=[("C0000", "b")])
    with opened(facts, ledger) as router:
        entries = [router.submit(row) for row in claims(8)]
    batch = run(claims(8), facts, tmp_path / "batch.db")
    assert [(e.claim_id, e.adjuster_id, e.queue, e.rationale) for e in entries] == batch.decisions.rows()
    with pytest.raises(InputError, match="not open"):
        router.submit(claim("late"))


def test_many_threads_share_one_cap_and_each_claim_gets_one_answer(any_ledger):
    source = Remote(roster(adjuster("a", capacity=10), adjuster("b", capacity=10)), lambda *call: 0.01)
    with opened(source, any_ledger, max_concurrency=3) as router, ThreadPoolExecutor(16) as threads:
        entries = list(threads.map(router.submit, [row for row in claims(25) for _ in range(2)]))
        with pytest.raises(ClaimConflict, match="severity"):
            router.submit(claim("C0000", severity=3))
    assert entries[::2] == entries[1::2]
    assert (
        sorted(entry.adjuster_id or entry.queue for entry in entries[::2])
        == ["a"] * 10 + ["at_capacity"] * 5 + ["b"] * 10
    )
    assert (source.most_in_flight, source.calls["licenses"], verify_ledger(any_ledger).entry) == (3, 1, 25)


def test_requests_that_share_a_transaction_are_each_answered_as_if_alone(any_ledger):
    async def run_together():
        async with AsyncRouter(roster("a"), any_ledger, create_ledger=True, on=DAY) as router:
            await router.submit(claim("1"))
            rows = [claim("7"), claim("007"), claim("8"), claim("8", severity=3), claim("9")]
            requests = [*map(router.submit, rows), *map(router.close, ["1", "unknown", "1"])]
            return await asyncio.gather(*requests, return_exceptions=True)

    answers = [getattr(answer, "outcome", type(answer).__name__) for answer in asyncio.run(run_together())]
    assert sorted(answers[:2]) == sorted(answers[2:4]) == ["ClaimConflict", "assigned to a"]
    assert answers[4:] == ["assigned to a", "closed", "UnknownClaim", "closed"]
    assert verify_ledger(any_ledger).entry == 5


def test_closes_that_wait_for_the_ledger_do_not_hold_up_a_reader(ledger):
    async def read_while_locked():
        async with AsyncRouter(roster("a"), ledger, create_ledger=True, on=DAY) as router:
            await router.submit(claim("1"))
            with contextlib.closing(sqlite3.connect(ledger)) as other:
                other.execute("BEGIN IMMEDIATE")
                closes = asyncio.gather(*(router.close("1") for _ in range(40)))
                before = await asyncio.wait_for(router.history("1"), 60)
            return before[-1].adjuster_id, {entry.entry for entry in await closes}

    assert asyncio.run(read_while_locked()) == ("a", {2})


def test_two_routers_admit_only_one_spelling_of_an_id(any_ledger):
    facts, both_admitted = roster("a"), threading.Barrier(2)

    class Meeting(Remote):
        def conflicts(self, claim):
            both_admitted.wait(60)
            return facts.conflicts(claim)

    with (
        opened(Meeting(facts), any_ledger) as one,
        opened(Meeting(facts), any_ledger) as other,
        ThreadPoolExecutor(2) as threads,
    ):
        sent = threads.submit(one.submit, claim("7")), threads.submit(other.submit, claim("007"))
        assert {type(each.exception()) for each in sent} == {type(None), ClaimConflict}
    assert verify_ledger(any_ledger).entry == 1


def test_freed_room_goes_to_the_first_claim_that_fits_it_for_one_call(ledger):
    facts = roster(
        adjuster("junior", capacity=1, authority=100), adjuster("senior", capacity=0, authority=900)
    )
    large = [row | {"estimate": 500, "severity": 3} for row in claims(50)]
    small = [
        claim(id, estimate=100, severity=n) for id, n in [("held", 5), ("barred", 2), ("x", 1), ("w", 0)]
    ]
    with opened(source := Remote(facts), ledger) as router:
        source.replacements["conflicts"] = lambda c: {
            "claim_id": c.claim_id,
            "clear": ["junior", "senior"],
            "conflicted": ["junior"] * (c.claim_id == "barred"),
        }
        assert [router.submit(row).queue for row in small + large] == [None] + ["at_capacity"] * 53
        router.close("held")
        assert (owner_of(router, "x"), source.calls["conflicts"]) == ("junior", 55)


def test_a_claim_that_was_queued_under_other_facts_is_tried_again(ledger):
    with opened(roster("a"), ledger) as router:
        assert router.submit(claim("1", loss_state="LA")).queue == "no_eligible_adjuster"
        assert outcomes(run([claim("2")], roster("a", licenses=[]), ledger)) == {"2": "no_eligible_adjuster"}
        assert owner_of(router, "2") == "a"


def test_a_long_queue_costs_no_calls_until_there_is_room_and_then_few(ledger):
    facts = roster(adjuster("a", capacity=1))
    assert outcomes(run(claims(501), facts, ledger))["C0500"] == "at_capacity"
    with opened(source := Remote(facts), ledger) as router:
        assert router.submit(claim("new")).queue == "at_capacity"
        assert source.calls["conflicts"] == 1
        router.close("C0000")
        assert owner_of(router, "C0001") == "a"
        with opened(facts, ledger) as other:  # capacity that another process frees counts too
            assert source.calls["conflicts"] <= 3
            other.close("C0001")
        assert owner_of(router, "C0002") == "a"
    assert source.calls["conflicts"] <= 6


def test_freed_room_goes_to_the_claim_that_has_waited(ledger, monkeypatch):
    monkeypatch.setattr("seriatim.assignment.router.POLL_SECONDS", 3600)
    monkeypatch.setattr("seriatim.assignment.retries.GIVE_WAY_SECONDS", 60)
    with opened(roster(adjuster("a", capacity=1)), ledger) as router:
        assert [router.submit(claim(id)).adjuster_id for id in "12"] == ["a", None]
        router.close("1")
        assert (router.submit(claim("3")).queue, router.history("2")[-1].adjuster_id) == ("at_capacity", "a")


def test_claims_are_placed_when_a_service_recovers_though_some_always_fail(ledger):
    facts, down = roster("a"), [True]

    def conflicts(claim):
        return raising(Unavailable())() if down or claim.claim_id < "C0012" else facts.conflicts(claim)

    with opened(Remote(facts, conflicts=conflicts), ledger, settings=Settings(retry_wait=0.001)) as router:
        assert {router.submit(row).queue for row in claims(20)} == {"facts_unavailable"}
        assert router.problems() == {"conflicts": "unavailable"}
        down.clear()
        assert [owner_of(router, row["claim_id"]) for row in claims(20)[12:]] == ["a"] * 8
    assert verify_ledger(ledger).entry == 28


def test_facts_expire_and_the_same_facts_are_not_recorded_again(ledger):
    source = Remote(roster(adjuster("a", capacity=2)))
    with opened(source, ledger, cache_seconds=0.1) as router:
        first = router.submit(claim("1"))
        eventually(lambda: source.calls["workload"] > 3)
        assert router.submit(claim("2")).snapshot == first.snapshot
        assert router.submit(claim("3")).queue == "at_capacity"
        source.facts = roster(adjuster("a", capacity=3))
        assert owner_of(router, "3") == "a"
        source.replacements["licenses"] = raising(KeyError())
        time.sleep(0.1)
        assert router.submit(claim("4")).rationale == "Lacks facts from licenses: KeyError"


def test_the_day_moves_on_at_midnight(ledger, monkeypatch):
    class Calendar(date):
        today = classmethod(lambda _: day)

    day = DAY
    monkeypatch.setattr("seriatim.assignment.lookups.date", Calendar)
    licenses = [
        {"adjuster_id": "a", "state": "TX", "expires": str(DAY)},
        {"adjuster_id": "b", "state": "LA", "starts": str(DAY + timedelta(1))},
    ]
    with opened(roster("a", "b", licenses=licenses), ledger, on=None) as router:
        assert router.submit(claim("1")).adjuster_id == "a"
        assert router.submit(claim("2", loss_state="LA")).queue == "no_eligible_adjuster"
        day += timedelta(1)
        assert router.submit(claim("3")).queue == "no_eligible_adjuster"
        assert owner_of(router, "2") == "b"


def test_an_edit_counts_for_the_next_claim_and_a_half_saved_roster_decides_nothing(ledger, tmp_path):
    folder = write_roster(tmp_path / "roster")
    with opened(folder, ledger) as router:
        write_roster(folder, conflicts="1,a\n7,a\n")
        assert router.submit(claim("1")).adjuster_id == "b"
        assert "spells this claim's id another way" in router.submit(claim("007")).rationale

        (folder / "adjusters.csv").write_text("adjuster_id,open_claims,capacity\na,0")
        assert router.submit(claim("2")).queue == "facts_unavailable"
        assert "adjusters.csv" in router.problems()["roster"]
        write_roster(folder)
        assert {owner_of(router, "2"), owner_of(router, "007")} <= {"a", "b"}

        assert router.submit(claim("3", loss_state="CO")).queue == "no_eligible_adjuster"
        write_roster(folder, conflicts="3,a\n")
        assert eventually(lambda: router.history("3")[-1].screening.conflicted) == ("a",)
        write_roster(folder)
        (folder / "settings.toml").write_text('exempt_states = ["CO"]')
        assert owner_of(router, "3") == "b" and router.problems() == {}


def test_a_roster_that_would_count_claims_twice_queues_them_or_is_refused_at_the_start(ledger, tmp_path):
    folder = write_roster(tmp_path / "roster")
    with opened(folder, ledger) as router:
        router.submit(claim("1"))
        (folder / "adjusters.csv").write_text("adjuster_id,open_claims,capacity\na,1,5\nb,0,5\n")
        assert router.submit(claim("2")).queue == "facts_unavailable"
        assert "ledger_through" in router.problems()["roster"]
    with pytest.raises(InputError, match="ledger_through"), opened(folder, ledger):
        pass


def test_every_entry_is_published_by_the_time_that_the_router_closes(ledger, tmp_path):
    file = tmp_path / "messages.jsonl"
    with opened(roster("a"), ledger, publish=file) as router:
        router.submit(claim("1"))
        eventually(file.exists)
        router.close("1")
    assert [json.loads(line)["action"] for line in file.read_text().splitlines()] == ["assign", "close"]
