"""The run folder's files, on this machine or behind a URL, and the lock that keeps a second run out."""

import asyncio
import contextlib
import math
import re
import shutil
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from filelock import FileLock, Timeout

from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.io import storage
from seriatim.io.scratch import scratch_folder
from seriatim.io.writing import DRAFT, Fill, cause_of, write_file
from seriatim.runtime.cluster import best_effort
from seriatim.runtime.concurrency import retry_blocking, to_daemon_thread

Result = TypeVar("Result")


MANIFEST, SUMMARY, REJECTS, LOCK = "manifest.json", "summary.json", "rejects.csv", ".lock"

RESERVES, CASHFLOWS, TOTALS = "scenario_reserves.parquet", "cashflows.parquet", "totals.parquet"

BASIS, MORTALITY, SCENARIOS = "inputs/basis.json", "inputs/mortality.parquet", "inputs/scenarios.parquet"

FILED_TOTALS, POLICY_RESERVES = "filed_totals.parquet", "policy_reserves.parquet"

DETERMINISTIC_SCENARIOS = "inputs/deterministic_scenarios.parquet"


REPLACEMENT = ".replacement"
"""The folder in which a run is built while the finished one that it will replace still stands."""

CHECKPOINT = re.compile(r"chunks/chunk_\d{6,}\.parquet")

_CLUTTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\._.*|\.~lock\..*#|~\$.*")


def inforce_copy(position: int) -> str:
    return f"inputs/inforce_{position:06d}.parquet"


def is_draft(name: str) -> bool:
    return bool(DRAFT.fullmatch(name.rpartition("/")[2]))


def counts_as_empty(names: Iterable[str]) -> bool:
    return all(
        name in (REJECTS, LOCK, REPLACEMENT) or is_draft(name) or _CLUTTER.fullmatch(name.rpartition("/")[2])
        for name in names
    )


class Folder:
    def __init__(self, location: storage.Location | None) -> None:
        """Without a location, a temporary folder that lasts as long as this object."""
        self.is_temporary = location is None
        if location is None:
            lifetime = contextlib.ExitStack()
            location = lifetime.enter_context(scratch_folder())
            weakref.finalize(self, lifetime.close)
        self.location = storage.absolute(location).rstrip("/") or "/"
        self._shown = storage.redact(self.location)
        self.is_remote = storage.is_remote(self.location)
        if self.is_remote and re.match(r"[^/]*//[^/]*:[^@]*@|.*\?.*=", self.location):
            raise InputError(f"{self}: leave credentials out of the URL, and give them in the environment.")
        self.filesystem, self.root = storage.resolve(self.location)
        self.before_writing: Callable[[], None] = lambda: None
        """Raises once this run no longer holds the folder."""

    def __str__(self) -> str:
        return self._shown

    def replacement(self) -> "Folder":
        """Return the inner folder for the next run. It goes by this one's name, as the run ends up here."""
        inner = Folder(self.location_of(REPLACEMENT))
        inner._shown, inner.before_writing = self._shown, lambda: self.before_writing()
        return inner

    def current(self) -> "Folder":
        """Return where the finished run is: in the inner folder, if it was stopped while moving here."""
        return self if self.has(SUMMARY) or not self.replacement().has(SUMMARY) else self.replacement()

    def has(self, name: str) -> bool:
        return bool(self.attempt("read", name, lambda: self.filesystem.isfile(f"{self.root}/{name}")))

    def location_of(self, name: str) -> str:
        return f"{self.location}/{name}"

    def names(self) -> list[str]:
        """What it holds: at the top, and in the two folders that a run has."""

        def listed(folder: str) -> list[str]:
            try:
                paths = self.filesystem.ls(f"{self.root}/{folder}".rstrip("/") or "/", detail=False)
            except FileNotFoundError:
                return []
            return [name for path in paths if (name := path.removeprefix(self.root).strip("/")) != folder]

        if self.attempt("read", "", lambda: self.filesystem.isfile(self.root)):
            raise InputError(f"{self} is a file, not a folder.")
        top = self.attempt("list", "", lambda: listed(""))
        inner = [name for name in top if name in ("chunks", "inputs")]
        deeper = [name for folder in inner for name in self.attempt("list", folder, lambda: listed(folder))]  # noqa: B023
        return sorted({*top, *deeper} - set(inner))

    def read(self, name: str) -> bytes | None:
        def read() -> bytes | None:
            try:
                return bytes(self.filesystem.cat_file(f"{self.root}/{name}"))
            except FileNotFoundError:
                return None

        return self.attempt("read", name, read)

    def read_each(self, names: Sequence[str], at_once: int = 4) -> Iterator[bytes | None]:
        return self.each(self.read, names, at_once)

    def write(self, name: str, content: bytes) -> None:
        self._write(name, lambda stream: stream.write(content))

    def copy_in(self, name: str, path: storage.Location) -> None:
        def fill(stream: IO[bytes]) -> None:
            with storage.open_binary(path) as source:
                shutil.copyfileobj(source, stream)

        self._write(name, fill)

    def copy_from(self, other: "Folder", names: Sequence[str]) -> None:
        """Copy files from another folder of the same storage, as hard links if it has them."""

        def copy(name: str) -> None:
            self.before_writing()
            if self.is_remote:
                self.filesystem.cp_file(f"{other.root}/{name}", f"{self.root}/{name}")
                return
            Path(self.root, name).parent.mkdir(parents=True, exist_ok=True)
            try:
                Path(self.root, name).hardlink_to(Path(other.root, name))
            except OSError:
                self.copy_in(name, other.location_of(name))

        list(self.each(lambda name: self.attempt("write", name, lambda: copy(name)), names, 32))

    def _write(self, name: str, fill: Fill) -> None:
        write = partial(write_file, durable=not self.is_temporary, before_replacing=self.before_writing)
        self.attempt("write", name, lambda: write(self.location_of(name), fill))

    def remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            self.before_writing()
            with contextlib.suppress(FileNotFoundError):
                self.filesystem.rm_file(f"{self.root}/{name}")

        list(self.each(lambda name: self.attempt("remove", name, lambda: remove(name)), list(names), 32))

    def remove_replacement(self) -> None:
        if REPLACEMENT not in self.names():
            return
        inner = self.replacement()
        inner.remove([SUMMARY])  # first, so that the rest is never taken for a whole run
        inner.remove(inner.names())
        if not self.is_remote:
            shutil.rmtree(inner.root, ignore_errors=True)

    def free_bytes(self, without: Iterable[str] = ()) -> float:
        """Return the space that the disk has, or would have `without` some of the files here."""
        if self.is_remote:
            return math.inf
        freed = sum(path.stat().st_size for name in without if (path := Path(self.root, name)).is_file())
        existing = next(path for path in (Path(self.root), *Path(self.root).parents) if path.exists())
        return shutil.disk_usage(existing).free + freed

    def each(self, action: Callable[[str], Result], names: Sequence[str], at_once: int) -> Iterator[Result]:
        """Yield the action's result for each name, in order. Remote calls overlap, to hide the latency."""
        with ThreadPoolExecutor(at_once) as threads:
            for first in range(0, len(names), at_once):
                yield from (threads.map if self.is_remote else map)(action, names[first : first + at_once])

    def attempt(self, verb: str, name: str, action: Callable[[], Result]) -> Result:
        """Remote storage has bad moments, so it gets several tries; a local disk's errors do not heal."""
        try:
            return retry_blocking(action, storage.is_transient) if self.is_remote else action()
        except SeriatimError:
            raise
        except NotADirectoryError:
            raise InputError(f"{self} is not a folder: its path runs through a file.") from None
        except Exception as error:  # storage clients have errors of their own
            problem = f"Could not {verb} {self.location_of(name)}: {cause_of(error)}."
            raise RunError(storage.redact(problem)) from None


RENEW_SECONDS = 2.0

LEASE_SECONDS = 20.0


@contextlib.asynccontextmanager
async def locked(folder: Folder) -> AsyncIterator[None]:
    def refuse() -> None:
        raise RunError(f"This run has stopped, and no longer holds {folder}.")

    async with _Lease(folder).held() if folder.is_remote else _file_locked(folder):
        try:
            yield
        finally:
            folder.before_writing = refuse  # a thread that Ctrl-C left behind may still be at work


def _busy(folder: Folder) -> InputError:
    return InputError(f"Another run is writing to {folder}. Wait for it, or choose another folder.")


@contextlib.asynccontextmanager
async def _file_locked(folder: Folder) -> AsyncIterator[None]:
    """The system frees this lock when the process ends, however it ends."""
    lock = FileLock(Path(folder.root, LOCK), blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise _busy(folder) from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written to: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


class _Lease:
    """Object storage has no locks. The holder keeps rewriting a file; one that stays the same is stale."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._path = folder, f"{folder.root}/{LOCK}"
        self._holder, self._renewed = uuid.uuid4().hex.encode(), time.monotonic()

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        if not await to_daemon_thread(self._folder.attempt, "write", LOCK, self._create):
            await self._take_over()
        self._folder.before_writing, leaving = self._require_held, asyncio.Event()
        keeper = asyncio.create_task(self._keep(leaving))
        try:
            yield
        finally:
            leaving.set()
            await best_effort(keeper)  # if the storage is silent, the lease goes stale by itself

    async def _take_over(self) -> None:
        read = partial(to_daemon_thread, partial(self._folder.read, LOCK))
        seen, until = await read(), time.monotonic() + LEASE_SECONDS
        while seen is not None and time.monotonic() < until:
            await asyncio.sleep(RENEW_SECONDS / 2)
            if (now := await read()) not in (seen, None):
                raise _busy(self._folder)
            seen = now
        await to_daemon_thread(self._folder.attempt, "write", LOCK, partial(self._write, "overwrite"))
        await asyncio.sleep(RENEW_SECONDS)  # of two runs that took it over together, the later writer has it
        if not await to_daemon_thread(self._is_ours):
            raise _busy(self._folder)

    async def _keep(self, leaving: asyncio.Event) -> None:
        while True:
            try:
                await asyncio.wait_for(leaving.wait(), RENEW_SECONDS)
            except TimeoutError:
                with contextlib.suppress(Exception):  # the next renewal may get through
                    await to_daemon_thread(self._renew)
            else:
                return await to_daemon_thread(self._remove)

    def _create(self) -> bool:
        # Stores refuse a conditional write in many ways, and some have none. Taking over works on all.
        with contextlib.suppress(OSError):
            if self._folder.read(LOCK) is None:
                self._write("create")
        return self._is_ours()

    def _renew(self) -> None:
        if self._is_ours():
            self._write("overwrite")
        else:
            self._renewed = -math.inf

    def _remove(self) -> None:
        if self._is_ours():
            self._folder.filesystem.rm_file(self._path)

    def _write(self, mode: str) -> None:
        started = time.monotonic()
        self._folder.filesystem.pipe_file(self._path, b"%s %f" % (self._holder, started), mode=mode)
        self._renewed = started

    def _is_ours(self) -> bool:
        return (self._folder.read(LOCK) or b"").startswith(self._holder)

    def _require_held(self) -> None:
        if time.monotonic() - self._renewed > LEASE_SECONDS / 2 and not self._is_ours():
            raise RunError(f"Another run took over {self._folder} while this one could not reach it.")
