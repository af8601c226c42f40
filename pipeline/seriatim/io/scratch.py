"""Make temporary folders. They may hold policies, so any that a killed process left are removed too."""

import contextlib
import errno
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from seriatim.errors import RunError

_PREFIX = "seriatim-scratch-"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private, empty folder in `parent`, or else where Dask keeps its own, and then remove it."""
    dask = sys.modules.get("dask")  # Assignment runs without Dask, and must not pay for importing it.
    parent = parent or Path((dask and dask.config.get("temporary-directory", None)) or tempfile.gettempdir())
    for lock in parent.glob(f"{_PREFIX}*.lock"):
        with contextlib.suppress(OSError), _locked(lock.with_suffix("")):  # This fails if its owner is alive.
            pass
    with contextlib.ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(_locked(parent / f"{_PREFIX}{uuid.uuid4().hex}", wait=True))
            folder.mkdir(mode=0o700)
        except OSError as error:
            raise _unwritable(parent, error) from None
        try:
            yield folder
        except OSError as error:
            if is_disk_full(error):
                raise _unwritable(parent, error) from None
            raise


def is_disk_full(error: BaseException) -> bool:
    """Return whether an error says that there is no space. Polars says so only in its message."""
    return any(
        getattr(error, "errno", None) == code or f"(os error {code})" in str(error)
        for code in (errno.ENOSPC, errno.EDQUOT)
    )


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = False) -> Iterator[Path]:
    """Hold a folder's lock, which the system frees however the process ends, and then remove both."""
    lock = folder.with_suffix(".lock")
    held = FileLock(lock, blocking=wait, thread_local=False, mode=0o600)
    held.acquire()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        held.release()
        if not folder.exists():
            with contextlib.suppress(OSError):
                lock.unlink()


def _unwritable(parent: Path, error: OSError) -> RunError:
    cause = "the disk is full" if is_disk_full(error) else error.strerror
    return RunError(
        f"Could not write to the temporary folder {parent}: {cause}. Set TMPDIR to another folder."
    )
