"""Write files safely: each appears whole or not at all, and never in place of a user's own file."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.io import storage
from seriatim.io.scratch import is_disk_full, scratch_folder

Fill = Callable[[IO[bytes]], object]
"""This function writes a file's content to a stream."""

Signature = Callable[[IO[bytes]], bool]
"""This function tells from a file's content whether Seriatim wrote it as a given kind of output."""


MARK = b"\n<!-- Written by Seriatim -->\n"
"""Readers of PNG, SVG, PDF and HTML pass over this at the end of a file, and a workbook has room for it."""

DRAFT = re.compile(r"\.seriatim-[0-9a-f]{32}\.draft")


@dataclass(frozen=True)
class Output:
    """A file that a user has asked for. Call `check` before the work, so that a bad name costs nothing.

    Attributes:
        location: Where to write the file.
        role: What messages call it, such as "report".
        signature: The test of whether an existing file is an earlier output, which may be replaced.
        inputs: The other files that the command reads or writes.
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
            raise InputError(
                f"{self} is another of this command's files. Name a different file for the {self.role}."
            )
        with self._storage_errors_as(InputError):
            filesystem, path = storage.resolve(self.location)
            if not storage.is_remote(self.location):
                _require_writable(Path(path))
            if filesystem.isfile(path) and filesystem.size(path):
                with filesystem.open(path) as stream:
                    is_ours = self.signature(stream)
                if not is_ours:
                    raise InputError(
                        f"{self} exists, and Seriatim did not write it as a {self.role}, so it is left as it "
                        "is. Name another file, or remove that one."
                    )

    def write(self, fill: Fill) -> None:
        """Check the file again, and then write it."""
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


def starts_with(start: bytes) -> Signature:
    """Return the signature of files that begin with these bytes."""
    return lambda stream: stream.read(len(start)) == start


def is_marked(stream: IO[bytes]) -> bool:
    """Return whether a file ends with MARK, which any program that saves it again will drop."""
    stream.seek(max(stream.seek(0, os.SEEK_END) - len(MARK), 0))
    return stream.read() == MARK


def has_header(columns: Iterable[str]) -> Signature:
    """Return the signature of a CSV file as Seriatim writes it, with these columns."""
    return starts_with(f"{','.join(columns)}\n".encode())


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
    """Fill a draft, and then put it in the file's place. The caller has made sure that the place is free."""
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
    draft = path.with_name(f".seriatim-{uuid.uuid4().hex}.draft")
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


def cause_of(error: BaseException) -> str:
    """Return why storage failed, in a few words."""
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
