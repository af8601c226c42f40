"""Keeping a second run from writing to a folder."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from seriatim.errors import InputError, RunError
from seriatim.valuation.folder import LOCK, Folder

RENEW_SECONDS = 2.0
LEASE_SECONDS = 20.0


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    with _leased(folder) if folder.is_remote else _file_locked(folder):
        yield


def _busy(folder: Folder) -> InputError:
    return InputError(f"Another run is writing to {folder}. Wait for it, or choose another folder.")


@contextlib.contextmanager
def _file_locked(folder: Folder) -> Iterator[None]:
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


@contextlib.contextmanager
def _leased(folder: Folder) -> Iterator[None]:
    """Object storage has no locks. The holder keeps rewriting a file; one that stays the same is stale."""
    path, holder = f"{folder.root}/{LOCK}", uuid.uuid4().hex.encode()
    done, lost = threading.Event(), threading.Event()
    renewed = time.monotonic()

    def write(mode: str) -> None:
        nonlocal renewed
        started = time.monotonic()
        folder.filesystem.pipe_file(path, b"%s %f" % (holder, started), mode=mode)
        renewed = started

    def is_ours() -> bool:
        return (folder.read(LOCK) or b"").startswith(holder)

    def create() -> bool:
        with contextlib.suppress(FileExistsError):
            write("create")
        return is_ours()

    def keep_renewing() -> None:
        while not done.wait(RENEW_SECONDS) and not lost.is_set():
            with contextlib.suppress(Exception):  # the next renewal may get through
                write("overwrite") if is_ours() else lost.set()

    def require_held() -> None:
        if lost.is_set() or (time.monotonic() - renewed > LEASE_SECONDS / 2 and not is_ours()):
            raise RunError(f"Another run took over {folder} while this one could not reach it.")

    if not folder.attempt("write", LOCK, create):
        _wait_until_stale(folder)
        folder.attempt("write", LOCK, lambda: write("overwrite"))
        time.sleep(RENEW_SECONDS)  # of two runs that took it over together, the later writer has it
        if not is_ours():
            raise _busy(folder)
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    folder.before_writing = require_held
    try:
        yield
    finally:
        done.set()
        renewer.join(RENEW_SECONDS)
        with contextlib.suppress(Exception):  # it goes stale by itself
            if folder.filesystem.cat_file(path).startswith(holder):
                folder.filesystem.rm_file(path)


def _wait_until_stale(folder: Folder) -> None:
    seen, until = folder.read(LOCK), time.monotonic() + LEASE_SECONDS
    while seen is not None and time.monotonic() < until:
        time.sleep(RENEW_SECONDS / 2)
        if (now := folder.read(LOCK)) not in (seen, None):
            raise _busy(folder)
        seen = now
