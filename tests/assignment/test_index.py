"""A claim reads and writes as much on a long ledger as on a short one, and the index follows the entries."""

import asyncio
import contextlib
import gc
import hashlib
import json
from random import Random

import pytest
import sqlalchemy

from assignment.support import DAY, Remote, adjuster, claim, claims, outcomes, roster, run, sql
from assignment.test_verification import FORMAT_1_HEAD, restore_format_1
from seriatim.assignment import (
    Claim,
    ClaimConflict,
    LedgerBroken,
    Routing,
    Settings,
    close,
    reindex,
    summarize,
    verify_ledger,
)
from seriatim.assignment.committer import Committer
from seriatim.assignment.ledger import Ledger, open_ledger
from seriatim.assignment.lookups import open_lookups
from seriatim.assignment.notices import parse_claim
from seriatim.assignment.schema import EMPTY_HEAD, Action, chain_hash


def look_up(source, *ids):
    async def fetch():
        async with open_lookups(source, DAY, Settings(), None) as lookups:
            return [await lookups.fetch(parse_claim(claim(id), Routing(), DAY)) for id in ids]

    return asyncio.run(fetch())


class Counts:
    """A source whose workloads can be changed without reading a roster again."""

    def __init__(self, ids, capacity=1000):
        staff = roster(*ids)
        self.skills, self.licenses, self.conflicts = staff.skills, staff.licenses, staff.conflicts
        self.rows = [adjuster(id, 0, capacity, ledger_through=0) for id in ids]

    def workload(self):
        return {"adjusters": self.rows}


@contextlib.contextmanager
def counting_steps():
    """Count the instructions that SQLite runs, which measure its work without a clock."""
    steps = []

    def count(connection, _):
        connection.set_progress_handler(lambda: steps.append(1), 10)

    sqlalchemy.event.listen(sqlalchemy.Engine, "connect", count)
    yield steps
    sqlalchemy.event.remove(sqlalchemy.Engine, "connect", count)


def test_one_more_claim_takes_the_database_no_more_work_on_a_longer_ledger(tmp_path):
    work = []
    for size in 20, 3000:
        ledger = tmp_path / f"{size}.db"
        run(claims(size), roster(adjuster("a", 0, 9999), adjuster("b", 0, 9999)), ledger)
        refreshed = roster(*(adjuster(id, 5, 9999, ledger_through=10) for id in "ab"))
        with counting_steps() as steps:
            batch = run([claim("new"), claim("C0003")], refreshed, ledger)
            close(ledger, "C0004")
        assert batch.summary.load["load"].sum() == size + 1
        work.append(len(steps))
    assert 0 < work[1] < work[0] * 1.1


def test_queued_claims_are_looked_up_again_only_if_they_could_move(ledger):
    rows = [claim(f"P{n}", loss_state="PR") for n in range(50)] + [
        claim(f"E{n}", estimate=n) for n in (20, 30, 40)
    ]
    run(rows, roster(adjuster("a", authority=10)), ledger)
    source = Remote(roster(adjuster("a", authority=10)))
    assert (outcomes(run([claim("new")], source, ledger)), source.calls["conflicts"]) == ({"new": "a"}, 1)
    run([], roster(adjuster("a", authority=10), conflicts=[("E20", "a")]), ledger)
    assert outcomes(run([], roster(adjuster("a", authority=30)), ledger)) == {"E30": "a"}


def test_a_workload_that_changes_for_every_claim_adds_under_2_kb_to_the_file(ledger, monkeypatch):
    source, random, sizes = Counts([f"A{n:04}" for n in range(500)]), Random(1), []
    with open_ledger(ledger, create=True) as opened:
        committer = Committer(opened)
        for number in range(41):
            (entry,) = committer.commit(look_up(source, f"C{number}"))
            sizes.append(ledger.stat().st_size)
            source.rows = [row | {"ledger_through": entry.entry} for row in source.rows]
            for row in random.sample(source.rows, 10):
                row |= {"open_claims": random.randrange(50), "capacity": random.randrange(50, 99)}
    assert (sizes[-1] - sizes[0]) / 40 < 2000
    assert verify_ledger(ledger).entry == 41


def test_committers_that_take_turns_agree_with_a_plain_count(any_ledger, monkeypatch):
    monkeypatch.setattr("seriatim.assignment.snapshots.MAX_REVISIONS", 7)
    source, random, owners, past = Counts("abc", capacity=6), Random(2), {}, [{}]
    with open_ledger(any_ledger, create=True) as one, open_ledger(any_ledger) as other:
        committers = Committer(one), Committer(other)
        for number in range(60):
            committer = random.choice(committers)
            if owners and random.random() < 0.3:
                committer.end(Action.CLOSE, [id := random.choice(sorted(owners))], None, "Closed")
                del owners[id]
            else:
                for row in source.rows:  # the claims system has seen a different part for each adjuster
                    row["ledger_through"] = through = random.randrange(len(past))
                    row["open_claims"] = [*past[through].values()].count(row["adjuster_id"])
                load, expected = min(([*owners.values()].count(id), id) for id in "abc")
                (entry,) = committer.commit(look_up(source, f"C{number}"))
                assert entry.adjuster_id == (expected if load < 6 else None)
                owners |= {entry.claim_id: expected} if load < 6 else {}
            past.append(dict(owners))
    assert verify_ledger(any_ledger).entry == 60


def test_a_committer_forgets_a_transaction_that_failed(any_ledger, monkeypatch):
    staff = roster(adjuster("a", 0, 2))
    with open_ledger(any_ledger, create=True) as opened:
        committer, group = Committer(opened), look_up(staff, "1", "2", "1")
        with monkeypatch.context() as failing, pytest.raises(OSError):
            failing.setattr(Ledger, "insert", lambda *_: open(""))  # noqa: PTH123, SIM115
            committer.commit(group)
        first, second, again = committer.commit(group)
        assert (first.entry, second.adjuster_id, again) == (1, "a", first)
        assert committer.admit(group[0].claim) == first
        for other in Claim("01", *group[0].claim[1:]), group[0].claim._replace(severity=1):
            with pytest.raises(ClaimConflict):
                committer.admit(other)
    assert verify_ledger(any_ledger).entry == 2


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE seriatim_adjusters SET held = 0",
        "UPDATE seriatim_adjusters SET held = 0, entry = 99",
        "DELETE FROM seriatim_loads WHERE entry = 1",
        "DELETE FROM seriatim_claims WHERE queue IS NOT NULL",
        "INSERT INTO seriatim_days VALUES ('2026-09-05', 'a', 1, 9)",
        "UPDATE seriatim_state SET released = 1",
        "DELETE FROM seriatim_state",
    ],
)
def test_an_edited_index_is_found_and_can_be_made_again(statement, any_ledger):
    head = run(claims(3), roster(adjuster("a", 0, 2)), any_ledger).summary.head
    with open_ledger(any_ledger) as opened, opened.transaction() as connection:
        connection.exec_driver_sql(statement)
    with pytest.raises(LedgerBroken, match=r"does not match its entries.*reindex"):
        verify_ledger(any_ledger)
    assert reindex(any_ledger) == head == verify_ledger(any_ledger)


@pytest.mark.parametrize(
    "statement", ["DELETE FROM seriatim_entries", "UPDATE seriatim_entries SET claim_id = 'other'"]
)
def test_a_claim_whose_entry_is_gone_gets_no_second_owner(statement, any_ledger):
    run(claims(4), roster("a"), any_ledger)
    with open_ledger(any_ledger) as opened, opened.transaction() as connection:
        for trigger in ("seriatim_entries_no_update", "seriatim_entries_no_delete") if opened.path else ():
            connection.exec_driver_sql(f"DROP TRIGGER {trigger}")
        if not opened.path:
            connection.exec_driver_sql("DROP TRIGGER append_only ON seriatim_entries")
        connection.exec_driver_sql(f"{statement} WHERE entry = 1")
    with pytest.raises(LedgerBroken, match="an entry that its index lists is missing"):
        run([claim("new"), *claims(1)], roster("a", "b"), any_ledger)
    assert summarize(any_ledger).head.entry == 4


def test_a_batch_leaves_the_garbage_collector_as_it_was(ledger):
    before = gc.get_threshold()
    gc.set_threshold(701)
    run(claims(1), roster("a"), ledger)
    after = gc.get_threshold()
    gc.set_threshold(*before)
    assert after == (701, *before[1:])


def test_the_chain_hashes_every_character_as_the_manual_says():
    cells = [1, None, "".join(map(chr, [*range(0xD800), *range(0xE000, 0x10100), 0x10FFFF]))]
    text = json.dumps([EMPTY_HEAD.hash, *cells], separators=(",", ":"))
    assert chain_hash(EMPTY_HEAD, cells) == hashlib.sha256(text.encode()).hexdigest()


def test_format_1_is_read_unchanged_and_migrated_whole_by_the_first_write(ledger, monkeypatch):
    monkeypatch.setattr("seriatim.assignment.state.SAVE_EVERY", 4)
    restore_format_1(ledger)
    stored, entries = ledger.read_bytes(), sql(ledger, "SELECT * FROM seriatim_entries")
    before = summarize(ledger).to_dict()
    assert [row["load"] for row in before["load"]] == [1, 2, 2] and before["owned"] == 6
    assert outcomes(run([claim("new")], roster("z"), ledger, dry_run=True)) == {"new": "z"}
    assert verify_ledger(ledger).hash == FORMAT_1_HEAD and ledger.read_bytes() == stored

    with open_ledger(ledger) as opened:
        Committer(opened)
    assert sql(ledger, "SELECT format FROM seriatim_ledger") == [(2,)]
    assert sql(ledger, "SELECT * FROM seriatim_entries") == entries
    assert summarize(ledger).to_dict() == before and verify_ledger(ledger).hash == FORMAT_1_HEAD


def test_postgresql_is_migrated_too(postgres):
    head = run(claims(3), roster("a"), postgres).summary.head
    with open_ledger(postgres) as opened, opened.transaction() as connection:
        for table in "claims", "adjusters", "loads", "days", "state", "refused":
            connection.exec_driver_sql(f"DROP TABLE seriatim_{table}")
        connection.exec_driver_sql("UPDATE seriatim_ledger SET format = 1")
    assert run([claim("new")], roster("a"), postgres).summary.load.rows() == [("a", 4, 100)]
    assert verify_ledger(postgres, head.hash).entry == 4
