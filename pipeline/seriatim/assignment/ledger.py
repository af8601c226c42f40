"""The append-only, hash-chained ledger in SQLite or PostgreSQL.

Entries and facts are checked against their hashes as they are read. No password leaves this module.
"""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from filelock import FileLock, Timeout
from sqlalchemy.exc import ArgumentError, DBAPIError

from seriatim.assignment import schema
from seriatim.assignment.schema import EMPTY_HEAD, ENTRIES, FACTS, HEADER, OUTBOX, Entry, Head
from seriatim.errors import InputError, RunError
from seriatim.io.storage import Location, is_address

PAGE_ENTRIES = 5000  # in SQLite, one long read would block every writer
LOCK_SECONDS = 120
CONNECT_SECONDS = 10
_WRITE_LOCK, _PUBLISH_LOCK = 0x5E71A1, 0x5E71A2  # PostgreSQL names its advisory locks by number
_UNTRANSLATABLE_CHARACTER = "22P05"
_CACHE_64_MIB = "PRAGMA cache_size = -65536"  # that holds the pages of a group of claims
Query = sql.Select[*tuple[Any, ...]]
Row = sql.Row[*tuple[Any, ...]]
_PREVIOUS = ENTRIES.alias("previous")
_LINKED_ENTRIES = sql.select(ENTRIES, _PREVIOUS.c.hash).outerjoin(
    _PREVIOUS, _PREVIOUS.c.entry == ENTRIES.c.entry - 1
)


class LedgerNotFound(InputError):
    """No ledger has been created at this location."""


class LedgerBroken(RunError):
    """The ledger was changed after it was written, or holds a decision that its facts do not give."""


@contextlib.contextmanager
def open_ledger(location: Location, *, create: bool = False) -> Iterator["Ledger"]:
    """Yield the ledger at a file name or a URL. If there is none, create it or raise LedgerNotFound."""
    with contextlib.closing(Ledger(location)) as ledger:
        not_found = LedgerNotFound(
            f"There is no ledger at {ledger.name}. Check the name, since a second ledger would give claims "
            "a second owner. To start one, add --create-ledger "
            "(create_ledger=True in Python)."
        )
        if ledger.path and not os.path.lexists(ledger.path):
            if not create:
                raise not_found
            with contextlib.suppress(OSError):  # connecting will report it
                ledger.path.parent.mkdir(parents=True, exist_ok=True)
        with ledger.write_transaction() if create else ledger.transaction() as connection:
            tables = set(sql.inspect(connection).get_table_names())
            # A PostgreSQL database may be shared with other programs, but an SQLite file may not.
            in_the_way = tables if ledger.path else tables & schema.TABLES.tables.keys()
            if HEADER.name in tables:
                ledger.format = found = connection.scalar(sql.select(sql.func.max(HEADER.c.format))) or 0
                if found not in range(1, schema.FORMAT + 1):
                    raise InputError(
                        f"{ledger.name} is a ledger of format {found}, and this release reads up to format "
                        f"{schema.FORMAT}. Upgrade Seriatim."
                    )
            elif in_the_way:
                raise InputError(f"{ledger.name} holds other tables, and no ledger. Name another.")
            elif create:
                schema.create_tables(connection)
            else:
                raise not_found
        yield ledger


class Ledger:
    """A ledger's database. `name` is safe to print, and `path` is set only for an SQLite file."""

    def __init__(self, location: Location) -> None:
        text = os.fspath(location)
        self.path: Path | None = None
        self.format = schema.FORMAT
        self._writing = threading.local()
        if not text.strip():
            raise InputError("The ledger's name is empty. Name an SQLite file or a postgresql:// URL.")
        if is_address(text):
            self._engine = _postgres_engine(text)
            url = self._engine.url
            self.name = str(sql.URL.create("postgresql", host=url.host, port=url.port, database=url.database))
        else:
            self.path, self.name = Path(text).expanduser().absolute(), text
            url = sql.URL.create("sqlite", database=str(self.path))
            self._engine = sql.create_engine(url, connect_args={"timeout": LOCK_SECONDS})
            sql.event.listen(self._engine, "connect", lambda driver, _: driver.execute(_CACHE_64_MIB))

    def entries(self) -> Iterator[Entry]:
        after = EMPTY_HEAD
        while page := self.page(after, PAGE_ENTRIES):
            yield from page
            after = page[-1].head

    def page(self, after: Head, limit: int) -> list[Entry]:
        """Return up to `limit` entries that follow `after`, each checked against the chain."""
        query = ENTRIES.select().where(ENTRIES.c.entry > after.entry).order_by(ENTRIES.c.entry).limit(limit)
        page = [Entry._make(row) for row in self.rows(query)]
        for entry in page:
            after = self._checked(entry, after).head
        return page

    def entry(self, number: int) -> Entry | None:
        return next(self._linked(self.rows(_LINKED_ENTRIES.where(ENTRIES.c.entry == number))), None)

    def histories(self, claim_ids: Iterable[str]) -> dict[str, list[Entry]]:
        """Return the entries of those claims that the ledger holds, with the latest of each last."""
        histories: dict[str, list[Entry]] = {}
        query = _LINKED_ENTRIES.order_by(ENTRIES.c.claim_id, ENTRIES.c.round)
        for entry in self._linked(self.rows_in(query, ENTRIES.c.claim_id, claim_ids)):
            histories.setdefault(entry.claim_id, []).append(entry)
        return histories

    def append(self, entries: list[Entry], documents: dict[str, str]) -> None:
        stored = {row.hash for row in self.rows_in(sql.select(FACTS.c.hash), FACTS.c.hash, documents)}
        self.insert(FACTS, [(hash, body) for hash, body in documents.items() if hash not in stored])
        self.insert(ENTRIES, entries)

    def document(self, hash: str) -> str:
        body = self._scalar(sql.select(FACTS.c.body).where(FACTS.c.hash == hash))
        if body is None or schema.sha256(str(body)) != hash:
            raise self.broken(f"the facts stored as {hash} were changed or removed")
        return str(body)

    def rows(self, query: Query) -> Sequence[Row]:
        with self.transaction() as connection:
            return connection.execute(query).all()

    def rows_in(self, query: Query, column: sql.Column[Any], values: Iterable[str]) -> Iterator[Row]:
        """Yield the rows of a query whose column holds one of the values, however many there are."""
        wanted = sorted(set(values))
        for start in range(0, len(wanted), PAGE_ENTRIES):
            yield from self.rows(query.where(column.in_(wanted[start : start + PAGE_ENTRIES])))

    def scan(self, table: sql.Table) -> Iterator[Row]:
        key = list(table.primary_key)
        query = first = table.select().order_by(*key).limit(PAGE_ENTRIES)
        while page := self.rows(query):
            yield from page
            query = first.where(sql.tuple_(*key) > sql.tuple_(*page[-1][: len(key)]))

    def insert(self, table: sql.Table, rows: Iterable[tuple[Any, ...]], replace: bool = False) -> None:
        """Hand rows straight to the driver, in order of key, since SQLAlchemy would be slower than it.

        Raises:
            LedgerBroken: A claim's row would be replaced by one that is not of a later round.
        """
        if not (plain := sorted(map(tuple, rows))):
            return
        statement = _insert_statement(table, "?" if self.path else "%s", replace)
        with self.transaction() as connection:
            if connection.exec_driver_sql(statement, plain).rowcount != len(plain):
                raise self.broken("an entry that its index lists is missing. Restore it from a backup")

    def published_head(self) -> Head:
        """Return the last entry that a receiver has confirmed. Raise LedgerBroken if it has been deleted."""
        through = self._scalar(sql.select(OUTBOX.c.published_through))
        if through is None:
            raise self.broken("its outbox was removed")
        if through == 0:
            return EMPTY_HEAD
        if (hash := self._scalar(sql.select(ENTRIES.c.hash).where(ENTRIES.c.entry == through))) is None:
            raise self.broken(f"entry {through} was published, but is missing")
        return Head(through, hash)

    def mark_published(self, through: int) -> None:
        with self.transaction() as connection:
            connection.execute(OUTBOX.update().values(published_through=through))

    def broken(self, cause: str) -> LedgerBroken:
        return LedgerBroken(f"The ledger {self.name} does not verify: {cause}.")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sql.Connection]:
        """Yield a connection in a transaction, and turn the database's errors into messages for the user.

        In a thread that holds the write transaction, it is that transaction.
        """
        if connection := getattr(self._writing, "connection", None):
            yield connection
            return
        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            if user := self._engine.url.username:  # without its colon, a password is part of the user's name
                cause = cause.replace(f'"{user}"', '"..."')
            if getattr(error.orig, "sqlstate", None) == _UNTRANSLATABLE_CHARACTER:
                raise InputError(
                    f"The database {self.name} cannot store some of this text: {cause}. What was recorded "
                    "stands. Dump the database and restore it into one with the UTF8 encoding."
                ) from None
            if getattr(error.orig, "sqlite_errorname", None) in ("SQLITE_NOTADB", "SQLITE_CANTOPEN"):
                raise InputError(f"{self.name} cannot be a ledger: {cause}. Name another file.") from None
            raise RunError(f"The ledger {self.name} failed: {cause}") from None

    @contextlib.contextmanager
    def write_transaction(self) -> Iterator[sql.Connection]:
        """Yield a transaction that excludes other writers, and sees all that they have written."""
        if connection := getattr(self._writing, "connection", None):
            yield connection
            return
        with self.transaction() as connection:
            if self.path:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                _take_advisory_lock(connection, _WRITE_LOCK)
            self._writing.connection = connection
            try:
                yield connection
            finally:
                self._writing.connection = None

    @contextlib.contextmanager
    def publish_lock(self) -> Iterator[None]:
        """Exclude other publishers, so that messages stay in order. Writers do not wait for this lock."""
        if self.path:
            try:
                lock = FileLock(f"{self.path.resolve()}.publishing").acquire(LOCK_SECONDS)
            except Timeout:
                raise RunError(f"Another process has been publishing {self.name} for too long.") from None
            except OSError as error:
                raise RunError(f"{self.name}.publishing cannot be written: {error.strerror}.") from None
            with lock:
                yield
        else:
            with self.transaction() as connection:
                _take_advisory_lock(connection, _PUBLISH_LOCK)
                yield

    def close(self) -> None:
        self._engine.dispose()

    def _linked(self, rows: Iterable[Row]) -> Iterator[Entry]:
        """Yield entries, each checked against the hash of the entry before it, which ends its row."""
        for row in rows:
            entry = Entry._make(row[:-1])
            previous = EMPTY_HEAD if entry.entry == 1 else Head(entry.entry - 1, row[-1])
            if previous.hash is None:
                raise self.broken(f"entry {previous.entry} is missing")
            yield self._checked(entry, previous)

    def _checked(self, entry: Entry, previous: Head) -> Entry:
        if entry.entry != previous.entry + 1:
            raise self.broken(f"entry {previous.entry + 1} is missing")
        if entry.hash != schema.chain_hash(previous, entry[:-1]):
            raise self.broken(f"entry {entry.entry} was changed after it was written")
        return entry

    def _scalar(self, query: sql.Executable) -> Any:
        with self.transaction() as connection:
            return connection.scalar(query)


@cache
def _insert_statement(table: sql.Table, placeholder: str, replace: bool) -> str:
    statement = f"INSERT INTO {table} VALUES ({', '.join([placeholder] * len(table.c))})"
    if not replace:
        return statement
    key = ", ".join(column.name for column in table.primary_key)
    changes = ", ".join(f"{c.name} = excluded.{c.name}" for c in table.c if not c.primary_key)
    # If a claim's entry was removed, it would be decided in the same round again, and get a second owner.
    condition = f" WHERE excluded.round > {table}.round" if "round" in table.c else ""
    return f"{statement} ON CONFLICT ({key}) DO UPDATE SET {changes}{condition}"


def _take_advisory_lock(connection: sql.Connection, number: int) -> None:
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'")
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({number})")


def _postgres_engine(text: str) -> sql.Engine:
    # The text is never quoted, because nothing shows where the password ends in a malformed URL.
    malformed = InputError(
        "A ledger is a file name, or a URL without quotes or spaces like "
        "postgresql://user:password@host:5432/database, with @ in a password written as %40."
    )
    try:
        url = sql.make_url(text)
    except (ArgumentError, ValueError):
        raise malformed from None
    if url.get_backend_name() not in ("postgresql", "postgres") or "@" in f"{url.host}{url.database}":
        raise malformed
    # In the database's own encoding, psycopg might return bytes, or fail to encode a name.
    query = {"connect_timeout": str(CONNECT_SECONDS), **url.query, "client_encoding": "utf8"}
    try:
        return sql.create_engine(
            url.set(drivername="postgresql+psycopg", query=query),
            isolation_level="READ COMMITTED",  # a stricter level would hide what was written while we waited
            pool_pre_ping=True,
        )
    except ImportError:
        raise InputError("A PostgreSQL ledger needs psycopg: install Seriatim's postgres extra.") from None
