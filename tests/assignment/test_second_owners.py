"""Slips that would give a claim a second owner, or count an assignment twice."""

from pathlib import Path

import pytest

from assignment.support import DAY, adjuster, claim, claims, outcomes, roster, run, shares
from seriatim.assignment import reassign, summarize, verify_ledger
from seriatim.errors import InputError, RunError


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("name", ["legder.db", "other/ledger.db", "emptied.db"])
def test_a_ledger_is_started_only_on_request(name, dry_run, tmp_path):
    (tmp_path / "emptied.db").touch()
    outputs = {"out": tmp_path / "out.csv", "publish": tmp_path / "sent", "rejects": tmp_path / "rejects.csv"}
    with pytest.raises(InputError, match="--create-ledger"):
        run(claims(1), roster("a"), tmp_path / name, create_ledger=False, dry_run=dry_run, **outputs)
    assert [(path.name, path.stat().st_size) for path in tmp_path.iterdir()] == [("emptied.db", 0)]


def test_a_ledger_that_exists_is_continued_with_or_without_the_request(any_ledger):
    with pytest.raises(InputError, match="There is no ledger"):
        run(claims(1), roster("a"), any_ledger, create_ledger=False)
    for count, create in (1, True), (2, False), (3, True):
        assert run(claims(count), roster("a"), any_ledger, create_ledger=create).assigned == 1


@pytest.mark.parametrize("kind", [str, Path, lambda text: Path(text).absolute()])
@pytest.mark.parametrize(
    "address",
    [
        "'postgresql://router:horse@127.0.0.1/claims'",
        '"postgresql://router:horse@127.0.0.1/claims"',
        " postgresql://router:horse@127.0.0.1/claims",
        "postgresql//router:horse@127.0.0.1/claims",
        "postgresql:router:horse@127.0.0.1/claims",
        r"postgresql:\\router:horse@127.0.0.1\claims",
        "jdbc:postgresql://127.0.0.1/claims?Password=horse",
        "DATABASE_URL=postgresql://router:horse@127.0.0.1/claims",
        "router:12/horse@127.0.0.1/claims",
        "Server=127.0.0.1;Database=claims;Pwd=horse",
        "host=127.0.0.1 dbname=claims",
        "127.0.0.1:5432/claims",
        "s3://bucket/ledger.db",
    ],
)
def test_a_mangled_url_never_becomes_a_file_or_is_quoted(address, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="A ledger is a file name, or a URL") as refusal:
        run(claims(1), roster("a"), kind(address))
    assert "horse" not in str(refusal.value) and list(tmp_path.iterdir()) == []


def test_a_password_that_has_run_into_the_users_name_is_not_quoted(postgres):
    with pytest.raises(RunError, match="authentication failed") as failure:
        summarize(postgres.replace("router:", "router") + "?password=other")
    assert "horse" not in str(failure.value)


@pytest.mark.parametrize("name", ["postgres.db", "postgresql/ledger", "me@work/ledger.db", "at 08:30.db"])
def test_an_unusual_file_name_is_still_a_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(claims(1), roster("a"), name)
    assert verify_ledger(tmp_path / name).entry == 1


def test_an_empty_ledger_name_is_refused():
    with pytest.raises(InputError, match="name is empty"):
        run(claims(1), roster("a"), "")


@pytest.mark.parametrize("state", ["TX", "LA"], ids=["owned", "queued"])
@pytest.mark.parametrize(
    ("first", "again"),
    [
        ("CLM-A7", "clm-a7"),
        ("00123", "123"),
        ("7", "007"),
        ("123", "123.0"),
        ("C-01", "C1"),
        ("1000", "1,000"),
        ("=1", "'=1"),
    ],
)
def test_an_id_that_comes_again_in_another_spelling_is_refused(first, again, state, ledger):
    run([claim(first, loss_state=state)], roster("a"), ledger)
    with pytest.raises(InputError, match="differs from an id on the ledger only in case"):
        run([claim(again, loss_state=state), claim("new")], roster("a"), ledger)
    assert verify_ledger(ledger).entry == 1


def test_altered_ids_can_be_set_aside(ledger, tmp_path):
    run([claim("007"), claim("1-23")], roster("a"), ledger)
    rows = [claim(id) for id in ("7", "07", "70", "12-3")]
    batch = run(rows, roster("a"), ledger, rejects=tmp_path / "rejects.csv")
    assert batch.rejects["id"].to_list() == ["7", "07"]
    assert outcomes(batch) == {"70": "a", "12-3": "a"}


def test_two_like_ids_in_one_file_are_two_claims(ledger):
    run([claim("007")], roster("a"), ledger)
    assert run([claim("007"), claim("7")], roster("a"), ledger).assigned == 1


def test_an_adjuster_in_another_spelling_does_not_shed_their_load(ledger):
    run(claims(2), roster(adjuster("007", 0, 2)), ledger)
    with pytest.raises(InputError, match="roster has adjuster 7, but the ledger has 007"):
        run([claim("new")], roster(adjuster("7", 0, 2)), ledger)


def test_a_closed_claim_gets_no_owner(ledger):
    run([claim("1", status="Open")], roster("a"), ledger)
    assert run([claim("1", status="Closed")], roster("a"), ledger).assigned == 0
    with pytest.raises(InputError, match="does not say that the claim is open"):
        run([claim("2", status="Closed")], roster("a"), ledger)


@pytest.mark.parametrize(
    "column",
    [
        *({"status": word} for word in ("In Progress", "FNOL", "under_review", "Re-opened")),
        *({name: "4"} for name in ("cost_center", "estimated_completion_date", "sum_insured_amount")),
    ],
)
def test_the_other_columns_of_a_claims_system_do_not_stop_an_open_claim(column, ledger):
    assert outcomes(run([claim("1", **column)], roster("a"), ledger)) == {"1": "a"}


def test_refreshed_counts_need_the_entry_that_they_include(ledger):
    run(claims(27), roster(adjuster("a", 0, 64)), ledger)
    for dry_run in False, True:
        with pytest.raises(InputError, match=r"gives no ledger_through.*27 if it includes every"):
            run(claims(50, "D"), roster(adjuster("a", 27, 64)), ledger, dry_run=dry_run)
    with pytest.raises(InputError, match="gives no ledger_through"):
        reassign(ledger, "C0000", "b", roster=roster(adjuster("a", 27), "b"), by="me", reason="asked", on=DAY)

    named = roster(adjuster("a", 27, 64, ledger_through=27))
    assert shares(run(claims(50, "D"), named, ledger)) == {"a": 64 - 27, "at_capacity": 13}
    with pytest.raises(InputError, match="gives no ledger_through"):
        run([], roster(adjuster("a", 27, 64)), ledger)


def test_the_counts_of_an_adjuster_who_returns_to_the_roster_are_checked(ledger):
    run(claims(2), roster("a"), ledger)
    run(claims(2, "D"), roster("b"), ledger)
    with pytest.raises(InputError, match="adjuster a had open_claims 0"):
        run([claim("new")], roster(adjuster("a", 2), "b"), ledger)


def test_counts_may_change_where_nothing_can_be_counted_twice(ledger):
    run(claims(1), roster(adjuster("a", 5, 5)), ledger)
    assert run([], roster(adjuster("a", 4, 5)), ledger).assigned == 1
    assert run([claim("x")], roster(adjuster("a", 4, 9), adjuster("newcomer", 99)), ledger).assigned == 1
    none_included = roster(adjuster("a", 1, 9, ledger_through=0))
    assert run([claim("y")], none_included, ledger).summary.load.rows() == [("a", 1 + 3, 9)]
