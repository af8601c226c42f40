"""Ledger format 1: the tables, the hash of an entry, and the JSON documents that hold a snapshot.

Every later release must read and write these same bytes. Each stored name is therefore spelt out, here or in
`Claim.to_dict`, and none is taken from the name of a class or a field.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import sqlalchemy as sql

from seriatim.assignment.facts import Adjuster, AdjusterWorkload, Leave, License, Screening, Snapshot

FORMAT = 1

TABLES = sql.MetaData()
_ENTRY_NUMBER = sql.BigInteger().with_variant(sql.Integer, "sqlite")
HEADER = sql.Table(
    "seriatim_ledger", TABLES, sql.Column("format", sql.Integer, primary_key=True, autoincrement=False)
)
FACTS = sql.Table(
    "seriatim_facts",
    TABLES,
    sql.Column("hash", sql.Text, primary_key=True),
    sql.Column("body", sql.Text, nullable=False),
)
ENTRIES = sql.Table(
    "seriatim_entries",
    TABLES,
    sql.Column(
        "entry", _ENTRY_NUMBER, sql.CheckConstraint("entry > 0"), primary_key=True, autoincrement=False
    ),
    sql.Column("recorded_at", sql.Text, nullable=False),
    sql.Column("claim_id", sql.Text, nullable=False),
    sql.Column("round", sql.Integer, nullable=False),
    sql.Column("adjuster_id", sql.Text),
    sql.Column("queue", sql.Text),
    sql.Column("previous_adjuster_id", sql.Text),
    sql.Column("actor", sql.Text),
    sql.Column("rationale", sql.Text, nullable=False),
    sql.Column("claim", sql.Text, nullable=False),
    sql.Column("conflicted", sql.Text, nullable=False),
    sql.Column("unscreened", sql.Text, nullable=False),
    sql.Column("snapshot", sql.Text),
    sql.Column("hash", sql.Text, nullable=False),
    sql.UniqueConstraint("claim_id", "round"),
    sql.CheckConstraint("(adjuster_id IS NULL) <> (queue IS NULL)"),
)
# Each entry is its own message, so the outbox needs only the number of the last one that was published.
OUTBOX = sql.Table("seriatim_outbox", TABLES, sql.Column("published_through", _ENTRY_NUMBER, nullable=False))

# With `default`, a cell that someone has edited into a blob fails its hash, and does not crash the reader.
canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=repr).encode
_REFUSAL = "'the ledger is append-only'"


class Head(NamedTuple):
    """The head is the end of the chain. A copy that is kept elsewhere vouches for every entry up to it."""

    entry: int
    hash: str


EMPTY_HEAD = Head(0, "0" * 64)


class Entry(NamedTuple):
    """An entry records one decision. Its fields are the columns of `seriatim_entries`, in order.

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
        """Return the hash that chains this entry to the one before it."""
        return sha256(canonical_json([previous.hash, *self[:-1]]))

    def to_message(self) -> dict[str, Any]:
        """Return the message that is published for this entry, as plain JSON values."""
        return {
            "id": self.hash,
            "entry": self.entry,
            "recorded_at": self.recorded_at,
            "claim_id": self.claim_id,
            "adjuster_id": self.adjuster_id,
            "queue": self.queue,
            "previous_adjuster_id": self.previous_adjuster_id,
            "rationale": self.rationale,
        }


class StoredSnapshot(NamedTuple):
    """Entries cite a snapshot by its hash. `documents` holds its JSON texts, each under its own hash."""

    hash: str
    documents: dict[str, str]


def encode_snapshot(snapshot: Snapshot) -> StoredSnapshot:
    """Return a snapshot as four documents, so that a new workload does not store the licences again."""
    skills = _json_list(
        _row(adjuster_id=each.adjuster_id, skills=each.skills or None, authority=each.authority)
        for each in snapshot.adjusters
    )
    workload = _json_list(
        _row(
            adjuster_id=each.adjuster_id,
            open_claims=each.open_claims,
            capacity=each.capacity,
            ledger_through=each.ledger_through,
            leave=[_row(starts=leave.starts, ends=leave.ends) for leave in each.leave] or None,
        )
        for each in snapshot.workloads
    )
    licenses = _json_list(
        _row(
            adjuster_id=each.adjuster_id,
            state=each.state,
            starts=each.starts,
            expires=each.expires,
            catastrophe=each.catastrophe,
            as_of=each.as_of,
        )
        for each in snapshot.licenses
    )
    root = canonical_json(
        {
            "rules": snapshot.rules,
            "on": snapshot.on.isoformat(),
            "skills": sha256(skills),
            "workload": sha256(workload),
            "licenses": sha256(licenses),
            "exempt_states": sorted(snapshot.exempt_states),
            "licenses_as_of": snapshot.licenses_as_of and snapshot.licenses_as_of.isoformat(),
            "max_license_age_days": snapshot.max_license_age_days,
            "fetched_at": snapshot.fetched_at,
        }
    )
    return StoredSnapshot(sha256(root), {sha256(body): body for body in (skills, workload, licenses, root)})


def decode_snapshot(root: dict[str, Any], read_document: Callable[[str], Any]) -> Snapshot:
    """Return a stored snapshot. It is not validated again, since a later release may validate differently."""
    adjusters = tuple(
        Adjuster.model_construct(
            adjuster_id=row["adjuster_id"],
            skills=tuple(row.get("skills", ())),
            authority=row.get("authority"),
        )
        for row in read_document(root["skills"])
    )
    workloads = tuple(
        AdjusterWorkload.model_construct(
            adjuster_id=row["adjuster_id"],
            open_claims=row["open_claims"],
            capacity=row["capacity"],
            ledger_through=row.get("ledger_through"),
            leave=tuple(
                Leave.model_construct(starts=date.fromisoformat(leave["starts"]), ends=_date(leave, "ends"))
                for leave in row.get("leave", ())
            ),
        )
        for row in read_document(root["workload"])
    )
    licenses = tuple(
        License.model_construct(
            adjuster_id=row["adjuster_id"],
            state=row["state"],
            starts=_date(row, "starts"),
            expires=_date(row, "expires"),
            catastrophe=row.get("catastrophe"),
            as_of=_date(row, "as_of"),
        )
        for row in read_document(root["licenses"])
    )
    return Snapshot(
        rules=root["rules"],
        on=date.fromisoformat(root["on"]),
        adjusters=adjusters,
        workloads=workloads,
        licenses=licenses,
        exempt_states=frozenset(root["exempt_states"]),
        licenses_as_of=_date(root, "licenses_as_of"),
        max_license_age_days=root.get("max_license_age_days"),  # version 1 of the rules has none
        fetched_at=root["fetched_at"],
    )


def create_tables(connection: sql.Connection) -> None:
    """Create an empty ledger, with triggers that refuse any change to its entries and facts."""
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
    """Return the present time as a ledger stores it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def _row(**values: object) -> dict[str, object]:
    """Return a stored row, in which dates are text and a missing value has no key."""
    given = {key: value for key, value in values.items() if value is not None}
    return {key: value.isoformat() if isinstance(value, date) else value for key, value in given.items()}


def _json_list(rows: Iterable[object]) -> str:
    """Return the rows in sorted order, so that the same facts have the same hash however they arrived."""
    return f"[{','.join(sorted(map(canonical_json, rows)))}]"


def _date(row: dict[str, Any], key: str) -> date | None:
    return date.fromisoformat(row[key]) if row.get(key) else None
