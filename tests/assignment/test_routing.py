"""The optional rules: each is off unless it is set, and each decision under them replays."""

import hmac
from math import asin, cos, radians, sin, sqrt
from random import Random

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
    shares,
)
from seriatim.assignment import (
    InvalidClaim,
    Refused,
    Settings,
    amend,
    close,
    explain,
    import_owners,
    verify_ledger,
)
from seriatim.errors import InputError

KEY = "0123456789abcdef" * 2


def decide(rows, staff, ledger, **routing):
    batch = run(rows, staff, ledger, routing=routing)
    assert verify_ledger(ledger) == batch.summary.head
    return outcomes(batch)


def change(ledger, claim_id, changes, staff, **routing):
    return amend(ledger, claim_id, changes, roster=staff, on=DAY, settings=Settings(routing=routing))


def test_the_columns_of_a_rule_that_is_not_set_are_not_read(ledger):
    odd = {"seniority": "trainee", "latitude": "north", "daily_limit": 0, "territories": "a,b"}
    rows = [claim(id, coverage="denied", policyholder_id="P", latitude="x", severity=9) for id in "12"]
    assert decide(rows, roster(adjuster("a", **odd), adjuster("b", **odd)), ledger) == {"1": "a", "2": "b"}
    assert "policyholder_id" not in explain(ledger, "1").history[0].claim


@pytest.mark.parametrize(
    ("routing", "missing"),
    [
        ({"seniority": {3: 2}}, "seniority"),
        ({"covered": ["yes"]}, "coverage"),
        ({"related_claims": True}, "policyholder_id"),
        ({"territories": True}, "territories"),
        ({"nearby_miles": 1}, "l..?.itude"),
    ],
)
def test_a_rule_whose_column_is_missing_is_refused(routing, missing, ledger):
    with pytest.raises(InputError, match=f"has no column {missing}"):
        decide([claim("1")], roster("a"), ledger, **routing)


def test_a_severe_claim_needs_seniority_even_without_an_estimate(ledger):
    staff = roster(
        adjuster("trainee", seniority=None), adjuster("mid", 5, seniority=2), adjuster("top", 9, seniority=3)
    )
    rows = [claim(str(severity), severity=severity) for severity in (2, 3, 4, 5, 9)]
    tiers = {"3": 2, "5": 3, "9": 4}
    expected = {"9": "no_eligible_adjuster", "5": "top", "4": "mid", "3": "mid", "2": "trainee"}
    assert decide(rows, staff, ledger, seniority=tiers) == expected
    assert explain(ledger, "4").exclusions == {"trainee": ["too junior for the severity"]}
    assert change(ledger, "2", {"severity": 5}, staff, seniority=tiers).adjuster_id == "top"


def test_a_claim_is_held_until_its_coverage_verdict_releases_it(ledger):
    rows = [claim("1", coverage="Confirmed"), claim("2", coverage="disputed"), claim("3", coverage=None)]
    staff, rule = roster("a"), {"covered": ["confirmed"]}
    assert decide(rows, staff, ledger, **rule) == {"1": "a", "2": "coverage_hold", "3": "coverage_hold"}
    assert decide([], staff, ledger, **rule) == {}
    assert change(ledger, "2", {"coverage": "confirmed"}, staff, **rule).adjuster_id == "a"
    assert change(ledger, "1", {"coverage": "denied"}, staff, **rule).queue == "coverage_hold"
    assert decide([], staff, ledger, covered=["confirmed", ""]) == {"3": "a"}


def test_a_policyholders_open_claims_share_an_owner_who_is_eligible(any_ledger):
    def send(*pairs):
        rows = [claim(id, policyholder_id=holder) for id, holder in pairs]
        return decide(rows, staff, any_ledger, related_claims=True)

    staff = roster(adjuster("a", 0, 3), adjuster("b", 0, 9), conflicts=[("5", "b")])
    assert send(("1", "P"), ("2", "Q"), ("3", "p")) == {"1": "a", "3": "a", "2": "b"}
    assert send(("4", "P")) == {"4": "a"}
    assert "has a related claim" in explain(any_ledger, "4").history[-1].rationale
    assert explain(any_ledger, "4").ranking == [("a", 2, 3, 0), ("b", 1, 9, 0)]
    assert send(("5", "Q"), ("6", "P")) == {"5": "at_capacity", "6": "b"}
    for id in "12345":
        close(any_ledger, id)
    assert send(("7", "Q")) == {"7": "a"}


def test_territories_widen_in_the_order_given(ledger):
    staff = roster(
        adjuster("anyone", 0, 9, territories=None),
        adjuster("county", 0, 1, territories="Queens|Kings"),
        adjuster("zip", 0, 1, territories="11691"),
    )
    rows = [claim(id, territory="11691|queens") for id in "123"]
    assert decide(rows, staff, ledger, territories=True) == {"1": "zip", "2": "county", "3": "anyone"}


def test_a_related_claim_outranks_the_territory_and_the_rationale_says_so(ledger):
    staff = roster(adjuster("a", territories="Kings"), adjuster("b", territories="Queens"))
    rows = [claim(id, policyholder_id="P", territory=id) for id in ("Kings", "Queens")]
    assert decide(rows, staff, ledger, related_claims=True, territories=True) == {"Kings": "a", "Queens": "a"}
    assert "related claim; does not cover the territory" in explain(ledger, "Queens").history[0].rationale


def test_the_radius_doubles_until_someone_has_room(ledger):
    def miles(a, b):  # the haversine formula
        north, south, east = (
            radians(a["latitude"]),
            radians(b["latitude"]),
            radians(a["longitude"] - b["longitude"]),
        )
        return (
            2
            * 3958.8
            * asin(sqrt(sin((north - south) / 2) ** 2 + cos(north) * cos(south) * sin(east / 2) ** 2))
        )

    def place():
        return {"latitude": random.uniform(40.5, 40.9), "longitude": random.uniform(-74.2, -73.7)}

    random = Random(3)
    staff = [adjuster(f"a{number:02}", 0, 4, **place()) for number in range(25)]
    rows, load, expected = [row | place() for row in claims(102)], {}, {}
    for row in rows[:100]:
        free = [each for each in staff if load.get(each["adjuster_id"], 0) < 4]
        radius = next(2**n for n in range(9) if any(miles(row, each) <= 2**n for each in free))
        near = [each["adjuster_id"] for each in free if miles(row, each) <= radius]
        expected[row["claim_id"]] = winner = min(near, key=lambda id: (load.get(id, 0), id))
        load[winner] = load.get(winner, 0) + 1
    source = roster(*staff, adjuster("desk", 0, 1))
    assert decide(rows, source, ledger, nearby_miles=1) == expected | {
        "C0100": "desk",
        "C0101": "at_capacity",
    }


def test_a_loss_that_moves_keeps_its_owner_unless_someone_is_nearer(ledger):
    staff = roster(*(adjuster(id, latitude=north, longitude=-97) for id, north in (("n", 33), ("s", 30))))
    rows = [claim("1", latitude=30.01, longitude=-97), claim("desk", latitude=None, longitude=None)]
    assert decide(rows, staff, ledger, nearby_miles=5) == {"1": "s", "desk": "n"}
    assert "within 5 miles" in explain(ledger, "1").history[0].rationale
    assert change(ledger, "1", {"latitude": 30.5}, staff, nearby_miles=5).adjuster_id == "s"
    assert change(ledger, "1", {"latitude": 32.9}, staff, nearby_miles=5).adjuster_id == "n"
    with pytest.raises(InputError, match="longitude: is blank"):
        decide([claim("2", latitude=30, longitude=None)], staff, ledger, nearby_miles=5)


def test_the_daily_limit_spans_batches_and_starts_again_each_day(any_ledger):
    staff, rule = roster(adjuster("a", daily_limit=None), adjuster("b", daily_limit=1)), {"daily_limit": 3}
    import_owners(
        any_ledger, frame([claim("old", adjuster_id="b")]), roster=staff, on=DAY, create_ledger=True
    )
    assert shares(run(claims(2), staff, any_ledger, routing=rule)) == {"a": 2}
    close(any_ledger, "C0000")
    assert shares(run(claims(7, "D"), staff, any_ledger, routing=rule)) == {"a": 1, "b": 1, "at_capacity": 5}
    assert shares(run([], staff, any_ledger, routing=rule, on="2026-09-05")) == {"a": 3, "b": 1}
    assert explain(any_ledger, "D0006").exclusions == {id: ["at the daily limit"] for id in "ab"}


class TestFurtherFields:
    RULE = {"pass_through": ["Insured Name", "address"]}  # noqa: RUF012
    ROW = claim("1", insured_name="Ada Quill", address="9 Elm St")

    @pytest.fixture(autouse=True)
    def key(self, monkeypatch):
        monkeypatch.setenv("SERIATIM_HASH_KEY", KEY)

    def screened(self, staff):
        def conflicts(claim):
            related = (
                {"a"} if claim.to_dict().get("details", {}).get("insured_name") == "Ada Quill" else set()
            )
            return {"claim_id": claim.claim_id, "clear": ["a", "b", "new"], "conflicted": related}

        return Remote(staff, conflicts=conflicts)

    def test_they_reach_the_conflicts_look_up_and_only_a_keyed_hash_is_stored(self, ledger):
        assert decide([self.ROW], self.screened(roster("a", "b")), ledger, **self.RULE) == {"1": "b"}
        assert b"Quill" not in ledger.read_bytes() and b"Elm" not in ledger.read_bytes()
        message = b'["1",{"address":"9 Elm St","insured_name":"Ada Quill"}]'
        assert (
            explain(ledger, "1").claim.details_hash == hmac.new(KEY.encode(), message, "sha256").hexdigest()
        )
        assert decide([self.ROW | {"address": "9\xa0Elm  St"}], roster("a"), ledger, **self.RULE) == {
            "1": "b"
        }
        with pytest.raises(InputError, match="has a pass_through field that differs from the ledger"):
            decide([self.ROW | {"address": "10 Elm St"}], roster("a"), ledger, **self.RULE)

    def test_they_need_a_key(self, ledger, monkeypatch):
        monkeypatch.setenv("SERIATIM_HASH_KEY", "short")
        with pytest.raises(InputError, match="SERIATIM_HASH_KEY"):
            decide([self.ROW], roster("a"), ledger, **self.RULE)

    def test_a_retry_without_them_clears_nobody_who_was_not_screened_with_them(self, ledger):
        down = Remote(roster("a"), conflicts=raising(Refused("down")))
        assert decide([self.ROW], down, ledger, **self.RULE) == {"1": "facts_unavailable"}
        assert decide([], self.screened(roster("a")), ledger, **self.RULE) == {}
        assert "send them again" in explain(ledger, "1").history[-1].rationale
        full = roster("a", adjuster("b", 0, 0))
        assert decide([self.ROW], self.screened(full), ledger, **self.RULE) == {"1": "at_capacity"}
        assert decide([], self.screened(roster("a", adjuster("b", 0, 0), "new")), ledger, **self.RULE) == {}
        assert decide([], self.screened(roster("a", adjuster("b", 9), "new")), ledger, **self.RULE) == {
            "1": "b"
        }

    def test_they_are_amended_together(self, ledger):
        staff = self.screened(roster("a", "b"))
        assert decide([self.ROW | {"insured_name": "Bo"}], staff, ledger, **self.RULE) == {"1": "a"}
        with pytest.raises(InvalidClaim, match="address: is needed too"):
            change(ledger, "1", {"insured_name": "Ada Quill"}, staff, **self.RULE)
        entry = change(ledger, "1", {"insured_name": "Ada Quill", "address": None}, staff, **self.RULE)
        assert entry.adjuster_id == "b" and "Quill" not in str(entry)
        assert change(ledger, "1", {"severity": 2}, staff, **self.RULE).adjuster_id == "b"


def test_nearby_claims_do_not_fill_the_only_specialist(ledger):
    near, far = {"latitude": 30, "longitude": -97}, {"latitude": 31, "longitude": -97}
    staff = roster(
        adjuster("roofer", 0, 3, skills="roof", **near), *(adjuster(id, 0, 3, **far) for id in "abc")
    )
    rows = [*(row | near for row in claims(6)), claim("roof", required_skills="roof", **near)]
    assert decide(rows, staff, ledger, nearby_miles=1)["roof"] == "roofer"
