"""The ledger shows tampering, and its format is a promise."""

import contextlib
import hashlib
import json
import sqlite3
from pathlib import Path

import pytest

from assignment.support import DAY, claim, claims, outcomes, roster, run, sql, tamper
from seriatim.assignment import (
    Claim,
    LedgerBroken,
    explain,
    publish,
    reassign,
    reindex,
    summarize,
    verify_ledger,
)
from seriatim.assignment.ledger import open_ledger
from seriatim.assignment.schema import canonical_json
from seriatim.assignment.snapshots import Snapshots
from seriatim.errors import InputError

FORMAT_1_HEAD = "d05765d44812a618e1fec3c53d0913c16c0fce2f8976df6678039823f4239de6"


@pytest.fixture
def head(ledger):
    return run(claims(5), roster("a", "b"), ledger).summary.head


def documented_hashes(ledger):
    """The chain by the recipe in docs/ledger.md."""
    hash = "0" * 64
    for *columns, _ in sql(ledger, "SELECT * FROM seriatim_entries ORDER BY entry"):
        hash = hashlib.sha256(json.dumps([hash, *columns], separators=(",", ":")).encode()).hexdigest()
        yield hash


def restore_format_1(ledger):
    with contextlib.closing(sqlite3.connect(ledger)) as database:
        database.executescript(Path(__file__).with_name("ledger_format_1.sql").read_text(encoding="utf-8"))


def forge(ledger, statement):
    tamper(ledger, statement)
    for entry, hash in enumerate(documented_hashes(ledger), 1):
        sql(ledger, "UPDATE seriatim_entries SET hash = ? WHERE entry = ?", hash, entry)


def test_the_database_itself_refuses_changes(ledger, head):
    for statement in "UPDATE seriatim_entries SET rationale = ''", "DELETE FROM seriatim_facts":
        with pytest.raises(sqlite3.IntegrityError, match="append-only"):
            sql(ledger, statement)


@pytest.mark.parametrize(
    ("table", "change"),
    [("facts", "body = ''"), ("entries", "round = 9"), ("entries", "entry = entry + 100")],
)
@pytest.mark.parametrize("stored", [False, True], ids=["new", "format 1"])
def test_sqlite_refuses_to_replace_a_row(table, change, stored, ledger):
    if stored:
        restore_format_1(ledger)
    run([claim("new")], roster("z"), ledger)
    sql(ledger, f"CREATE TABLE forged AS SELECT * FROM seriatim_{table} LIMIT 1")
    sql(ledger, f"UPDATE forged SET {change}")
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        sql(ledger, f"REPLACE INTO seriatim_{table} SELECT * FROM forged")


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "WIN1252"])
def test_a_database_in_another_encoding_works_or_names_the_cause(encoding, postgres_server):
    import psycopg

    name = encoding.lower()
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    url = f"{postgres_server}/{name}"
    run([claim("é")], roster("Zoë"), url)
    assert explain(url, "é").history[0].adjuster_id == "Zoë"
    if encoding == "WIN1252":
        with pytest.raises(InputError, match=r"cannot store.*UTF8"):
            run([claim("2")], roster("Nguyễn"), url)
    else:
        assert outcomes(run([claim("2")], roster("Nguyễn"), url)) == {"2": "Nguyễn"}


def test_postgresql_refuses_changes_and_shows_one_that_was_forced(postgres):
    import psycopg

    run(claims(3), roster("a"), postgres)
    edit = "UPDATE seriatim_entries SET adjuster_id = 'z' WHERE entry = 2"
    with psycopg.connect(postgres, autocommit=True) as connection:
        for statement in edit, "DELETE FROM seriatim_facts", "TRUNCATE seriatim_entries":
            with pytest.raises(psycopg.errors.RaiseException, match="append-only"):
                connection.execute(statement)
        connection.execute(f"ALTER TABLE seriatim_entries DISABLE TRIGGER append_only; {edit}")
    with pytest.raises(LedgerBroken, match="entry 2 was changed") as failure:
        verify_ledger(postgres)
    assert "horse" not in str(failure.value)


def test_an_edit_to_any_column_shows(ledger, head):
    sound = ledger.read_bytes()
    for _, column, *_ in sql(ledger, "PRAGMA table_info(seriatim_entries)")[1:]:
        also = ", adjuster_id = NULL" if column == "queue" else ""
        ledger.write_bytes(sound)
        tamper(ledger, f"UPDATE seriatim_entries SET {column} = x'39'{also} WHERE entry = 3")
        with pytest.raises(LedgerBroken, match="entry 3 was changed"):
            verify_ledger(ledger)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("DELETE FROM seriatim_entries WHERE entry = 1", "entry 1 is missing"),
        ("DELETE FROM seriatim_entries WHERE entry = 4", "entry 4 is missing"),
        ("UPDATE seriatim_facts SET body = replace(body, 'TX', 'LA')", "facts .* were changed"),
        ("DELETE FROM seriatim_facts", "facts .* removed"),
    ],
)
def test_a_deleted_row_and_edited_facts_show(statement, cause, ledger, head):
    tamper(ledger, statement)
    with pytest.raises(LedgerBroken, match=cause):
        verify_ledger(ledger)


def test_nothing_is_decided_explained_or_published_from_an_edited_entry(ledger, head, tmp_path):
    tamper(ledger, "UPDATE seriatim_entries SET adjuster_id = 'z' WHERE entry = 2")
    for use in (
        lambda: run(claims(2), roster("a"), ledger),
        lambda: reassign(ledger, "C0001", "a", roster=roster("a"), by="lead", reason="asked", on=DAY),
        lambda: reindex(ledger),
        lambda: explain(ledger, "C0001"),
        lambda: publish(ledger, tmp_path / "messages"),
    ):
        with pytest.raises(LedgerBroken):
            use()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("adjuster_id = 'a'", "not the decision that its facts give"),
        ("adjuster_id = 'z', actor = 'lead'", "does not follow"),
        ("snapshot = NULL", "not the decision that its facts give"),
        ("claim_id = 'C0000', round = 2, previous_adjuster_id = 'a'", "does not follow"),
    ],
)
def test_replay_catches_a_wrong_decision_under_sound_hashes(change, cause, ledger, head):
    forge(ledger, f"UPDATE seriatim_entries SET {change} WHERE entry = 2")
    with pytest.raises(LedgerBroken, match=f"entry 2 .*{cause}"):
        verify_ledger(ledger)


@pytest.mark.parametrize(
    "statement",
    ["DELETE FROM seriatim_entries WHERE entry = 5", "UPDATE seriatim_entries SET rationale = ''"],
)
def test_only_a_kept_head_shows_a_cut_or_rewritten_chain(statement, ledger, head):
    forge(ledger, statement)
    for use in lambda: verify_ledger(ledger), lambda: run([claim("new")], roster("a"), ledger):
        with pytest.raises(LedgerBroken, match=r"seriatim_\w+ does not match|do not end where its index"):
            use()
    assert reindex(ledger) == verify_ledger(ledger) != head
    with pytest.raises(LedgerBroken, match="cut off or written again"):
        verify_ledger(ledger, head.hash)


def test_a_kept_head_still_verifies_after_the_ledger_has_grown(ledger, head):
    run([claim("new")], roster("a"), ledger)
    assert verify_ledger(ledger, head.hash).entry == 6


def test_a_newer_format_is_refused(ledger, head):
    sql(ledger, "UPDATE seriatim_ledger SET format = 3")
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        run([claim("new")], roster("a"), ledger)


def test_a_file_that_is_no_ledger_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("claim_id,loss_state\n" * 50)
    sql(tmp_path / "other", "CREATE TABLE policies (id)")
    for path in tmp_path / "notes", tmp_path / "other":
        before = path.read_bytes()
        with pytest.raises(InputError, match="ledger"):
            run(claims(1), roster("a"), path)
        assert path.read_bytes() == before
    with pytest.raises(InputError, match="There is no ledger"):
        verify_ledger(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


def test_a_ledger_of_format_1_still_verifies_and_grows(ledger):
    """Never regenerate this fixture: it stands for every ledger that users already have."""
    restore_format_1(ledger)
    assert list(documented_hashes(ledger))[-1] == verify_ledger(ledger).hash == FORMAT_1_HEAD
    assert explain(ledger, "007").history[-1].actor == "supervisor"
    assert outcomes(run([claim("new")], roster("z"), ledger))["new"] == "z"
    assert verify_ledger(ledger, FORMAT_1_HEAD).hash != FORMAT_1_HEAD
    assert [explain(ledger, id).snapshot.rules for id in ("007", "tx", "new")] == [1, 1, 3]


def test_a_ledger_of_format_1_is_reassigned_and_published_from_where_it_stopped(ledger, tmp_path):
    restore_format_1(ledger)
    ((through,),) = sql(ledger, "SELECT published_through FROM seriatim_outbox")
    assert reassign(ledger, "007", "z", roster=roster("z"), by="lead", reason="asked", on=DAY).round == 3
    assert publish(ledger, tmp_path / "messages") == 14 - through
    keys = "entry, recorded_at, claim_id, adjuster_id, queue, previous_adjuster_id, rationale"
    rows = sql(ledger, f"SELECT hash, {keys} FROM seriatim_entries WHERE entry > ? ORDER BY entry", through)
    sent = [json.loads(line) for line in (tmp_path / "messages").read_text().splitlines()]
    actions = [message.pop("action") for message in sent]
    assert sent == [dict(zip(["id", *keys.split(", ")], row, strict=True)) for row in rows]
    assert actions == ["assign"] * 3 + ["reassign"] + ["assign"] * 3 + ["reassign"]
    assert verify_ledger(ledger, FORMAT_1_HEAD).entry == 14


def test_claims_and_facts_are_still_written_as_format_1_wrote_them(ledger):
    restore_format_1(ledger)
    for (text,) in sql(ledger, "SELECT claim FROM seriatim_entries"):
        assert canonical_json(Claim.from_json(text).to_dict()) == text
    stored = dict(sql(ledger, "SELECT hash, body FROM seriatim_facts"))
    with open_ledger(ledger) as opened:
        for (hash,) in sql(ledger, "SELECT DISTINCT snapshot FROM seriatim_entries WHERE snapshot NOT NULL"):
            written = Snapshots(None)
            root = json.loads(written.unsaved.pop(written.write(Snapshots(opened).read(hash), None)))
            assert root == json.loads(stored[hash]) | {"max_license_age_days": None, "routing": {}}
            assert written.unsaved.items() <= stored.items()


def test_a_later_version_of_the_rules_is_refused_and_not_called_tampering(ledger, monkeypatch):
    with monkeypatch.context() as later_release:
        later_release.setattr("seriatim.assignment.lookups.RULES_VERSION", 4)
        later_release.setattr("seriatim.assignment.snapshots.RULES_VERSION", 4)
        run(claims(1), roster("a"), ledger)
    for use in (
        lambda: verify_ledger(ledger),
        lambda: explain(ledger, "C0000"),
        lambda: summarize(ledger),
        lambda: run([claim("new")], roster("z"), ledger),
        lambda: reassign(ledger, "C0000", "z", roster=roster("z"), by="lead", reason="asked", on=DAY),
    ):
        with pytest.raises(InputError, match=r"version 4 of the selection rules.*versions 1 to 3. Upgrade"):
            use()
    assert sql(ledger, "SELECT count(*) FROM seriatim_entries") == [(1,)]


def test_each_entry_is_replayed_under_its_own_version_of_the_rules(ledger, head):
    backdated = "UPDATE seriatim_entries SET claim = replace(claim, '2026-09-01', '2026-10-01')"
    forge(ledger, backdated)
    with pytest.raises(LedgerBroken, match="entry 1 is not the decision"):
        verify_ledger(ledger)

    ledger.unlink()
    restore_format_1(ledger)
    forge(ledger, backdated)
    assert verify_ledger(ledger).entry == 13  # version 1 allowed a day before the report


@pytest.mark.parametrize("claim_id", ["C0000", "C0004", "unknown"])
@pytest.mark.parametrize(
    ("spoil", "statement"),
    [
        (tamper, "UPDATE seriatim_entries SET rationale = '' WHERE entry = 5"),
        (tamper, "UPDATE seriatim_entries SET claim_id = 'other' WHERE entry = 5"),
        (tamper, "UPDATE seriatim_outbox SET published_through = 6"),
        (forge, "UPDATE seriatim_entries SET adjuster_id = 'b' WHERE entry = 5"),
        (forge, "UPDATE seriatim_entries SET claim_id = 'other' WHERE entry = 5"),
        (forge, "UPDATE seriatim_entries SET claim = '{}' WHERE entry = 5"),
    ],
)
def test_no_claim_is_explained_from_a_broken_or_forged_chain(spoil, statement, claim_id, ledger, head, cli):
    spoil(ledger, statement)
    status, said, error = cli("ledger explain", str(ledger), claim_id)
    assert (status, said) == (1, "") and "does not verify" in error
