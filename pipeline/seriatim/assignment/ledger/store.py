"""Reading and appending. The chain and the facts are checked against their hashes as they are read."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, func, inspect, select

from seriatim.assignment.ledger import schema
from seriatim.assignment.ledger.database import Database, Location
from seriatim.assignment.ledger.entries import START, Entry, Head, sha256
from seriatim.errors import InputError, RunError

PAGE = 5000  # entries per read; in SQLite, a long read would block every writer


class NoLedger(InputError):
    """Nothing has been assigned there yet."""


class LedgerBroken(RunError):
    """The ledger is not as it was written."""


class Ledger:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.name = database.name

    def broken(self, how: str) -> LedgerBroken:
        return LedgerBroken(f"The ledger {self.name} does not verify: {how}.")

    def entries(self, after: Head = START, within: Connection | None = None) -> Iterator[Entry]:
        while page := self.page(after, PAGE, within):
            yield from page
            after = page[-1].head

    def page(self, after: Head, most: int, within: Connection | None = None) -> list[Entry]:
        number = schema.entries.c.entry
        query = schema.entries.select().where(number > after.entry).order_by(number).limit(most)
        with contextlib.nullcontext(within) if within else self.database.transaction() as connection:
            page = [Entry(*row) for row in connection.execute(query)]
        for entry in page:
            if entry.entry != after.entry + 1:
                raise self.broken(f"entry {after.entry + 1} is missing")
            if entry.hash != entry.hash_after(after):
                raise self.broken(f"entry {entry.entry} was changed after it was written")
            after = entry.head
        return page

    def entries_of(self, claim_id: str) -> list[Entry]:
        """Found by index, so not checked: read the chain as far as the last before relying on them."""
        column = schema.entries.c
        query = schema.entries.select().where(column.claim_id == claim_id).order_by(column.entry)
        with self.database.transaction() as connection:
            return [Entry(*row) for row in connection.execute(query)]

    def document(self, hash: str) -> Any:
        with self.database.transaction() as connection:
            body = connection.scalar(select(schema.facts.c.body).where(schema.facts.c.hash == hash))
        if body is None or sha256(str(body)) != hash:
            raise self.broken(f"the facts stored as {hash} were changed or removed")
        return json.loads(body)

    def append(self, within: Connection, entries: Sequence[Entry], documents: Mapping[str, str]) -> None:
        schema.protect(within)
        stored = set(within.scalars(select(schema.facts.c.hash).where(schema.facts.c.hash.in_(documents))))
        for hash in documents.keys() - stored:
            within.execute(schema.facts.insert().values(hash=hash, body=documents[hash]))
        within.execute(schema.entries.insert(), [entry._asdict() for entry in entries])

    def head_at(self, entry: int) -> Head | None:
        if entry == START.entry:
            return START
        with self.database.transaction() as connection:
            hash = connection.scalar(select(schema.entries.c.hash).where(schema.entries.c.entry == entry))
        return None if hash is None else Head(entry, hash)

    def published(self) -> Head:
        """The last entry whose message a receiver has confirmed."""
        with self.database.transaction() as connection:
            through = connection.scalar(select(schema.outbox.c.published_through))
        if through is None:
            raise self.broken("its outbox was removed")
        if (head := self.head_at(through)) is None:
            raise self.broken(f"entry {through} was published, but is missing")
        return head

    def mark_published(self, through: int) -> None:
        with self.database.transaction() as connection:
            connection.execute(schema.outbox.update().values(published_through=through))


@contextlib.contextmanager
def open_ledger(location: Location, *, create: bool = False) -> Iterator[Ledger]:
    with contextlib.closing(Database(location)) as database:
        missing = NoLedger(
            f"There is no ledger at {database.name}. Check the name, since a second ledger would give claims "
            "a second owner. To start one, give `seriatim assign` --create-ledger "
            "(create_ledger=True in Python)."
        )
        if database.path and not os.path.lexists(database.path):
            if not create:
                raise missing
            with contextlib.suppress(OSError):  # opening it will say so
                database.path.parent.mkdir(parents=True, exist_ok=True)
        with database.writing() if create else database.transaction() as connection:
            names = set(inspect(connection).get_table_names())
            if schema.header.name in names:
                _check_format(connection, database.name)
            elif names if database.path else names & schema.tables.tables.keys():
                raise InputError(f"{database.name} holds other tables, and no ledger. Name another.")
            elif create:
                schema.create(connection)
            else:
                raise missing
        yield Ledger(database)


def _check_format(connection: Connection, name: str) -> None:
    found = connection.scalar(select(func.max(schema.header.c.format)))
    if found != schema.FORMAT:
        raise InputError(
            f"{name} is a ledger of format {found}, and this release reads up to format {schema.FORMAT}. "
            "Upgrade Seriatim."
        )
