"""A claim is amended, closed, withdrawn, reopened, cleared, imported and rerouted, and all of it replays."""

import json
from pathlib import Path

import polars as pl
import pytest

from assignment.support import (
    DAY,
    Remote,
    adjuster,
    claim,
    claims,
    frame,
    outcomes,
    raising,
    roster,
    run,
    sql,
)
from assignment.test_verification import forge, restore_format_1
from seriatim import assignment
from seriatim.assignment import (
    ClaimConflict,
    InvalidClaim,
    LedgerBroken,
    Refused,
    Routing,
    UnknownClaim,
    close,
    explain,
    export,
    summarize,
    verify_ledger,
    withdraw,
)
from seriatim.assignment.example import write_example
from seriatim.assignment.notices import parse_claim
from seriatim.errors import InputError, RunError

SIGNED = {"by": "lead", "reason": "asked"}


def act(name, ledger, *arguments, source, **options):
    return getattr(assignment, name)(ledger, *arguments, roster=source, **{"on": DAY} | options)


def licensed(**states):
    return [{"adjuster_id": id, "state": held} for id, held in states.items()]


def loads(ledger):
    return {id: load for id, load, _ in summarize(ledger).load.rows()}


def test_a_new_loss_state_takes_the_claim_from_an_owner_who_is_not_licensed_there(any_ledger):
    staff = roster("a", "b", licenses=licensed(a="TX", b="TX|LA"))
    run([claim("1")], staff, any_ledger)
    moved = act("amend", any_ledger, "1", {"loss_state": "Louisiana"}, source=staff, by="intake")
    assert moved.rationale.startswith("Amended loss_state by intake; taken from a (not licensed); Lowest")
    assert (moved.adjuster_id, loads(any_ledger)) == ("b", {"a": 0, "b": 1})
    assert act("amend", any_ledger, "1", {"loss_state": "LA"}, source=staff) == moved
    assert outcomes(run([claim("1")], staff, any_ledger)) == {"1": "b"}  # the first notice comes again

    assert act("amend", any_ledger, "1", {"loss_state": "FL"}, source=staff).queue == "no_eligible_adjuster"
    assert outcomes(run([claim("1")], staff, any_ledger)) == {"1": "no_eligible_adjuster"}
    assert summarize(any_ledger).shortfalls == {"a Florida licensee": 1}
    assert (verify_ledger(any_ledger).entry, loads(any_ledger)) == (3, {"a": 0, "b": 0})


@pytest.mark.parametrize(
    ("changes", "owner"),
    [
        ({"estimate": 100}, "a"),
        ({"estimate": 101}, "b"),
        ({"estimate": None}, "a"),
        ({"required_skills": ["Roof"]}, "b"),
        ({"preferred_skills": "roof", "severity": 9}, "a"),
    ],
)
def test_an_owner_keeps_an_amended_claim_while_eligible_even_at_capacity(changes, owner, ledger):
    staff = roster(adjuster("a", 0, 1, authority=100), adjuster("b", 1, authority=999, skills="roof"))
    run([claim("1", estimate=50)], staff, ledger)
    assert act("amend", ledger, "1", changes, source=staff).adjuster_id == owner
    assert verify_ledger(ledger).entry == 2 and owner not in explain(ledger, "1").exclusions


def test_an_amendment_undoes_a_managers_override_only_if_it_touches_that_rule(ledger):
    staff = roster(adjuster("junior", authority=10), adjuster("senior", authority=999))
    run([claim("1", estimate=50)], staff, ledger)
    act("reassign", ledger, "1", "junior", source=staff, **SIGNED)
    assert act("amend", ledger, "1", {"severity": 2}, source=staff).adjuster_id == "junior"
    assert act("amend", ledger, "1", {"estimate": 500}, source=staff).adjuster_id == "senior"


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"claim_id": "2"}, "claim_id"),
        ({"loss_state": None}, "loss_state"),
        ({"estimate": -1}, "estimate"),
        ({"estimate": "nan"}, "estimate"),
        ({"severity": True}, "severity"),
        ({"severity": 1.5}, "severity"),
        ({"sevrity": 1}, "sevrity"),
        ({"amount": 1}, "amount"),
        ({"adjuster_id": "b"}, "adjuster_id"),
        ({"Severity": 2, "state": "LA"}, "state"),
        ({"severity": 2, "coverage": "denied"}, "coverage"),
        ({"reported_at": 20260901}, "reported_at"),
        ({"reported_at": "2027-01-01"}, "reported_at"),
        ({"required_skills": "a,b"}, "required_skills"),
        ({"catastrophe": "a\nb"}, "catastrophe"),
        ({"catastrophe": "\ud800"}, "catastrophe"),
        ({"status": "closed"}, "status"),
    ],
)
def test_a_faulty_amendment_names_its_field(changes, field, ledger):
    staff = roster("a")
    run([claim("1")], staff, ledger)
    with pytest.raises(InvalidClaim) as refusal:
        act("amend", ledger, "1", changes, source=staff)
    assert list(refusal.value.fields) == [field]


def test_a_dict_and_a_row_of_a_file_give_the_same_claim(ledger):
    row = claim(" 7 ", loss_state="tx.", reported_at="2026-09-01T08:00-05:00", severity="2", estimate="1.5")
    row |= {"Required Skills": "Roof | flood", "catastrophe": " IDA", "preferred_skills": "", "agent": "x"}
    run([row], roster("a"), ledger)
    assert parse_claim(row, Routing(), DAY) == explain(ledger, "7").claim


def test_nothing_is_changed_without_facts_or_on_an_unknown_claim(ledger):
    run([claim("1")], roster("a"), ledger)
    down = Remote(roster("a"), conflicts=raising(Refused("down")))
    with pytest.raises(RunError, match="look-up failed"):
        act("amend", ledger, "1", {"severity": 3}, source=down)
    with pytest.raises(UnknownClaim):
        close(ledger, "01")
    assert verify_ledger(ledger).entry == 1


@pytest.mark.parametrize(("end", "word"), [(close, "closed"), (withdraw, "withdrawn")])
def test_ending_a_claim_frees_its_capacity_until_it_is_reopened(end, word, any_ledger):
    staff = roster(adjuster("a", 0, 1))
    run(claims(2), staff, any_ledger)
    ended = end(any_ledger, "C0000", **SIGNED)
    assert (ended.queue, ended.previous_adjuster_id, ended.actor) == (word, "a", "lead")
    assert end(any_ledger, "C0000") == ended
    with pytest.raises(ClaimConflict, match="Reopen it first"):
        act("amend", any_ledger, "C0000", {"severity": 1}, source=staff)
    batch = run(claims(2), staff, any_ledger)
    assert outcomes(batch) == {"C0000": word, "C0001": "a"}
    assert "1 assigned, 0 queued, 0 already owned, 1 closed." in repr(batch) and batch.summary.queues == {}
    assert act("reopen", any_ledger, "C0000", source=staff).queue == "at_capacity"
    assert verify_ledger(any_ledger).entry == 5


def test_a_reopened_claim_returns_to_its_last_owner_if_they_are_eligible(ledger):
    staff = roster(adjuster("a", 0, 3), "b")
    run(claims(40), staff, ledger)
    first, second = export(ledger).filter(adjuster_id="a")["claim_id"]
    close(ledger, first), close(ledger, second)
    assert act("reopen", ledger, first, source=roster(adjuster("a", 0, 2), "b", "idle")).adjuster_id == "a"
    assert act("reopen", ledger, second, source=roster(adjuster("a", 0, 9), "b", "idle")).adjuster_id == "a"
    close(ledger, first)
    entry = act("reopen", ledger, first, source=roster("b", "idle"))
    assert entry.adjuster_id == "idle" and act("reopen", ledger, first, source=staff) == entry
    assert verify_ledger(ledger).entry == 46


def test_a_closure_is_counted_once_when_the_workload_catches_up(ledger):
    run(claims(3), roster(adjuster("a", 10)), ledger)
    close(ledger, "C0000")
    for id, counted, through, load in ("x", 13, 3, 13), ("y", 12, 4, 14), ("z", 10, 0, 15):
        batch = run([claim(id)], roster(adjuster("a", counted, ledger_through=through)), ledger)
        assert batch.summary.load["load"].item() == load


@pytest.mark.parametrize("row", [{"status": "Closed"}, {"status": "CLOSED - paid", "estimate": -1}])
def test_a_queued_claim_that_is_sent_again_as_closed_never_gets_an_owner(row, ledger, tmp_path):
    run([claim("1")], roster(), ledger)
    run([claim("1", **row)], roster("a"), ledger, rejects=tmp_path / "rejects.csv")
    assert run([], roster("a"), ledger).assigned == 0
    assert export(ledger).row(0)[:3] == ("1", None, "closed")


def test_a_queued_claim_whose_status_is_unknown_waits(ledger, tmp_path):
    run([claim("1")], roster(), ledger)
    batch = run([claim("1", status="X9")], roster("a"), ledger, rejects=tmp_path / "rejects.csv")
    assert (batch.assigned, batch.rejects["column"].to_list()) == (0, ["status"])


def test_a_false_conflict_stays_cleared_though_the_source_repeats_it(any_ledger):
    staff = roster("a", "b", conflicts=[("1", "a"), ("1", "b")])
    run([claim("1")], staff, any_ledger)
    with pytest.raises(ClaimConflict, match="z has no conflict"):
        act("clear_conflict", any_ledger, "1", "z", source=staff, **SIGNED)
    with pytest.raises(InputError, match="who"):
        act("clear_conflict", any_ledger, "1", "b", source=staff, by=None, reason=None)
    entry = act("clear_conflict", any_ledger, "1", "b", source=staff, **SIGNED)
    assert entry.adjuster_id == "b" and entry.rationale.startswith("Cleared the conflict of b by lead: asked")
    assert act("amend", any_ledger, "1", {"severity": 2}, source=staff).adjuster_id == "b"
    assert act("review", any_ledger, source=staff).is_empty()
    assert explain(any_ledger, "1").exclusions == {"a": ["conflict of interest"]}


def test_imported_owners_count_as_load_and_are_flagged_if_they_may_not_keep_a_claim(ledger):
    staff = roster(adjuster("a", 0, 1), "b", licenses=licensed(a="TX", b="LA"))
    book = frame([claim("1", adjuster_id="a"), claim("2", adjuster_id="a"), claim("3", adjuster_id="b")])
    for _ in range(2):
        imported = act("import_owners", ledger, book, source=staff, create_ledger=True)
    assert imported["rationale"].to_list()[1:] == [
        "Imported; may keep it",
        "Imported; must be rerouted: not licensed",
    ]
    assert act("review", ledger, source=staff).rows() == [("3", "b", "not licensed")]
    for row, cause in (
        (claim("1", adjuster_id="b"), "is with a"),
        (claim("4", adjuster_id="A"), "not on the roster"),
    ):
        with pytest.raises(InputError, match=cause):
            act("import_owners", ledger, frame([claim("0", adjuster_id="a"), row]), source=staff)
    assert (verify_ledger(ledger).entry, loads(ledger)) == (3, {"a": 2, "b": 1})


def test_claims_whose_owner_left_lost_a_licence_or_became_conflicted_are_rerouted(any_ledger):
    run(claims(5), roster("cousin", "fine", "gone", "lapsed", "retired"), any_ledger)
    staff = roster(
        *("cousin", adjuster("fine", 0, 0), "lapsed", adjuster("retired", 0, 0, status="Retired")),
        adjuster("new", 0, 2),
        licenses=licensed(cousin="TX", fine="TX", lapsed="LA", retired="TX", new="TX"),
        conflicts=[(id, "cousin") for id in ("C0000", "C0003", "C0004")],
    )
    assert act("review", any_ledger, source=staff).rows() == [
        ("C0000", "cousin", "conflict of interest"),
        ("C0002", "gone", "has left"),
        ("C0003", "lapsed", "not licensed"),
        ("C0004", "retired", "has left"),
    ]
    trial = act("reroute", any_ledger, source=staff, dry_run=True, **SIGNED)
    assert summarize(any_ledger).head.entry == 5
    assert act("reroute", any_ledger, source=staff, **SIGNED).equals(trial)
    assert trial.select(pl.coalesce("adjuster_id", "queue")).to_series().to_list() == [
        *("new", "cousin", "new", "at_capacity")
    ]
    assert act("reroute", any_ledger, source=staff, **SIGNED).is_empty()
    assert verify_ledger(any_ledger).entry == 9


def test_a_whole_book_is_rerouted_but_not_into_a_queue_or_without_facts(ledger):
    run(claims(3), roster("a"), ledger)
    staff = roster("a", adjuster("b", 0, 2))
    with pytest.raises(InputError, match="never had a claim"):
        act("reroute", ledger, source=staff, adjuster_id="A", **SIGNED)
    down = Remote(staff, licenses=raising(Refused("down")))
    unchecked = act("reroute", ledger, source=down, adjuster_id="a", **SIGNED)
    assert set(unchecked["rationale"]) == {"Stays: could not be checked (licenses: down)"}
    moves = act("reroute", ledger, source=staff, adjuster_id="a", **SIGNED)
    assert moves["adjuster_id"].to_list() == ["b", "b", "a"]
    assert explain(ledger, "C0000").exclusions == {"a": ["giving the claim up"]}


def test_an_action_starts_again_if_the_claim_changes_during_its_look_up(ledger):
    staff = roster("a")
    run([claim("1")], staff, ledger)

    def conflicts(claim):
        close(ledger, "1")
        return staff.conflicts(claim)

    with pytest.raises(ClaimConflict, match="is closed"):
        act("amend", ledger, "1", {"severity": 1}, source=Remote(staff, conflicts=conflicts))
    assert verify_ledger(ledger).entry == 2


@pytest.mark.parametrize(
    "change",
    [
        "adjuster_id = 'a' WHERE entry = 2",
        "claim = replace(claim, 'amend', 'reopen') WHERE entry = 2",
        'claim = replace(claim, \'"amend"\', \'"amend","cleared":["a"]\') WHERE entry = 2',
        "claim = replace(claim, 'LA', 'TX') WHERE entry = 3",
        "queue = 'withdrawn' WHERE entry = 3",
    ],
)
def test_replay_catches_a_forged_action(change, ledger):
    staff = roster("a", "b", licenses=licensed(a="TX", b="TX|LA"))
    run([claim("1")], staff, ledger)
    act("amend", ledger, "1", {"loss_state": "LA"}, source=staff)
    close(ledger, "1")
    forge(ledger, f"UPDATE seriatim_entries SET {change}")
    with pytest.raises(LedgerBroken, match=f"entry {change[-1]} (is not the decision|does not follow)"):
        verify_ledger(ledger)


def test_the_claims_of_a_format_1_ledger_have_a_life_too(ledger):
    restore_format_1(ledger)
    assert act("review", ledger, source=roster("A1", "B2"))["claim_id"].to_list() == ["=1", "ida", "o'co"]
    assert sql(ledger, "SELECT format FROM seriatim_ledger") == [(1,)]
    assert close(ledger, "007").previous_adjuster_id == "B2"
    assert act("amend", ledger, "la", {"loss_state": "TX"}, source=roster("z")).adjuster_id == "z"
    assert verify_ledger(ledger).entry == 15


def test_closing_several_claims_closes_all_or_none(cli):
    run([claim("C1"), claim("C2")], roster("a"), "l.db")
    status, _, error = cli("ledger close l.db C1 c2")
    assert status == 2 and "Did you mean C2?" in error and loads("l.db") == {"a": 2}
    assert cli("ledger close l.db C1 C2 C1")[0] == 0 and loads("l.db") == {"a": 0}


def test_an_import_that_is_refused_starts_no_ledger(ledger):
    book = frame([claim("1", adjuster_id="nobody")])
    with pytest.raises(InputError, match="not on the roster: nobody"):
        act("import_owners", ledger, book, source=roster("a"), create_ledger=True)
    assert not ledger.exists()


def test_someone_who_has_left_gets_no_claim_whatever_capacity_the_workload_gives(ledger):
    skills = {"adjusters": [{"adjuster_id": "a", "has_left": True}, {"adjuster_id": "b"}]}
    staff = Remote(roster("a", adjuster("b", 50)), skills=lambda: skills)
    assert outcomes(run([claim("1")], staff, ledger)) == {"1": "b"}


def test_every_action_has_a_command(cli):
    write_example(Path("demo"), claims=40, adjusters=8)
    facts = "--roster demo/roster --on 2026-09-04"
    cli(f"assign demo/claims.csv --ledger l.db --create-ledger --out out.csv {facts}")
    id, barred = pl.read_csv("demo/roster/conflicts.csv").row(0)
    Path("book.csv").write_text("Claim ID,Loss State,Reported At,Adjuster ID\nOLD,PR,2026-01-05,A0002\n")
    for command, said in {
        f"amend l.db C000002 loss_state=PR estimate= {facts}": "queued as no_eligible_adjuster",
        "close l.db C000003 C000004 --reason paid": "Claim C000004 is closed",
        "withdraw l.db C000005": "is withdrawn",
        f"reopen l.db C000003 {facts}": "Reopened",
        f"clear-conflict l.db {id} --adjuster {barred} --by me --reason namesake {facts}": "Cleared",
        f"import-owners l.db book.csv {facts}": "Claims on the ledger: 1",
        f"review l.db --out review.csv {facts}": "not licensed",
        f"reroute l.db --by me --reason lapsed --out moves.csv {facts}": "0 moved, 1 queued",
        "reindex l.db": "Indexed through",
        "verify l.db": "every decision replays",
    }.items():
        status, output, _ = cli(f"ledger {command}")
        assert status == 0 and said in output
    assert pl.read_csv("review.csv").rows() == [("OLD", "A0002", "not licensed")]
    assert json.loads(cli("ledger close l.db C000004 --json")[1])["action"] == "close"
    assert cli(f"ledger amend l.db C000002 loss_state {facts}")[0] == 2
