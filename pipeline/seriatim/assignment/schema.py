"""Ledger format 1: the tables, the hash of an entry, and the JSON documents that hold a snapshot.

Every later release must read and write these same bytes. The stored names are those spelt out here, and
those of `CLAIM_COLUMNS` and the `Fact` models in facts.py.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import Column, Integer, Table, Text

from seriatim.assignment.facts import Adjuster, AdjusterWorkload, Fact, License, Screening, Snapshot

FORMAT = 1

TABLES = sql.MetaData()
_ENTRY_NUMBER = sql.BigInteger().with_variant(Integer, "sqlite")
HEADER = Table("seriatim_ledger", TABLES, Column("format", Integer, primary_key=True, autoincrement=False))
FACTS = Table(
    "seriatim_facts", TABLES, Column("hash", Text, primary_key=True), Column("body", Text, nullable=False)
)
ENTRIES = Table(
    "seriatim_entries",
    TABLES,
    Column("entry", _ENTRY_NUMBER, sql.CheckConstraint("entry > 0"), primary_key=True, autoincrement=False),
    Column("recorded_at", Text, nullable=False),
    Column("claim_id", Text, nullable=False),
    Column("round", Integer, nullable=False),
    Column("adjuster_id", Text),
    Column("queue", Text),
    Column("previous_adjuster_id", Text),
    Column("actor", Text),
    Column("rationale", Text, nullable=False),
    Column("claim", Text, nullable=False),
    Column("conflicted", Text, nullable=False),
    Column("unscreened", Text, nullable=False),
    Column("snapshot", Text),
    Column("hash", Text, nullable=False),
    sql.UniqueConstraint("claim_id", "round"),
    sql.CheckConstraint("(adjuster_id IS NULL) <> (queue IS NULL)"),
)
# Each entry is its own message, so the outbox needs only the number of the last one that was published.
OUTBOX = Table("seriatim_outbox", TABLES, Column("published_through", _ENTRY_NUMBER, nullable=False))

# With `default`, a cell that someone has edited into a blob fails its hash, and does not crash the reader.
canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=repr).encode
_REFUSAL = "'the ledger is append-only'"


class Head(NamedTuple):
    """The end of the chain. A copy that is kept elsewhere vouches for every entry up to it."""

    entry: int
    hash: str


EMPTY_HEAD = Head(0, "0" * 64)


class Entry(NamedTuple):
    """One decision. Its fields are the columns of `seriatim_entries`, by name and in order.

    `claim`, `conflicted` and `unscreened` are JSON text. `actor` is set only on a reassignment.
    """

    entry: int
    recorded_at: str
    claim_id: str
    round: int
    adjuster_id: str | None
    queue: str | None
    previous_adjuster_id: str | None
    actor: str | None
    rationale: str
    claim: str
    conflicted: str
    unscreened: str
    snapshot: str | None
    hash: str = ""

    @property
    def head(self) -> Head:
        return Head(self.entry, self.hash)

    @property
    def screening(self) -> Screening:
        return Screening(tuple(json.loads(self.conflicted)), tuple(json.loads(self.unscreened)))

    def hash_after(self, previous: Head) -> str:
        return sha256(canonical_json([previous.hash, *self[:-1]]))

    def to_message(self) -> dict[str, Any]:
        """Return the message that is published for this entry, as plain JSON values."""
        keys = "entry", "recorded_at", "claim_id", "adjuster_id", "queue", "previous_adjuster_id", "rationale"
        return {"id": self.hash} | {key: getattr(self, key) for key in keys}


def encode_snapshot(snapshot: Snapshot) -> tuple[str, dict[str, str]]:
    """Return the hash by which entries cite a snapshot, and its JSON documents under their own hashes.

    The lists are separate documents, so that a new workload does not store the licences again.
    """
    lists = {
        "skills": _json_list(snapshot.adjusters),
        "workload": _json_list(snapshot.workloads),
        "licenses": _json_list(snapshot.licenses),
    }
    keys = {
        "rules": snapshot.rules,
        "on": snapshot.on.isoformat(),
        "exempt_states": sorted(snapshot.exempt_states),
        "licenses_as_of": snapshot.licenses_as_of,
        "max_license_age_days": snapshot.max_license_age_days,
        "fetched_at": snapshot.fetched_at,
    }
    root = canonical_json(keys | {name: sha256(body) for name, body in lists.items()})
    return sha256(root), {sha256(body): body for body in (*lists.values(), root)}


def decode_snapshot(root: dict[str, Any], read_document: Callable[[str], Any]) -> Snapshot:
    return Snapshot(
        rules=root["rules"],
        on=date.fromisoformat(root["on"]),
        adjusters=tuple(map(Adjuster.model_validate, read_document(root["skills"]))),
        workloads=tuple(map(AdjusterWorkload.model_validate, read_document(root["workload"]))),
        licenses=tuple(map(License.model_validate, read_document(root["licenses"]))),
        exempt_states=frozenset(root["exempt_states"]),
        licenses_as_of=root["licenses_as_of"],
        max_license_age_days=root.get("max_license_age_days"),  # version 1 of the rules has none
        fetched_at=root["fetched_at"],
    )


def create_tables(connection: sql.Connection) -> None:
    TABLES.create_all(connection)
    connection.execute(HEADER.insert().values(format=FORMAT))
    connection.execute(OUTBOX.insert().values(published_through=0))
    add_sqlite_triggers(connection)
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(
            "CREATE OR REPLACE FUNCTION seriatim_refuse() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN RAISE EXCEPTION {_REFUSAL}; END $$"
        )
        for table in FACTS, ENTRIES:
            connection.exec_driver_sql(
                f"CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {table} "
                "EXECUTE FUNCTION seriatim_refuse()"
            )


def add_sqlite_triggers(connection: sql.Connection) -> None:
    """Give an SQLite ledger whichever triggers it lacks. An earlier release created fewer of them."""
    if connection.dialect.name != "sqlite":
        return
    # REPLACE deletes the row that is in its way without firing the delete trigger.
    keys = {FACTS: "hash = NEW.hash", ENTRIES: "(claim_id = NEW.claim_id AND round = NEW.round)"}
    for table, same_key in keys.items():
        replaces = f"WHEN EXISTS (SELECT 1 FROM {table} WHERE rowid = NEW.rowid OR {same_key})"
        for change, condition in ("update", ""), ("delete", ""), ("insert", replaces):
            connection.exec_driver_sql(
                f"CREATE TRIGGER IF NOT EXISTS {table}_no_{change} BEFORE {change} ON {table} {condition} "
                f"BEGIN SELECT RAISE(ABORT, {_REFUSAL}); END"
            )


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _json_list(facts: Iterable[Fact]) -> str:
    """Return the facts in sorted order, so that they have the same hash however they arrived."""
    rows = (fact.model_dump(mode="json", by_alias=True, exclude_defaults=True) for fact in facts)
    return f"[{','.join(sorted(map(canonical_json, rows)))}]"
