"""The run folder's files, on this machine or behind a URL. A file is there whole, or not at all."""

import contextlib
import errno
import math
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

from seriatim import storage
from seriatim.errors import InputError, RunError, SeriatimError
from seriatim.execution.coordinator import retried

Result = TypeVar("Result")

MANIFEST, SUMMARY, REJECTS, LOCK = "manifest.json", "summary.json", "rejects.csv", ".lock"
RESERVES, CASHFLOWS, TOTALS = "scenario_reserves.parquet", "cashflows.parquet", "totals.parquet"
BASIS, MORTALITY, SCENARIOS = "inputs/basis.json", "inputs/mortality.parquet", "inputs/scenarios.parquet"
FILED_TOTALS, POLICY_RESERVES = "filed_totals.parquet", "policy_reserves.parquet"
DETERMINISTIC_SCENARIOS = "inputs/deterministic_scenarios.parquet"

_OWN = (
    *(MANIFEST, SUMMARY, REJECTS, RESERVES, CASHFLOWS, TOTALS, BASIS, MORTALITY, SCENARIOS),
    *(FILED_TOTALS, POLICY_RESERVES, DETERMINISTIC_SCENARIOS),
)
_NUMBERED = re.compile(r"(chunks/chunk|inputs/inforce)_\d{6,}\.parquet")
_DRAFT = re.compile(r"(chunks/|inputs/)?\.seriatim-[0-9a-f]{32}\.draft")
_CLUTTER = re.compile(r"(.*/)?(\.DS_Store|Thumbs\.db|desktop\.ini)")


def is_own(name: str) -> bool:
    return name in _OWN or bool(_NUMBERED.fullmatch(name)) or is_draft(name)


def is_draft(name: str) -> bool:
    return bool(_DRAFT.fullmatch(name))


def counts_as_empty(names: Iterable[str]) -> bool:
    return all(name in (REJECTS, LOCK) or is_draft(name) or _CLUTTER.fullmatch(name) for name in names)


class Folder:
    def __init__(self, location: storage.Location | None) -> None:
        """Without a location, a temporary folder that lasts as long as this object."""
        self.is_temporary = location is None
        if location is None:
            location = tempfile.mkdtemp(prefix="seriatim-run-")
            weakref.finalize(self, shutil.rmtree, location, ignore_errors=True)
        self.location = storage.absolute(location).rstrip("/") or "/"
        self.is_remote = storage.is_remote(self.location)
        if self.is_remote and re.match(r"[^/]*//[^/]*:[^@]*@|.*\?.*=", self.location):
            raise InputError(f"{self}: leave credentials out of the URL, and give them in the environment.")
        self.filesystem, self.root = storage.resolve(self.location)
        self.before_writing: Callable[[], None] = lambda: None
        """Raises once this run no longer holds the folder."""

    def __str__(self) -> str:
        return storage.redact(self.location)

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
        """In order. Remote files are fetched several at a time, to hide the latency."""
        return self._each(self.read, names, at_once)

    def write(self, name: str, content: bytes) -> None:
        self._write(name, lambda stream: stream.write(content))

    def copy_in(self, name: str, path: storage.Location) -> None:
        def fill(stream: IO[bytes]) -> None:
            with Path(path).open("rb") as source:
                shutil.copyfileobj(source, stream)

        self._write(name, fill)

    def _write(self, name: str, fill: Callable[[IO[bytes]], object]) -> None:
        self.attempt("write", name, lambda: (self._upload if self.is_remote else self._replace)(name, fill))

    def remove(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            assert is_own(name), name
            self.before_writing()
            with contextlib.suppress(FileNotFoundError):
                self.filesystem.rm_file(f"{self.root}/{name}")

        list(self._each(lambda name: self.attempt("remove", name, lambda: remove(name)), list(names), 32))

    def free_bytes(self, without: Iterable[str] = ()) -> float:
        """What the disk has, or would have `without` some of our files."""
        if self.is_remote:
            return math.inf
        freed = sum(path.stat().st_size for name in without if (path := Path(self.root, name)).is_file())
        return shutil.disk_usage(self.root).free + freed

    def _each(self, action: Callable[[str], Result], names: Sequence[str], at_once: int) -> Iterator[Result]:
        with ThreadPoolExecutor(at_once) as threads:
            for first in range(0, len(names), at_once):
                yield from (threads.map if self.is_remote else map)(action, names[first : first + at_once])

    def attempt(self, verb: str, name: str, action: Callable[[], Result]) -> Result:
        """Remote storage has bad moments, so it gets several tries; a local disk's errors do not heal."""
        try:
            return retried(action, storage.may_heal) if self.is_remote else action()
        except SeriatimError:
            raise
        except NotADirectoryError:
            raise InputError(f"{self} is not a folder: its path runs through a file.") from None
        except Exception as error:  # storage clients have errors of their own
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            cause = "the disk is full" if full else repr(error)
            raise RunError(storage.redact(f"Could not {verb} {self.location_of(name)}: {cause}.")) from None

    def _upload(self, name: str, fill: Callable[[IO[bytes]], object]) -> None:
        # Filled first, so that a failure half way cannot be stored as a whole file.
        with tempfile.NamedTemporaryFile() as draft:
            fill(draft)
            draft.flush()
            self.before_writing()
            self.filesystem.put_file(draft.name, f"{self.root}/{name}")

    def _replace(self, name: str, fill: Callable[[IO[bytes]], object]) -> None:
        path = Path(self.root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".seriatim-{uuid.uuid4().hex}.draft")
        try:
            with draft.open("wb") as stream:
                fill(stream)
                stream.flush()
                if not self.is_temporary:
                    os.fsync(stream.fileno())
            self.before_writing()
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
