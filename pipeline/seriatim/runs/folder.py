"""A run folder, on a disk or behind a URL: reading and writing its files, and its lock."""

import asyncio
import contextlib
import math
import re
import shutil
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from filelock import FileLock, Timeout

from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.io import storage
from seriatim.io.writing import DRAFT, Fill, cause_of, draft_name, scratch_folder, write_file
from seriatim.runs.schema import SUMMARY
from seriatim.runtime.cluster import best_effort
from seriatim.runtime.concurrency import retry_blocking, to_daemon_thread
from seriatim.runtime.inbox import Inbox

LOCK, REPLACEMENT = ".lock", ".replacement"
"""A run is built in the inner folder REPLACEMENT while the finished run that it will replace still stands."""
RENEW_SECONDS, LEASE_SECONDS = 2.0, 20.0
"""A lock on object storage is renewed this often, and may be taken over after this long without renewal."""

Result = TypeVar("Result")


class Folder:
    """The files of one run. Without a location, it is temporary, and lasts as long as this object."""

    def __init__(self, location: storage.Location | None) -> None:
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
        self.require_lock: Callable[[], None] = lambda: None
        """This is called before each change, and raises if the lock that `locked` took has been lost."""

    def __str__(self) -> str:
        return self._shown

    def location_of(self, name: str) -> str:
        return f"{self.location}/{name}"

    def replacement(self) -> "Folder":
        """Return the inner folder for the next run. Messages name the outer one, where that run ends up."""
        inner = Folder(self.location_of(REPLACEMENT))
        inner._shown, inner.require_lock = self._shown, lambda: self.require_lock()
        return inner

    def current(self) -> "Folder":
        """Return this folder, or the inner one if its finished run was stopped while moving here."""
        return self if self.has(SUMMARY) or not self.replacement().has(SUMMARY) else self.replacement()

    def has(self, name: str) -> bool:
        return bool(self.attempt("read", name, partial(self.filesystem.isfile, f"{self.root}/{name}")))

    def names(self) -> list[str]:
        """Return the names at the top of the folder, and those within `chunks` and `inputs`."""
        if self.attempt("read", "", partial(self.filesystem.isfile, self.root)):
            raise InputError(f"{self} is a file, not a folder.")
        names = set(self.attempt("list", "", partial(self._list, "")))
        for inner in names & {"chunks", "inputs"}:
            names.remove(inner)
            names.update(self.attempt("list", inner, partial(self._list, inner)))
        return sorted(names)

    def read(self, name: str) -> bytes | None:
        return self.attempt("read", name, partial(self._read, name))

    def read_each(self, names: Sequence[str], concurrency: int = 4) -> Iterator[bytes | None]:
        return storage.map_files(self.read, names, self.location, concurrency)

    def write(self, name: str, content: bytes) -> None:
        self._write(name, lambda stream: stream.write(content))

    def copy_in(self, name: str, source: storage.Location) -> None:
        def fill(stream: IO[bytes]) -> None:
            with storage.open_binary(source) as original:
                shutil.copyfileobj(original, stream)

        self._write(name, fill)

    def move_in(self, name: str, draft: str) -> bool:
        """Give a draft on the same storage its name here, and return whether it was found."""
        _, source = storage.resolve(draft)

        def move() -> bool:
            self.require_lock()
            with contextlib.suppress(FileNotFoundError):
                if self.is_remote:
                    self.filesystem.cp_file(source, f"{self.root}/{name}")
                else:
                    Path(self.root, name).parent.mkdir(exist_ok=True)
                    Path(source).replace(Path(self.root, name))
                return True
            return False

        if (is_moved := self.attempt("write", name, move)) and self.is_remote:
            with contextlib.suppress(Exception):  # `remove_drafts` will try again.
                self.filesystem.rm_file(source)
        return is_moved

    def remove_drafts(self) -> None:
        """Remove the drafts at the top of the folder, and with them the marker of any inbox."""
        self.remove(filter(DRAFT.fullmatch, self.attempt("list", "", partial(self._list, ""))))

    def copy_from(self, other: "Folder", names: Iterable[str]) -> None:
        """Copy files from another folder of the same storage, as hard links if it has them."""

        def copy(name: str) -> None:
            self.require_lock()
            if self.is_remote:
                self.filesystem.cp_file(f"{other.root}/{name}", f"{self.root}/{name}")
                return
            Path(self.root, name).parent.mkdir(parents=True, exist_ok=True)
            try:
                Path(self.root, name).hardlink_to(Path(other.root, name))
            except OSError:
                self.copy_in(name, other.location_of(name))

        self._attempt_each("write", names, copy)

    def remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            self.require_lock()
            with contextlib.suppress(FileNotFoundError):
                self.filesystem.rm_file(f"{self.root}/{name}")

        self._attempt_each("remove", names, remove)

    def remove_replacement(self) -> None:
        if REPLACEMENT not in self.names():
            return
        inner = self.replacement()
        inner.remove([SUMMARY])  # This goes first, so that the rest is never taken for a finished run.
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

    def attempt(self, verb: str, name: str, action: Callable[[], Result]) -> Result:
        """Do something to a file, and turn a failure into a message. Only remote storage is tried again."""
        try:
            return retry_blocking(action, storage.is_transient) if self.is_remote else action()
        except SeriatimError:
            raise
        except NotADirectoryError:
            raise InputError(f"{self} is not a folder: its path runs through a file.") from None
        except Exception as error:  # Each storage client has errors of its own.
            problem = f"Could not {verb} {self.location_of(name)}: {cause_of(error)}."
            raise RunError(storage.redact(problem)) from None

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(self.filesystem.cat_file(f"{self.root}/{name}"))
        return None

    def _list(self, inner: str) -> list[str]:
        try:
            paths = self.filesystem.ls(f"{self.root}/{inner}".rstrip("/") or "/", detail=False)
        except FileNotFoundError:
            return []
        return [name for path in paths if (name := path.removeprefix(self.root).strip("/")) != inner]

    def _write(self, name: str, fill: Fill) -> None:
        write = partial(write_file, durable=not self.is_temporary, before_replacing=self.require_lock)
        self.attempt("write", name, partial(write, self.location_of(name), fill))

    def _attempt_each(self, verb: str, names: Iterable[str], action: Callable[[str], object]) -> None:
        def attempt(name: str) -> None:
            self.attempt(verb, name, partial(action, name))

        list(storage.map_files(attempt, list(names), self.location))


@contextlib.asynccontextmanager
async def locked(folder: Folder) -> AsyncIterator[None]:
    """Hold the folder for one run, or refuse if another run holds it."""

    def refuse() -> None:
        raise RunError(f"This run has stopped, and no longer holds {folder}.")

    async with contextlib.AsyncExitStack() as stack:
        if folder.is_remote:
            await stack.enter_async_context(_Lease(folder).held())
        else:
            try:  # The system frees this lock when the process ends, however it ends.
                stack.enter_context(FileLock(Path(folder.root, LOCK), blocking=False, thread_local=False))
            except Timeout:
                raise _busy(folder) from None
            except OSError as error:
                raise InputError(f"{folder} cannot be written to: {error.strerror}.") from None
        # A thread that Ctrl-C left behind may still be at work.
        stack.callback(setattr, folder, "require_lock", refuse)
        yield


@contextlib.asynccontextmanager
async def open_inbox(folder: Folder) -> AsyncIterator[Inbox]:
    """Let workers leave drafts in a locked folder, and afterwards remove those that were not taken."""
    inbox = Inbox(folder.location, draft_name(), durable=not folder.is_temporary)

    def start() -> None:
        with contextlib.suppress(RunError):  # Without the marker, results come through the client.
            folder.remove_drafts()  # A killed command's workers may still be at work.
            folder.write(inbox.marker, b"")

    def stop() -> None:
        with contextlib.suppress(RunError):  # The next command removes what is left.
            folder.remove([inbox.marker])  # A worker that finishes after this removes its own draft.
            folder.remove_drafts()

    try:
        await to_daemon_thread(start)
        yield inbox
    except BaseException:
        await best_effort(to_daemon_thread(stop))
        raise
    await to_daemon_thread(stop)  # It must have ended before the client writes drafts of its own.


def _busy(folder: Folder) -> InputError:
    return InputError(f"Another run is writing to {folder}. Wait for it, or choose another folder.")


class _Lease:
    """A lock for object storage: its holder keeps rewriting a file, and one that stops changing is free."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._path = folder, f"{folder.root}/{LOCK}"
        self._holder, self._renewed = uuid.uuid4().hex.encode(), time.monotonic()

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        if not await to_daemon_thread(self._folder.attempt, "write", LOCK, self._create):
            await self._take_over()
        self._folder.require_lock, leaving = self._require_held, asyncio.Event()
        renewing = asyncio.create_task(self._renew_until(leaving))
        try:
            yield
        finally:
            leaving.set()
            await best_effort(renewing)  # If the storage does not answer, the lease expires by itself.

    async def _take_over(self) -> None:
        read = partial(to_daemon_thread, partial(self._folder.read, LOCK))
        seen, until = await read(), time.monotonic() + LEASE_SECONDS
        while seen is not None and time.monotonic() < until:
            await asyncio.sleep(RENEW_SECONDS / 2)
            if (now := await read()) not in (seen, None):
                raise _busy(self._folder)
            seen = now
        await to_daemon_thread(self._folder.attempt, "write", LOCK, partial(self._write, "overwrite"))
        await asyncio.sleep(RENEW_SECONDS)  # Of two runs that take it over together, the later one wins.
        if not await to_daemon_thread(self._is_ours):
            raise _busy(self._folder)

    async def _renew_until(self, leaving: asyncio.Event) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(leaving.wait(), RENEW_SECONDS)
            if leaving.is_set():
                return await to_daemon_thread(self._remove)
            with contextlib.suppress(Exception):  # The next renewal may get through.
                await to_daemon_thread(self._renew)

    def _create(self) -> bool:
        # Stores refuse a conditional write in many ways, and some have none. Taking over works on any store.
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
