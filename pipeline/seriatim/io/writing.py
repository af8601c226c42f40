"""Write files and make temporary folders safely.

A file appears whole or not at all, and never in place of a user's own. A temporary folder may hold policies,
so each process clears away any that a killed one left.
"""

import contextlib
import errno
import functools
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock

from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.io import storage

Fill = Callable[[IO[bytes]], object]
Signature = Callable[[IO[bytes]], bool]

MARK = b"\n<!-- Written by Seriatim -->\n"
"""Readers of PNG, SVG, PDF and HTML pass over this at the end of a file, and a workbook has room for it."""

DRAFT = re.compile(r"\.seriatim-[0-9a-f]{32}\.draft")
_SCRATCH_PREFIX = "seriatim-scratch-"


@dataclass(frozen=True)
class Output:
    """A file that a user has asked for. Call `check` before the work, so that a bad name costs nothing.

    `role` is what messages call it, such as "report". `signature` recognises an earlier output, which may be
    replaced. `inputs` are the other files that the command reads or writes.
    """

    location: storage.Location
    role: str
    signature: Signature
    inputs: Collection[storage.Location] = ()

    def __str__(self) -> str:
        return storage.redact(os.fspath(self.location))

    def check(self) -> None:
        """Raise InputError unless the file is new, empty, or an earlier output of the same kind."""
        if file_identity(self.location) in map(file_identity, self.inputs):
            remedy = f"Name a different file for the {self.role}."
            raise InputError(f"{self} is another of this command's files. {remedy}")
        with self._storage_errors_as(InputError):
            filesystem, path = storage.resolve(self.location)
            if not storage.is_remote(self.location):
                _require_writable(Path(path))
            if not (filesystem.isfile(path) and filesystem.size(path)):
                return
            with filesystem.open(path) as stream:
                if not self.signature(stream):
                    raise InputError(
                        f"{self} exists, and Seriatim did not write it as a {self.role}, so it is left as it "
                        "is. Name another file, or remove that one."
                    )

    def write(self, fill: Fill) -> None:
        self.check()
        with self._storage_errors_as(RunError):
            write_file(self.location, fill)

    @contextlib.contextmanager
    def _storage_errors_as(self, failure: type[SeriatimError]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not storage.is_storage_error(error):
                raise
            raise failure(storage.redact(f"{self} cannot be written: {cause_of(error)}.")) from None


def is_marked(stream: IO[bytes]) -> bool:
    """Return whether a file ends with MARK, which any program that saves it again will drop."""
    stream.seek(max(stream.seek(0, os.SEEK_END) - len(MARK), 0))
    return stream.read() == MARK


def has_header(columns: Iterable[str]) -> Signature:
    """Return the signature of a CSV file as Seriatim writes it, with these columns."""
    header = f"{','.join(columns)}\n".encode()
    return lambda stream: stream.read(len(header)) == header


def file_identity(location: storage.Location) -> object:
    """Return a key that is equal for all names of one file, through any links, even before it is written."""
    location = storage.absolute(location)
    if storage.is_remote(location):
        return location
    with contextlib.suppress(OSError):
        if (status := Path(location).stat()).st_ino:  # Some network drives do not number files.
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(location))


def write_file(
    location: storage.Location,
    fill: Fill,
    *,
    durable: bool = True,
    before_replacing: Callable[[], None] = lambda: None,
) -> None:
    """Have `fill` write a draft, and then put that in the file's place, whatever is there."""
    filesystem, name = storage.resolve(location)
    if storage.is_remote(location):
        with scratch_folder() as scratch:
            with (scratch / "draft").open("wb") as stream:  # Windows cannot reopen it until it is closed.
                fill(stream)
            before_replacing()
            filesystem.put_file(str(scratch / "draft"), name)
        return
    if _is_device(Path(name)):
        with Path(name).open("ab") as stream:
            fill(stream)
        return
    path = Path(os.path.realpath(name))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(draft_name())
    try:
        with draft.open("wb") as stream:
            with contextlib.suppress(OSError):  # A file that was private stays private.
                shutil.copymode(path, draft)
            fill(stream)
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
        before_replacing()
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def draft_name() -> str:
    return f".seriatim-{uuid.uuid4().hex}.draft"


def cause_of(error: BaseException) -> str:
    return "the disk is full" if is_disk_full(error) else getattr(error, "strerror", None) or repr(error)


def _is_device(path: Path) -> bool:
    """Return whether this is a pipe or a terminal, which must be written to and not replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _require_writable(path: Path) -> None:
    if _is_device(path):
        return
    path = Path(os.path.realpath(path))
    folder = next(parent for parent in path.parents if parent.exists())
    if path.is_dir():
        raise IsADirectoryError(0, "it is a folder, so name a file in it")
    if not folder.is_dir():
        raise NotADirectoryError(0, f"{folder} is a file, not a folder")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise PermissionError(0, "you have no permission to write there")


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private, empty folder in `parent`, or else where Dask keeps its own, and then remove it."""
    dask = sys.modules.get("dask")  # Assignment runs without Dask, and must not pay for importing it.
    parent = parent or Path((dask and dask.config.get("temporary-directory", None)) or tempfile.gettempdir())
    _clear_abandoned(parent)
    with contextlib.ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(_locked(parent / f"{_SCRATCH_PREFIX}{uuid.uuid4().hex}", wait=True))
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


@functools.cache  # Once is enough, and each run that a notebook still holds would make it slower.
def _clear_abandoned(parent: Path) -> None:
    for lock in parent.glob(f"{_SCRATCH_PREFIX}*.lock"):
        with contextlib.suppress(OSError), _locked(lock.with_suffix("")):  # This fails if its owner is alive.
            pass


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
    cause = cause_of(error)
    return RunError(f"Could not write to the temporary folder {parent}: {cause}. Set TMPDIR to another one.")
