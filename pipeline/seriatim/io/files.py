"""Find the files that a path, folder, pattern or URL stands for, and explain why one cannot be read."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import product, takewhile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import unquote

import polars as pl

from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.format import SMALL_TEXT_BYTES
from seriatim.io.storage import is_storage_error, redact

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_HOUSEKEEPING = re.compile(
    r"\..*|~\$.*|_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|.*_\$folder\$"
    r"|Thumbs\.db|desktop\.ini|__MACOSX"
)
_TABLE_NAME = re.compile(
    r"(?i)[^.]*|.*\.(parquet|parq|pq|csv|tsv|tab|txt|psv|dat|rpt|pro|mpf|xls[xmb]?|ods)(\.gz)?"
)
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_CREDENTIAL = re.compile(r"\w+://[^/@:]*:[^@]*@|\w+://.*\?.*=")

_CORRUPTION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile, pl.exceptions.ComputeError)
# A few accented names cannot tell one 8-bit code page from another, so only the usual one is a candidate.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@dataclass(frozen=True)
class File:
    name: str  # Messages call the file this.
    location: str
    partition: dict[str, str | None]  # Hive folders, such as plan=T20, give these values.


def locate(source: storage.Location) -> list[File]:
    """Return a source's files in the order of their names, with part2 before part10."""
    location = storage.absolute(source)
    if _CREDENTIAL.match(location):
        raise InputError(
            f"{redact(location)}: a URL with a password or query would be recorded with the run; "
            "give credentials in the environment instead"
        )
    with reading(location):
        filesystem, path = storage.resolve(location)
        root = PurePosixPath(path)
        if filesystem.isdir(path):
            found = list(_matches(filesystem, path, ()))
        elif filesystem.isfile(path):
            return [File(root.name, location, {})]
        elif _is_pattern(root):
            # A folder that exists is taken as it is spelt, even with a [ in its name.
            root = next(up for up in root.parents if not _is_pattern(up) or filesystem.isdir(str(up)))
            found = list(_matches(filesystem, str(root), PurePosixPath(path).relative_to(root).parts))
        else:
            filesystem.info(path)  # This raises the reason: it is missing, forbidden or out of reach.
            raise InputError(f"{location} is neither a file nor a folder; save it as a file")
        _refuse_versioned_tables(filesystem, found, root)

    wanted = {PurePosixPath(file).relative_to(root) for file in found}
    if not wanted:
        raise InputError(f"{location}: no files were found there")
    if others := sorted(str(file) for file in wanted if not _TABLE_NAME.fullmatch(file.name)):
        raise InputError(
            f"{location} holds files that are not Parquet, CSV or workbooks ({', '.join(others[:5])}); "
            "move them out, or choose the files with a pattern such as *.parquet"
        )
    # A file system's own paths leave out the host or account, so each URL is built from the user's.
    steps = len(PurePosixPath(path).relative_to(root).parts)
    folder = location.rstrip("/").rsplit("/", steps)[0] if storage.is_remote(location) else str(root)
    files = sorted(wanted, key=_natural_order)
    return [File(str(root.name / file), f"{folder.rstrip('/')}/{file}", _partition(file)) for file in files]


def read_text(location: storage.Location) -> str:
    """Return the whole of a small text file, such as a valuation file or an XTbML table."""
    with reading(str(location)), storage.open_binary(location) as stream:
        content: bytes = stream.read(SMALL_TEXT_BYTES + 1)
        if len(content) > SMALL_TEXT_BYTES:
            size = f"{SMALL_TEXT_BYTES // 10**6} MB"
            raise InputError(redact(f"{location} is larger than the limit of {size} for such a file"))
        return content.decode(encoding_of(content)).replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(sample: bytes) -> str:
    import chardet

    detected = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    return detected["encoding"] or "utf-8"


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any failure to read a user's file into an InputError that names the file and the cause."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(redact(f"{name}: no such file or folder")) from None
    except UnicodeError as error:
        remedy = 'save it as UTF-8, or name its encoding, such as encoding = "cp1252" under [format]'
        raise InputError(redact(f"{name}: the text is not all in one encoding ({error}); {remedy}")) from None
    except _CORRUPTION_ERRORS as error:
        raise damaged(name, error) from None
    except Exception as error:
        if not is_storage_error(error):
            raise
        cause = "it cannot be read" if isinstance(error, OSError) else "the storage cannot be reached"
        raise InputError(redact(f"{name}: {cause}: {error}")) from None


def damaged(name: str, error: object) -> InputError:
    cause = str(error).partition("\n")[0]
    return InputError(redact(f"{name}: the file is truncated or corrupt ({cause}); copy or export it again"))


def _matches(filesystem: "AbstractFileSystem", folder: str, pattern: Sequence[str]) -> Iterator[str]:
    """Yield the files in a folder that fit a pattern's steps, in any case, and all in a folder that fits.

    Unlike fsspec's glob, this follows links and does not pass over a folder that it cannot open.
    """
    step, rest = (pattern[0].lower(), pattern[1:]) if pattern else ("*", ())
    if step == "**" and rest:
        yield from _matches(filesystem, folder, rest)
        rest = pattern
    for path, is_folder in _entries(filesystem, folder).items():
        name = PurePosixPath(path).name
        if _HOUSEKEEPING.fullmatch(name) or not fnmatchcase(name.lower(), step):
            continue
        if is_folder is None and (not rest or "." not in name):
            raise InputError(f"{path} is a link to something that is not there; repair the link or remove it")
        if is_folder:
            yield from _matches(filesystem, path, rest)
        elif not rest:
            yield path


def _entries(filesystem: "AbstractFileSystem", folder: str) -> dict[str, bool | None]:
    """Return whether each thing in a folder is a folder itself, or None for a broken link."""
    if "file" in filesystem.protocol:
        return {path.as_posix(): path.is_dir() if path.exists() else None for path in Path(folder).iterdir()}
    entries = {entry["name"].rstrip("/"): entry["type"] for entry in filesystem.ls(folder, detail=True)}
    return {path: kind == "directory" for path, kind in entries.items() if path != folder.rstrip("/")}


def _refuse_versioned_tables(filesystem: "AbstractFileSystem", files: list[str], root: PurePosixPath) -> None:
    """Refuse a Delta or Hudi table, whose log lies beside its files or above its partitions."""
    above = list(takewhile(lambda folder: "=" in folder.name, [root, *root.parents]))
    tops = {root, *(folder.parent for folder in above)}
    folders = {folder for file in files for folder in PurePosixPath(file).parents}
    tops |= {folder for folder in folders if root in folder.parents and "=" not in folder.name}
    for top, (log, kind) in product(sorted(tops), _TABLE_LOGS.items()):
        if filesystem.exists(str(top / log)):
            raise InputError(f"{top}: a {kind} table keeps deleted rows in its files; export it as Parquet")


def _is_pattern(path: PurePosixPath) -> bool:
    return bool(re.search(r"[*?\[]", str(path)))


def _natural_order(file: PurePosixPath) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), str(file)


def _partition(file: PurePosixPath) -> dict[str, str | None]:
    pairs = (map(unquote, folder.split("=", 1)) for folder in file.parent.parts if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
