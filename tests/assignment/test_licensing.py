"""A licence counts only if it is in force, in good standing and recently confirmed, on a possible day."""

import pytest

from assignment.support import adjuster, claim, outcomes, roster, run
from seriatim.assignment import explain, reassign, verify_ledger
from seriatim.errors import InputError


def row(status=None, starts=None, expires=None, **fields):
    return {
        "adjuster_id": "a",
        "state": "TX",
        "status": status,
        "starts": starts,
        "expires": expires,
    } | fields


TERM = row("active", "2025-01-01", "2027-01-01")


@pytest.mark.parametrize(
    ("held", "other", "counts"),
    [
        (row("active"), row("Revoked"), False),
        (row(), row("inactive", state="texas|LA"), False),
        (TERM, row("revoked", "2026-06-01"), False),
        (TERM, row("revoked", "2025-01-01", "2026-06-01"), False),
        (TERM, row("cancelled", "2025-01-01", "2027-01-01"), False),
        (TERM, row("suspended", "2026-09-04", "2026-09-04"), False),
        (TERM | {"as_of": "2026-09-01"}, row("revoked", as_of="2026-09-03"), False),
        (TERM | {"as_of": "2026-09-01"}, row("revoked", as_of="2026-09-01"), False),
        (TERM | {"as_of": "2026-09-02"}, row("revoked", "2026-09-03", as_of="2026-09-01"), False),
        (
            TERM | {"as_of": "2026-09-03"},
            row("suspended", "2026-09-01", "2026-09-30", as_of="2026-09-01"),
            False,
        ),
        (TERM | {"as_of": "2026-09-03"}, row("suspended", "2026-08-01", as_of="2026-08-01"), True),
        (TERM | {"catastrophe": "ida"}, row("revoked"), False),
        (TERM | {"catastrophe": "ida"}, row("expired"), True),
        (TERM, row("revoked", catastrophe="ida"), True),
        (TERM | {"as_of": "2026-09-03"}, row("revoked", as_of="2026-01-01"), True),
        (TERM, row("revoked", "2020-01-01"), True),
        (TERM, row("revoked", "2026-09-05"), True),
        (TERM, row("suspended", "2026-08-01", "2026-09-03"), True),
        (row("active", None, "2027-01-01"), row("expired", None, "2025-01-01"), True),
        (TERM, row("pending"), True),
        (TERM, row("revoked", state="LA"), True),
    ],
)
def test_a_row_that_withdraws_a_licence_outranks_one_that_grants_it(held, other, counts, tmp_path):
    for name, rows in ("one", [held, other]), ("reversed", [other, held]):
        batch = run([claim("1", catastrophe="ida")], roster("a", licenses=rows), tmp_path / name)
        assert outcomes(batch) == {"1": "a" if counts else "no_eligible_adjuster"}


@pytest.mark.parametrize("confirmed", ["2026-09-04", None])
@pytest.mark.parametrize("old", [row(expires="2024-01-01"), row("expired"), row("active"), row(state="LA")])
def test_a_stale_row_holds_back_only_its_own_adjuster(old, confirmed, ledger):
    licenses = [old | {"as_of": "2023-12-01"}, row(adjuster_id="b", as_of=confirmed)]
    batch = run([claim("1")], roster("a", adjuster("b", 50), licenses=licenses), ledger)
    assert (outcomes(batch), batch.failed_lookups) == ({"1": "b"}, 0)


def test_a_stale_licence_is_never_relied_on(ledger):
    licenses = [row(as_of="2026-08-27"), row(adjuster_id="b", state="LA", as_of="2026-08-28")]
    staff = roster("a", "b", licenses=licenses)
    batch = run([claim("tx"), claim("la", loss_state="LA")], staff, ledger)
    assert outcomes(batch) == {"tx": "facts_unavailable", "la": "b"}
    assert explain(ledger, "tx").exclusions == {
        "a": ["licence not confirmed recently"],
        "b": ["not licensed"],
    }
    with pytest.raises(InputError, match="cannot be overridden"):
        reassign(ledger, "tx", "a", roster=staff, by="lead", reason="asked", on="2026-09-04")
    assert outcomes(run([], staff, ledger, max_license_age_days=8)) == {"tx": "a"}
    assert verify_ledger(ledger).entry == 3


def test_a_table_that_is_stale_throughout_fails_the_look_up(ledger):
    assert run([claim("1")], roster("a", licenses=[row(as_of="2026-08-27")]), ledger).failed_lookups == 1


def test_the_day_of_assignment_may_precede_the_report_by_one_day_only(ledger):
    staff, late = (
        roster("a", licenses=[row(expires="2026-09-03")]),
        claim("1", reported_at="2026-09-04 23:59"),
    )
    with pytest.raises(InputError, match="reported_at: is after the day of assignment, 2026-09-02"):
        run([late], staff, ledger, on="2026-09-02")
    assert not ledger.exists()
    assert outcomes(run([late], staff, ledger, on="2026-09-03")) == {"1": "a"}


def test_a_queued_claim_cannot_be_decided_or_moved_on_a_day_before_its_report(ledger):
    staff = roster("a", licenses=[row(expires="2025-12-31")])
    assert outcomes(run([claim("1")], staff, ledger)) == {"1": "no_eligible_adjuster"}
    with pytest.raises(InputError, match="2025-09-04, is before claim 1"):
        run([], staff, ledger, on="2025-09-04")
    with pytest.raises(InputError, match="2025-09-04, is before claim 1"):
        reassign(ledger, "1", "a", roster=staff, by="lead", reason="asked", on="2025-09-04")
    assert verify_ledger(ledger).entry == 1
