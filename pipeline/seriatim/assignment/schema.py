"""Ledger format 2: the tables, and the hash of an entry. Format 1 lacks the index and `seriatim_refused`.

Every later release must read these same bytes. The stored names are those spelt out here and in
snapshots.py, and the fields of `Claim`, `Routing` and the `Fact` models.
"""

import hashlib
import json
from collections.abc import Iterable
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sql
from pydantic_core import to_json
from sqlalchemy import Column, Integer, Table, Text

from seriatim.assignment.facts import Screening

FORMAT = 2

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
REFUSED = Table(
    "seriatim_refused",
    TABLES,
    Column("entry", _ENTRY_NUMBER, primary_key=True, autoincrement=False),
    Column("cause", Text, nullable=False),
)


def _index_table(name: str, key_width: int, **columns: Any) -> Table:
    """Declare a table of the index, whose first columns are its key. `entry` last changed each row."""
    key = sql.PrimaryKeyConstraint(*list(columns)[:key_width])
    declared = (Column(column, kind, autoincrement=False) for column, kind in columns.items())
    return Table(f"seriatim_{name}", TABLES, *declared, key, sqlite_with_rowid=False)


CLAIMS = _index_table(
    "claims",
    2,
    loose_id=Text,
    claim_id=Text,
    entry=_ENTRY_NUMBER,
    round=Integer,
    adjuster_id=Text,
    queue=Text,
    policyholder_id=Text,
    reported_at=Text,
    shortfall=Text,
    needs=Text,
    estimate=sql.Double,
)
ADJUSTERS = _index_table("adjusters", 1, adjuster_id=Text, entry=_ENTRY_NUMBER, held=Integer, snapshot=Text)
LOADS = _index_table("loads", 2, adjuster_id=Text, entry=_ENTRY_NUMBER, held=Integer)
DAYS = _index_table("days", 2, day=Text, adjuster_id=Text, entry=_ENTRY_NUMBER, taken=Integer)
STATE = _index_table(
    "state", 1, id=Integer, entry=_ENTRY_NUMBER, hash=Text, snapshot=Text, released=_ENTRY_NUMBER
)
for _column in CLAIMS.c.policyholder_id, CLAIMS.c.shortfall:
    _filled = _column.is_not(None)
    sql.Index(f"{CLAIMS}_by_{_column.name}", _column, sqlite_where=_filled, postgresql_where=_filled)

canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode
_REFUSAL = "'the ledger is append-only'"


class Action(StrEnum):
    """What an entry does to its claim."""

    ASSIGN = "assign"
    REASSIGN = "reassign"
    AMEND = "amend"
    CLOSE = "close"
    WITHDRAW = "withdraw"
    REOPEN = "reopen"
    CLEAR_CONFLICT = "clear_conflict"
    IMPORT = "import"
    REROUTE = "reroute"


# A claim that these actions have ended has no owner, and their word in place of a queue.
ENDINGS = {Action.CLOSE: "closed", Action.WITHDRAW: "withdrawn"}


class Head(NamedTuple):
    """The end of the chain. A copy that is kept elsewhere vouches for every entry up to it."""

    entry: int
    hash: str


EMPTY_HEAD = Head(0, "0" * 64)


class Entry(NamedTuple):
    """One decision. Its fields are the columns of `seriatim_entries`, by name and in order.

    `claim`, `conflicted` and `unscreened` are JSON text. `actor` is who asked for the action, if they said.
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
    hash: str

    @property
    def head(self) -> Head:
        return Head(self.entry, self.hash)

    @property
    def screening(self) -> Screening:
        conflicted, unscreened = tuple(json.loads(self.conflicted)), tuple(json.loads(self.unscreened))
        return Screening(conflicted, unscreened, tuple(self._beside_claim("cleared") or ()))

    @property
    def action(self) -> Action:
        if named := self._beside_claim("action"):
            return Action(named)
        return Action.REASSIGN if self.actor else Action.ASSIGN

    @property
    def is_closed(self) -> bool:
        """Whether the claim has been closed or withdrawn."""
        return self.queue in ENDINGS.values()

    @property
    def outcome(self) -> str:
        if self.adjuster_id:
            return f"assigned to {self.adjuster_id}"
        return str(self.queue) if self.is_closed else f"queued as {self.queue}"

    @property
    def shortfall(self) -> str | None:
        """What the claim lacks, if it waits in a queue."""
        return self.rationale.rpartition("Lacks ")[2] if self.queue and not self.is_closed else None

    def to_message(self) -> dict[str, Any]:
        """Return the message that is published for this entry, as plain JSON values."""
        keys = "entry", "recorded_at", "claim_id", "adjuster_id", "queue", "previous_adjuster_id", "rationale"
        return {"id": self.hash} | {key: getattr(self, key) for key in keys} | {"action": self.action.value}

    def _beside_claim(self, key: str) -> Any:
        """Return a value that is stored in the claim's JSON, so that both formats hash the same columns."""
        return json.loads(self.claim).get(key) if f'"{key}":' in self.claim else None


def create_tables(connection: sql.Connection) -> None:
    TABLES.create_all(connection)
    connection.execute(HEADER.insert().values(format=FORMAT))
    connection.execute(OUTBOX.insert().values(published_through=0))
    connection.execute(STATE.insert().values((1, *EMPTY_HEAD, None, 0)))
    _add_sqlite_triggers(connection)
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


def empty_index(connection: sql.Connection) -> None:
    """Give a ledger of either format the tables of this one, with nothing in its index."""
    TABLES.drop_all(connection, [CLAIMS, ADJUSTERS, LOADS, DAYS, STATE])
    TABLES.create_all(connection)
    connection.execute(HEADER.update().values(format=FORMAT))
    _add_sqlite_triggers(connection)


def _add_sqlite_triggers(connection: sql.Connection) -> None:
    """Give an SQLite ledger whichever triggers it lacks. One of format 1 may have fewer."""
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


def chain_hash(previous: Head, cells: Iterable[object]) -> str:
    """Return the hash of an entry from the head before it and all its other cells."""
    # These are the bytes of `canonical_json`, made faster. A cell that was edited into a blob fails its hash.
    text = to_json([previous.hash, *cells], ensure_ascii=True, bytes_mode="hex")
    return hashlib.sha256(text.replace(b"\x7f", b"\\u007f")).hexdigest()


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
