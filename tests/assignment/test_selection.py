"""Who wins, and that timing and order have no say in it."""

from random import Random

import polars as pl
import pytest

import seriatim
from assignment import oracle
from assignment.support import DAY, Remote, adjuster, claim, claims, outcomes, roster, run, shares
from seriatim.assignment import Roster, assign, explain, verify_ledger
from seriatim.assignment.example import write_example


@pytest.mark.parametrize("seed", range(12))
def test_random_batches_agree_with_the_naive_rules(seed, ledger):
    random = Random(seed)
    pick, states, days = random.choice, ["TX", "LA", "CO"], ["2026-09-03", "2026-09-04", "2026-09-05"]

    def skills(most):
        return "|".join(random.sample("abcd", random.randint(0, most))) or None

    ids = ["007", "7", "10", "9", "B", "a", "É", "A1", "A10", "A2"]
    staff = [
        adjuster(id, random.randrange(4), pick([0, 3, 6, 12, 24]), skills=skills(4), authority=pick([10, 20]))
        for id in ids
    ]
    licenses = [
        {
            "adjuster_id": pick(ids),
            "state": pick(states),
            "starts": pick([None, *days[:2]]),
            "expires": pick([None, *days[1:]]),
            "catastrophe": pick([None, None, "ida", "laura"]),
        }
        | pick([{}, {}, {}, {"starts": days[2], "expires": None}, {"starts": None, "expires": days[0]}])
        for _ in range(25)
    ]
    batch = [
        claim(
            str(number),
            loss_state=pick(states),
            reported_at=pick(days),
            severity=pick([None, -1, 2, 10]),
            estimate=pick([None, 10, 10.01, 20]),
            required_skills=skills(1),
            preferred_skills=skills(3),
            catastrophe=pick([None, "ida"]),
        )
        for number in range(120)
    ]
    conflicts = {(str(random.randrange(120)), pick(ids)) for _ in range(150)}
    leave = [
        {"adjuster_id": pick(ids), "starts": pick(days), "ends": pick([None, days[2]])} for _ in range(2)
    ]

    source = roster(*staff, licenses=licenses, conflicts=conflicts, leave=leave)
    decided = outcomes(run(batch, source, ledger, exempt_states=["CO"]))
    expected = oracle.decide(batch, staff, licenses, conflicts, leave, {"CO"}, str(DAY))
    assert list(decided.items()) == list(expected.items())
    assert verify_ledger(ledger).entry == 120


def test_equal_adjusters_get_equal_shares_though_the_workload_service_lags(ledger):
    ids, random = [f"A{number:02}" for number in range(20)], Random(1)
    batch = run(claims(1000), Remote(roster(*ids), lambda *call: random.random() / 500), ledger)
    assert shares(batch) == dict.fromkeys(ids, 50)


def test_a_surge_is_decided_alike_when_shuffled_and_with_opposite_delays(tmp_path):
    write_example(tmp_path, claims=2500, adjusters=40)
    rows, facts = pl.read_csv(tmp_path / "claims.csv"), Roster.from_folder(tmp_path / "roster")

    def lateness(name, claim=None):
        return int(claim.claim_id[-1]) / 9 if claim else ["skills", "workload", "licenses"].index(name) / 2

    first, second = (
        assign(table, Remote(facts, delay), tmp_path / name, create_ledger=True, on=DAY, exempt_states=["TN"])
        for name, table, delay in [
            ("first.db", rows, lambda *call: lateness(*call) / 100),
            (
                "second.db",
                rows.sample(fraction=1, shuffle=True, seed=1),
                lambda *call: (1 - lateness(*call)) / 100,
            ),
        ]
    )
    assert first.decisions.equals(second.decisions)
    assert outcomes(first) == oracle.decide_folder(tmp_path, {"TN"}, str(DAY))


def test_a_required_skill_outranks_load_but_a_preferred_one_does_not(ledger):
    staff = roster(adjuster("idle", 4), adjuster("skilled", 9, skills="Flood | roof"))
    batch = run([claim("1", required_skills="FLOOD"), claim("2", preferred_skills="flood")], staff, ledger)
    assert outcomes(batch) == {"1": "skilled", "2": "idle"}


def test_load_is_a_share_of_capacity_and_a_full_roster_queues(ledger):
    batch = run(claims(10), roster(adjuster("half", 0, 3), adjuster("whole", 0, 6)), ledger)
    assert list(outcomes(batch).values()) == [*["half", "whole", "whole"] * 3, "at_capacity"]


def test_shares_that_differ_in_the_fourteenth_place_are_told_apart(ledger):
    staff = roster(adjuster("a", 9_999_999, 10_000_000), adjuster("b", 9_999_998, 9_999_999))
    assert shares(run(claims(1), staff, ledger)) == {"b": 1}


@pytest.mark.parametrize(
    ("on", "outcome"),
    [
        ("2026-09-01", "no_eligible_adjuster"),
        ("2026-09-02", "a"),
        ("2026-09-04", "a"),
        ("2026-09-05", "no_eligible_adjuster"),
    ],
)
def test_an_exemption_holds_from_its_first_day_to_its_last(on, outcome, ledger):
    exempt = [{"state": "Iowa", "starts": "2026-09-02", "expires": "2026-09-04"}]
    batch = run([claim("1", loss_state="ia")], roster("a"), ledger, on=on, exempt_states=exempt)
    assert outcomes(batch) == {"1": outcome}


def test_no_place_is_exempt_unless_the_carrier_says_so(ledger):
    batch = run([claim(place, loss_state=place) for place in ("CO", "Ontario", "Tx.")], roster("a"), ledger)
    assert outcomes(batch) == {"CO": "no_eligible_adjuster", "Ontario": "no_eligible_adjuster", "Tx.": "a"}
    assert batch.warnings == ["loss_state is no US state or territory: ONTARIO"]


def test_an_explanation_gives_the_ranking_and_every_reason_for_exclusion(ledger):
    def able(id, open_claims=0, **fields):
        return adjuster(id, open_claims, 10, **{"skills": "flood", "authority": 500} | fields)

    staff = [
        able("away"),
        able("busy", 5),
        able("cousin"),
        able("full", 10),
        able("junior", skills="auto", authority=499),
        able("lapsed"),
        able("winner", 1),
    ]
    licenses = [{"adjuster_id": row["adjuster_id"], "state": "TX", "expires": "2026-09-04"} for row in staff]
    licenses[5]["expires"] = "2026-09-03"
    leave = [{"adjuster_id": "away", "starts": "2026-09-01", "ends": "2026-09-04"}]
    source = roster(*staff, licenses=licenses, conflicts=[("1", "cousin"), ("2", "cousin")], leave=leave)
    run([claim(id, required_skills="flood", estimate=500) for id in "123"], source, ledger)

    why = explain(ledger, "2")
    assert why.history[-1].rationale == "Lowest load of 2 eligible (2 of 10); licensed in TX until 2026-09-04"
    assert why.ranking == [("winner", 2, 10, 0), ("busy", 5, 10, 0)]
    assert why.exclusions == {
        "away": ["on leave"],
        "cousin": ["conflict of interest"],
        "full": ["at capacity"],
        "junior": ["lacks a required skill", "authority below the estimate"],
        "lapsed": ["not licensed"],
    }


def test_the_summary_counts_queues_and_what_they_lack(ledger):
    rows = [claim(f"L{number}", loss_state="LA") for number in range(400)]
    rows += [*claims(3), claim("R", required_skills="rope", reported_at="2026-08-30")]
    batch = run(rows, roster(adjuster("a", 1, 2)), ledger)
    assert batch.summary.load.rows() == [("a", 2, 2)]
    for line in (
        "400 claims lack a Louisiana licensee",
        "2 claims lack a Texas licensee who is qualified and below capacity",
        "1 claim lacks a Texas licensee skilled in rope",
        "no_eligible_adjuster 401 2026-08-30",
        "set ledger_through to 404",
    ):
        assert line in " ".join(str(batch).split())


def test_an_empty_roster_and_an_empty_batch_are_no_fault(ledger):
    assert outcomes(run([], roster("a"), ledger)) == {}
    assert shares(run(claims(2), roster(), ledger)) == {"no_eligible_adjuster": 2}


def test_a_licence_counts_by_its_status_and_for_each_of_its_events(tmp_path):
    files = {
        "adjusters": "adjuster_id,open_claims,capacity\nA,0,9\nB,5,9\n",
        "licenses": "adjuster_id,state,catastrophe,status\nA,TX,,Revoked\nB,TX,Ida|Ian,active\nZ,TX,,\n",
        "conflicts": "claim_id,adjuster_id\n",
        "claims": "claim_id,loss_state,reported_at,catastrophe\n1,TX,2026-03-01,Ian\n2,TX,2026-03-01,\n",
    }

    def assigned(**changed):
        for name, text in (files | changed).items():
            (tmp_path / f"{name}.csv").write_text(text)
        return seriatim.assign(tmp_path / "claims.csv", tmp_path, tmp_path / "ledger.db", create_ledger=True)

    batch = assigned()
    assert batch.decisions["adjuster_id"].to_list() == ["B", None]
    assert batch.warnings == ["licenses.csv: not on the roster: Z"]
    with pytest.raises(seriatim.InputError, match="write active or inactive"):
        assigned(licenses="adjuster_id,state,status\nA,TX,under review\n")
    with pytest.raises(seriatim.InputError, match="needs its header: claim_id,adjuster_id"):
        assigned(conflicts="")


def test_a_conflict_on_an_earlier_claim_is_no_slip_for_a_like_id(tmp_path):
    (tmp_path / "adjusters.csv").write_text("adjuster_id,open_claims,capacity\nA,0,9\nB,5,9\n")
    (tmp_path / "licenses.csv").write_text("adjuster_id,state\nA,TX\nB,TX\n")
    (tmp_path / "conflicts.csv").write_text("claim_id,adjuster_id\n7,A\n")
    for ids, owners in (["7", "007"], ["A", "B"]), (["007"], ["A"]):
        rows = "".join(f"{id},TX,2026-03-01\n" for id in ids)
        (tmp_path / "claims.csv").write_text(f"claim_id,loss_state,reported_at\n{rows}")
        batch = seriatim.assign(tmp_path / "claims.csv", tmp_path, tmp_path / "ledger.db", create_ledger=True)
        assert batch.decisions["adjuster_id"].to_list() == owners
