"""One owner for each claim, load counted once, and routers that take turns."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from assignment.support import (
    DAY,
    Remote,
    adjuster,
    claim,
    claims,
    outcomes,
    raising,
    roster,
    run,
    shares,
    sql,
)
from seriatim.assignment import Refused, explain, export, reassign, summarize, verify_ledger
from seriatim.errors import InputError, RunError


def move(ledger, claim_id, to, source, **options):
    return reassign(
        ledger, claim_id, to, roster=source, **{"by": "lead", "reason": "asked", "on": DAY} | options
    )


def test_resubmitting_returns_the_owner_without_a_look_up_or_new_load(any_ledger):
    first = run(claims(3), roster("a", "b"), any_ledger)
    changed = Remote(roster("z"))
    again = run(claims(3) * 2, changed, any_ledger)
    assert again.decisions.equals(first.decisions)
    assert (again.assigned, again.summary.head, changed.calls) == (0, first.summary.head, {})
    assert again.summary.load.rows() == [("a", 2, 100), ("b", 1, 100)]


def test_an_owned_claim_with_other_content_is_refused(ledger):
    run(claims(1), roster("a"), ledger)
    with pytest.raises(InputError, match=r"loss_state: differs from the ledger.*row 2 \(id C0000"):
        run([claim("new"), claim("C0000", loss_state="LA")], roster("a"), ledger)
    assert verify_ledger(ledger).entry == 1


def test_load_is_counted_once_when_the_workload_catches_up(ledger):
    through = run(claims(4), roster(adjuster("a", 0, 10)), ledger).summary.head.entry
    assert run(claims(2, "D"), roster(adjuster("a", 0, 10)), ledger).summary.load.rows() == [("a", 6, 10)]
    # The claims system now knows of the first four, and has closed one. The next two are still ours to add.
    refreshed = roster(adjuster("a", 3, 10, ledger_through=through))
    assert shares(run(claims(9, "E"), refreshed, ledger)) == {"a": 5, "at_capacity": 4}
    assert verify_ledger(ledger).entry == 15


def test_a_roster_that_is_ahead_of_the_ledger_is_refused(ledger):
    with pytest.raises(InputError, match="ledger_through 7, but the ledger ends at entry 0"):
        run(claims(9), roster(adjuster("a", ledger_through=7)), ledger)


def test_a_queued_claim_keeps_its_age_and_goes_before_newer_ones(any_ledger):
    full, two_places = roster(adjuster("a", 5, 5)), roster(adjuster("a", 5, 7))
    run([claim("y"), claim("z")], full, any_ledger)
    assert run([claim("y")], full, any_ledger).summary.head.entry == 2
    later = [claim("new", reported_at="2026-09-02"), claim("y", reported_at="2026-09-03")]
    assert outcomes(run(later, two_places, any_ledger)) == {"y": "a", "z": "a", "new": "at_capacity"}
    assert outcomes(run(later, two_places, any_ledger)) == {"y": "a", "new": "at_capacity"}
    assert [entry.queue for entry in explain(any_ledger, "z").history] == ["at_capacity", None]
    assert explain(any_ledger, "z", entry=2).exclusions == {"a": ["at capacity"]}
    assert verify_ledger(any_ledger).entry == 5


def test_a_queued_claim_can_be_corrected(ledger):
    run([claim("1", loss_state="XT")], roster("a"), ledger)
    assert outcomes(run([claim("1")], roster("a"), ledger)) == {"1": "a"}


def test_a_waiting_claims_conflict_outlives_the_file_that_named_it(ledger):
    run([claim("1")], roster("a", conflicts=[("1", "a")]), ledger)
    run([], Remote(roster("a"), skills=raising(Refused("down"))), ledger)
    assert outcomes(run([claim("2")], roster("a"), ledger)) == {"2": "a"}
    assert explain(ledger, "1").exclusions == {"a": ["conflict of interest"]}
    assert outcomes(run([claim("1")], roster("a"), ledger)) == {"1": "a"}


def test_a_waiting_claim_whose_new_row_is_set_aside_keeps_its_conflict(ledger, tmp_path):
    run([claim("1")], roster("a", conflicts=[("1", "a")]), ledger)
    batch = run([claim("1", severity="high")], roster("a", "b"), ledger, rejects=tmp_path / "rejects.csv")
    assert outcomes(batch) == {"1": "b"}
    assert explain(ledger, "1").exclusions == {"a": ["conflict of interest"]}


def test_facts_are_stored_once(ledger):
    run(claims(50), roster("a", "b"), ledger)
    assert sql(ledger, "SELECT count(*) FROM seriatim_facts") == [(4,)]
    run(claims(50, "D"), roster(adjuster("b", capacity=99), "a"), ledger)
    assert sql(ledger, "SELECT count(*) FROM seriatim_facts") == [(5,)]  # a revision of the snapshot


def test_a_dry_run_decides_the_same_and_leaves_no_trace(ledger, tmp_path):
    staff = roster("a", "b")
    run(claims(1), staff, ledger, dry_run=True, publish=tmp_path / "messages")
    assert list(tmp_path.iterdir()) == []
    run(claims(1), staff, ledger)
    before = ledger.read_bytes()
    trial = run(claims(4), staff, ledger, dry_run=True)
    assert ledger.read_bytes() == before
    assert trial.decisions.equals(run(claims(4), staff, ledger).decisions)


def test_two_routers_at_once_give_one_owner_each_and_respect_capacity(any_ledger, monkeypatch):
    monkeypatch.setattr("seriatim.assignment.lifecycle.COMMIT_CLAIMS", 10)
    staff, both_have_read = roster(*(adjuster(id, 0, 60) for id in "abcd")), threading.Barrier(2, timeout=60)

    def workload():
        both_have_read.wait()
        return staff.workload()

    def route(own):
        source = Remote(staff, lambda *call: 0.005, workload=workload)
        return outcomes(
            run(claims(100) + claims(100, own), source, any_ledger, timeout=60, max_concurrency=8)
        )

    with ThreadPoolExecutor() as threads:
        one, other = threads.map(route, "DE")
    assert all(one[id] == other[id] for id in one.keys() & other.keys())
    assert Counter((one | other).values()) == dict.fromkeys("abcd", 60) | {"at_capacity": 60}
    assert verify_ledger(any_ledger).entry == export(any_ledger).height == 300


def test_a_reassignment_is_audited_moves_the_load_and_sticks(any_ledger):
    staff = roster("a", adjuster("b", 5, 5))
    run(claims(1), staff, any_ledger)
    entry = move(any_ledger, "C0000", "b", staff, replaces="a")
    assert (entry.previous_adjuster_id, entry.actor, entry.round) == ("a", "lead", 2)
    assert entry.rationale == "Moved from a by lead: asked; licensed in TX; overrides: at capacity"
    assert move(any_ledger, "C0000", "b", staff, replaces="a") == entry
    assert summarize(any_ledger).load.rows() == [("a", 0, 100), ("b", 6, 5)]
    assert outcomes(run(claims(1), staff, any_ledger)) == {"C0000": "b"}
    assert verify_ledger(any_ledger).entry == 2


@pytest.mark.parametrize(
    ("to", "options", "cause"),
    [
        ("unlicensed", {}, "not licensed"),
        ("cousin", {}, "conflict of interest"),
        ("spouse", {}, "conflict of interest"),
        ("stranger", {}, "not on the roster"),
        ("b", {"replaces": "cousin"}, "is with a, not cousin"),
        ("b", {"reason": " "}, "why"),
    ],
)
def test_a_reassignment_cannot_break_the_law_or_go_unexplained(to, options, cause, ledger):
    ids = ["a", "b", "cousin", "spouse", "unlicensed"]
    licenses = [{"adjuster_id": id, "state": "TX"} for id in ids[:-1]]
    run([claim("1")], roster(*ids, licenses=licenses, conflicts=[("1", "cousin")]), ledger)
    with pytest.raises(InputError, match=cause):
        move(ledger, "1", to, roster(*ids, licenses=licenses, conflicts=[("1", "spouse")]), **options)
    assert verify_ledger(ledger).entry == 1


def test_a_reassignment_fails_closed_without_facts(ledger):
    run([claim("1")], roster("a", "b"), ledger)
    with pytest.raises(RunError, match="not moved"):
        move(ledger, "1", "b", Remote(roster("a", "b"), conflicts=raising(Refused("down"))))


def test_a_router_does_not_overwrite_a_managers_choice_made_meanwhile(ledger):
    run([claim("1")], roster(), ledger)
    staff = roster("a", "b")

    def conflicts(claim):
        move(ledger, "1", "b", staff)
        return staff.conflicts(claim)

    assert outcomes(run([], Remote(staff, conflicts=conflicts), ledger, timeout=60)) == {"1": "b"}
    assert verify_ledger(ledger).entry == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("correct-horse", "wrong-horse"),
        lambda url: url.replace("correct-horse", "correct@horse"),
        lambda url: url.replace("router:correct-horse@", "") + "?user=router&password=wrong-horse",
        lambda url: url.replace("@", ""),
        lambda url: url.replace("postgresql", "mysql"),
        lambda url: "host=127.0.0.1 password=correct-horse",
    ],
)
def test_a_database_password_is_never_quoted(spoil, postgres_server):
    with pytest.raises((InputError, RunError)) as failure:
        summarize(spoil(f"{postgres_server}/postgres"))
    assert "horse" not in str(failure.value)
