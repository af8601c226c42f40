"""The append-only, hash-chained ledger in SQLite or PostgreSQL, and the state that its entries add up to.

Entries and facts are checked against their hashes as they are read. No password leaves this module.
"""

import contextlib
import json
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import sqlalchemy as sql
from filelock import FileLock, Timeout
from sqlalchemy.exc import ArgumentError, DBAPIError

from seriatim.assignment import schema
from seriatim.assignment.facts import AdjusterWorkload, Snapshot, lookalike_ids
from seriatim.assignment.schema import EMPTY_HEAD, ENTRIES, FACTS, HEADER, OUTBOX, Entry, Head
from seriatim.assignment.selection import RULES_VERSION, AdjusterPool, Integers
from seriatim.errors import InputError, RunError
from seriatim.io.storage import Location, is_address

PAGE_ENTRIES = 5000  # in SQLite, one long read would block every writer
LOCK_SECONDS = 120
CONNECT_SECONDS = 10
_WRITE_LOCK, _PUBLISH_LOCK = 0x5E71A1, 0x5E71A2  # PostgreSQL names its advisory locks by number
_UNTRANSLATABLE_CHARACTER = "22P05"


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
            "a second owner. To start one, give `seriatim assign` --create-ledger "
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
                found = connection.scalar(sql.select(sql.func.max(HEADER.c.format)))
                if found != schema.FORMAT:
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

    def entries(self, after: Head = EMPTY_HEAD, connection: sql.Connection | None = None) -> Iterator[Entry]:
        while page := self.page(after, PAGE_ENTRIES, connection):
            yield from page
            after = page[-1].head

    def page(self, after: Head, limit: int, connection: sql.Connection | None = None) -> list[Entry]:
        """Return up to `limit` entries that follow `after`, each checked against the chain."""
        query = ENTRIES.select().where(ENTRIES.c.entry > after.entry).order_by(ENTRIES.c.entry).limit(limit)
        with contextlib.nullcontext(connection) if connection else self.transaction() as reading:
            page = [Entry(*row) for row in reading.execute(query)]
        for entry in page:
            if entry.entry != after.entry + 1:
                raise self.broken(f"entry {after.entry + 1} is missing")
            if entry.hash != entry.hash_after(after):
                raise self.broken(f"entry {entry.entry} was changed after it was written")
            after = entry.head
        return page

    def append(self, connection: sql.Connection, entries: list[Entry], documents: dict[str, str]) -> None:
        schema.add_sqlite_triggers(connection)
        stored = set(connection.scalars(sql.select(FACTS.c.hash).where(FACTS.c.hash.in_(documents))))
        for hash in documents.keys() - stored:
            connection.execute(FACTS.insert().values(hash=hash, body=documents[hash]))
        connection.execute(ENTRIES.insert(), [entry._asdict() for entry in entries])

    def snapshot(self, hash: str) -> Snapshot:
        self.require_known_rules(hash)
        return schema.decode_snapshot(self._document(hash), self._document)

    def require_known_rules(self, snapshot_hash: str) -> None:
        if (version := self._document(snapshot_hash)["rules"]) not in range(1, RULES_VERSION + 1):
            raise InputError(
                f"The ledger {self.name} holds decisions made under version {version} of the selection "
                f"rules, and this release knows versions 1 to {RULES_VERSION}. Upgrade Seriatim."
            )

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
        """Yield a connection in a transaction, and turn the database's errors into messages for the user."""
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
        with self.transaction() as connection:
            if self.path:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                _take_advisory_lock(connection, _WRITE_LOCK)
            yield connection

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

    def _document(self, hash: str) -> Any:
        body = self._scalar(sql.select(FACTS.c.body).where(FACTS.c.hash == hash))
        if body is None or schema.sha256(str(body)) != hash:
            raise self.broken(f"the facts stored as {hash} were changed or removed")
        return json.loads(body)

    def _scalar(self, query: sql.Executable) -> Any:
        with self.transaction() as connection:
            return connection.scalar(query)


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


class LedgerState:
    """Each claim's owner or queue, and each adjuster's load, as the entries so far give them.

    To save memory, `latest` holds a claim's newest entry only if the claim is queued or is in `tracked`.
    """

    def __init__(self, tracked: Iterable[str] = ()) -> None:
        self.tracked = set(tracked)
        self.head = EMPTY_HEAD
        self.latest: dict[str, Entry] = {}
        self.claim_ids: set[str] = set()
        self.owned = 0
        self.last_snapshot: str | None = None
        # By adjuster: the snapshot of their last assignment, and the entries that gave or took a claim.
        self._snapshot_of: dict[str, str] = {}
        self._gained: dict[str, list[int]] = defaultdict(list)
        self._lost: dict[str, list[int]] = defaultdict(list)
        # The load is kept up to date for the pool that was last asked about.
        self._pool: AdjusterPool | None = None
        self._load: Integers = np.zeros(0, dtype=np.int64)

    @classmethod
    def read(cls, ledger: Ledger, tracked: Iterable[str] = ()) -> Self:
        """Read and check the whole chain, so that nothing is built on a ledger that is broken."""
        ledger.published_head()  # if published entries were deleted, their claims would get a second owner
        state = cls(tracked)
        for entry in ledger.entries():
            state.apply(entry)
        if state.last_snapshot:
            ledger.require_known_rules(state.last_snapshot)
        return state

    def apply(self, entry: Entry) -> None:
        self.head = entry.head
        self.last_snapshot = entry.snapshot or self.last_snapshot
        self.claim_ids.add(entry.claim_id)
        if entry.adjuster_id and entry.snapshot:
            self._snapshot_of[entry.adjuster_id] = entry.snapshot
        if entry.queue or entry.claim_id in self.tracked:
            self.latest[entry.claim_id] = entry
        else:
            self.latest.pop(entry.claim_id, None)
        for adjuster_id, moves in (entry.adjuster_id, self._gained), (entry.previous_adjuster_id, self._lost):
            if adjuster_id:
                moves[adjuster_id].append(entry.entry)
                self._update_load(adjuster_id)
        self.owned += bool(entry.adjuster_id) - bool(entry.previous_adjuster_id)

    def queued(self) -> list[Entry]:
        return [entry for entry in self.latest.values() if entry.queue]

    def has_owner(self, claim_id: str) -> bool:
        return claim_id in self.latest and not self.latest[claim_id].queue

    def load(self, pool: AdjusterPool) -> Integers:
        """Return each adjuster's `open_claims`, adjusted for the entries after their `ledger_through`."""
        if pool is not self._pool:
            for workload in pool.workloads.values():
                if (workload.ledger_through or 0) > self.head.entry:
                    raise InputError(
                        f"Adjuster {workload.adjuster_id} has ledger_through {workload.ledger_through}, but "
                        f"the ledger ends at entry {self.head.entry}. Use the ledger that the roster was "
                        "refreshed from, or the entry that `seriatim ledger summary` gives."
                    )
            self._pool, self._load = pool, np.zeros(len(pool.ids), dtype=np.int64)
            for adjuster_id in pool.workloads:
                self._update_load(adjuster_id)
        return self._load

    def check_roster(self, pool: AdjusterPool, ledger: Ledger) -> None:
        """Refuse a roster under which the ledger's assignments would be counted twice, or not at all."""

        @cache
        def workloads_in(snapshot_hash: str) -> dict[str, AdjusterWorkload]:
            return {workload.adjuster_id: workload for workload in ledger.snapshot(snapshot_hash).workloads}

        if problems := [
            f"The roster has adjuster {new}, but the ledger has {old}. Write the id as the ledger does."
            for old, new in lookalike_ids(self._snapshot_of, pool.index).items()
            if new not in workloads_in(self._snapshot_of[old])  # two ids on one roster are two people
        ]:
            raise InputError(*problems[:10])

        # Without ledger_through, open_claims must stay as it was, or it may include the ledger's assignments.
        unmarked = {id: now for id, now in pool.workloads.items() if now.ledger_through is None}
        if not (last := self.last_snapshot) or unmarked.keys().isdisjoint(self._snapshot_of):
            return
        for id, now in unmarked.items():
            before = workloads_in(last).get(id) or workloads_in(self._snapshot_of.get(id, last)).get(id)
            if before and (before.open_claims != now.open_claims or before.ledger_through):
                raise InputError(
                    f"The workload has changed since the last batch (adjuster {id} had open_claims "
                    f"{before.open_claims} through entry {before.ledger_through or 0}, and now has "
                    f"{now.open_claims}), but it gives no ledger_through, so claims could be counted twice. "
                    f"Set ledger_through to the last entry that open_claims includes: {self.head.entry} if "
                    "it includes every assignment so far, or 0 if it includes none."
                )

    def _update_load(self, adjuster_id: str) -> None:
        if self._pool and (workload := self._pool.workloads.get(adjuster_id)):
            gained, lost = (
                len(moves[adjuster_id]) - bisect_right(moves[adjuster_id], workload.ledger_through or 0)
                for moves in (self._gained, self._lost)
            )
            self._load[self._pool.index[adjuster_id]] = max(workload.open_claims + gained - lost, 0)
