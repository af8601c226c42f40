"""Reaching SQLite or PostgreSQL, and taking turns there. A password stays inside this file."""

import contextlib
import os
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from seriatim.assignment.spelling import is_address
from seriatim.errors import InputError, RunError

Location = str | PathLike[str]

LOCK_SECONDS = 120
CONNECT_SECONDS = 10
WRITING, PUBLISHING = 0x5E71A1, 0x5E71A2  # PostgreSQL's advisory locks are named by number
UNTRANSLATABLE_CHARACTER = "22P05"
URL_FORM = "postgresql://user:password@host:5432/database, with @ in a password written as %40"


class Database:
    def __init__(self, location: Location) -> None:
        text = os.fspath(location)
        self.path: Path | None = None
        if not text.strip():
            raise InputError("The ledger's name is empty. Name an SQLite file or a postgresql:// URL.")
        if is_address(text):
            self._engine = _postgres(text)
            url = self._engine.url
            self.name = str(URL.create("postgresql", host=url.host, port=url.port, database=url.database))
        else:
            self.path, self.name = Path(text).expanduser().absolute(), text
            url = URL.create("sqlite", database=str(self.path))
            self._engine = create_engine(url, connect_args={"timeout": LOCK_SECONDS})

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            if user := self._engine.url.username:  # without its colon, a password is part of the user's name
                cause = cause.replace(f'"{user}"', '"..."')
            if getattr(error.orig, "sqlstate", None) == UNTRANSLATABLE_CHARACTER:
                raise InputError(
                    f"The database {self.name} cannot store some of this text: {cause}. What was recorded "
                    "stands. Dump the database and restore it into one with the UTF8 encoding."
                ) from None
            if getattr(error.orig, "sqlite_errorname", None) in ("SQLITE_NOTADB", "SQLITE_CANTOPEN"):
                raise InputError(f"{self.name} cannot be a ledger: {cause}. Name another file.") from None
            raise RunError(f"The ledger {self.name} failed: {cause}") from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that no other router writes beside, and that sees all they have written."""
        with self.transaction() as connection:
            if self.path:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                _lock(connection, WRITING)
            yield connection

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """One publisher at a time keeps messages in order. A slow receiver holds up no decision."""
        if self.path:
            try:
                turn = FileLock(f"{self.path.resolve()}.publishing").acquire(LOCK_SECONDS)
            except Timeout:
                raise RunError(f"Another router has been publishing {self.name} for too long.") from None
            except OSError as error:
                raise RunError(f"{self.name}.publishing cannot be written: {error.strerror}.") from None
            with turn:
                yield
        else:
            with self.transaction() as connection:
                _lock(connection, PUBLISHING)
                yield


def _lock(connection: Connection, name: int) -> None:
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'")
    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({name})")


def _postgres(text: str) -> Engine:
    # The text is never quoted back: in a malformed URL there is no telling where the password ends.
    malformed = InputError(f"A ledger is a file name, or a URL without quotes or spaces like {URL_FORM}.")
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise malformed from None
    if url.get_backend_name() not in ("postgresql", "postgres") or "@" in f"{url.host}{url.database}":
        raise malformed
    # Left to the database's own encoding, psycopg would return bytes, or fail to encode a name.
    query = {"connect_timeout": str(CONNECT_SECONDS), **url.query, "client_encoding": "utf8"}
    try:
        return create_engine(
            url.set(drivername="postgresql+psycopg", query=query),
            isolation_level="READ COMMITTED",  # a stricter one would hide what was written before our turn
            pool_pre_ping=True,
        )
    except ImportError:
        raise InputError("A PostgreSQL ledger needs psycopg: install Seriatim's postgres extra.") from None
