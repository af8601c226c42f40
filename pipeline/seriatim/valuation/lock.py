"""Keeping a second run from writing to a folder."""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from seriatim.errors import InputError, RunError
from seriatim.execution.cluster import briefly
from seriatim.execution.coordinator import abandonable
from seriatim.valuation.folder import LOCK, Folder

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
        if not await abandonable(partial(self._folder.attempt, "write", LOCK, self._create)):
            await self._take_over()
        self._folder.before_writing, leaving = self._require_held, asyncio.Event()
        keeper = asyncio.create_task(self._keep(leaving))
        try:
            yield
        finally:
            leaving.set()
            await briefly(keeper)  # if the storage is silent, the lease goes stale by itself

    async def _take_over(self) -> None:
        read = partial(abandonable, partial(self._folder.read, LOCK))
        seen, until = await read(), time.monotonic() + LEASE_SECONDS
        while seen is not None and time.monotonic() < until:
            await asyncio.sleep(RENEW_SECONDS / 2)
            if (now := await read()) not in (seen, None):
                raise _busy(self._folder)
            seen = now
        await abandonable(partial(self._folder.attempt, "write", LOCK, partial(self._write, "overwrite")))
        await asyncio.sleep(RENEW_SECONDS)  # of two runs that took it over together, the later writer has it
        if not await abandonable(self._is_ours):
            raise _busy(self._folder)

    async def _keep(self, leaving: asyncio.Event) -> None:
        while True:
            try:
                await asyncio.wait_for(leaving.wait(), RENEW_SECONDS)
            except TimeoutError:
                with contextlib.suppress(Exception):  # the next renewal may get through
                    await abandonable(self._renew)
            else:
                return await abandonable(self._remove)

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
