"""The ledger's tables, and the triggers that keep them append-only."""

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Column,
    Connection,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

FORMAT = 1

EntryNumber = BigInteger().with_variant(Integer, "sqlite")
tables = MetaData()

header = Table("seriatim_ledger", tables, Column("format", Integer, primary_key=True, autoincrement=False))
facts = Table(
    "seriatim_facts",
    tables,
    Column("hash", Text, primary_key=True),
    Column("body", Text, nullable=False),
)
entries = Table(
    "seriatim_entries",
    tables,
    Column("entry", EntryNumber, CheckConstraint("entry > 0"), primary_key=True, autoincrement=False),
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
    UniqueConstraint("claim_id", "round"),
    CheckConstraint("(adjuster_id IS NULL) <> (queue IS NULL)"),
)
# Every entry is its own message, so writing a decision and its message is one act.
outbox = Table("seriatim_outbox", tables, Column("published_through", EntryNumber, nullable=False))

REFUSAL = "'the ledger is append-only'"


def create(connection: Connection) -> None:
    tables.create_all(connection)
    connection.execute(header.insert().values(format=FORMAT))
    connection.execute(outbox.insert().values(published_through=0))
    protect(connection)
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(
            "CREATE OR REPLACE FUNCTION seriatim_refuse() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN RAISE EXCEPTION {REFUSAL}; END $$"
        )
        for table in facts, entries:
            connection.exec_driver_sql(
                f"CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {table} "
                "EXECUTE FUNCTION seriatim_refuse()"
            )


def protect(connection: Connection) -> None:
    """Give an SQLite ledger whichever triggers it lacks."""
    if connection.dialect.name != "sqlite":
        return
    # REPLACE deletes the row that is in its way without firing the delete trigger.
    keys = {facts: "hash = NEW.hash", entries: "(claim_id = NEW.claim_id AND round = NEW.round)"}
    for table, same_key in keys.items():
        replaces = f"WHEN EXISTS (SELECT 1 FROM {table} WHERE rowid = NEW.rowid OR {same_key})"
        for change, condition in ("update", ""), ("delete", ""), ("insert", replaces):
            connection.exec_driver_sql(
                f"CREATE TRIGGER IF NOT EXISTS {table}_no_{change} BEFORE {change} ON {table} {condition} "
                f"BEGIN SELECT RAISE(ABORT, {REFUSAL}); END"
            )
