"""Reach files on this machine or behind a URL, through fsspec.

Each machine takes credentials and endpoints from its own environment. They are never sent or recorded.
"""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from seriatim.errors import InputError, SeriatimError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Location = str | os.PathLike[str]
Item = TypeVar("Item")
Result = TypeVar("Result")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_PROTOCOLS = r"(s3a?|gc?s|az|abfss?|adl|hdfs|https?|s?ftp|memory|postgres(ql)?)(\+\w+)?"
_MANGLED_URL = re.compile(
    rf"\w\w://|(^|\W){_PROTOCOLS}:[/\\]|^[\s'\"]*{_PROTOCOLS};?//|^[\s'\"]*[\w+]{{2,}}[/\\]+[^/\\:]+:[^/\\]*@",
    re.IGNORECASE,
)
_DRIVE = re.compile(r"^(\\\\\?\\)?[A-Za-z]:(?=[\\/]|[^@]*$)")
_PASSWORD = re.compile(r":.*@|\b(password|pwd)\s*=", re.IGNORECASE | re.DOTALL)
_SERVER = re.compile(
    r"""
    :(?!\d\d(\D|$))                              # a colon, except in a time of day
    | \bdbname\s*=
    | ^\W*(postgres[\w+]*|https?)\W*(//|\W.*@)   # a URL that has lost its colon
    | ^\W*(https?\W+)?[\w.-]+\.(com|net|org|io)/ # or its scheme
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SECRET_VARIABLES = re.compile(r"(AWS|FSSPEC)_\w*(SECRET|SECRET_ACCESS_KEY|KEY|KEY_ID|TOKEN|PASSWORD)")


def is_remote(location: Location) -> bool:
    text = os.fspath(location)
    return bool(_URL.match(text)) and not text.lower().startswith("file://")


def is_address(location: Location) -> bool:
    """Return whether this is a URL or a connection string, however mangled, and so must not be quoted."""
    text = _DRIVE.sub("", os.fspath(location))
    if _MANGLED_URL.search(text) or _PASSWORD.search(text):
        return True
    return bool(_SERVER.search(text)) and not os.path.lexists(location)


def absolute(location: Location, base: Path | str | None = None) -> str:
    """Return a location that means the same in any working directory. A relative one starts from `base`."""
    text = os.fspath(location)
    if is_remote(text):
        return text
    path = Path(_local_path(text)).expanduser()
    if base is not None and not path.is_absolute():
        if is_remote(base):
            protocol, _, folder = str(base).partition("://")
            return f"{protocol}://{posixpath.normpath(f'{folder}/{path.as_posix()}')}"
        path = Path(absolute(base), path)
    parts = path.absolute().parts
    if ".." not in parts or os.name == "nt":  # Windows resolves .. without following links.
        return os.path.normpath(path.absolute())
    # Elsewhere, .. leads out of the folder that a link points to.
    last = len(parts) - parts[::-1].index("..")
    return str(Path(os.path.realpath(Path(*parts[:last])), *parts[last:]))


def _local_path(text: str) -> str:
    """Return the path that a file URL stands for. Refuse a mangled URL, which would pass for a path."""
    if url := re.fullmatch(r"(?is)file:(?://localhost|//)?(/.*)|file://(.+)", text):
        path = unquote(url[1] or url[2])
        if re.match(r"/?[A-Za-z]:", path):
            return path.removeprefix("/")
        return path if url[1] else f"//{path}"
    if _MANGLED_URL.search(text):
        # It is not shown, since a password cannot be told from the rest of it.
        raise InputError(
            "A location looks like a URL, but is not one. Write it as in s3://bucket/folder, with no quotes "
            "or spaces around it. From Python, give it as a str: a Path drops one of the two slashes."
        )
    return text


def resolve(location: Location) -> tuple["AbstractFileSystem", str]:
    """Return the file system that holds a location, and the path within it."""
    import fsspec

    text = absolute(location)
    if not is_remote(text):
        return fsspec.filesystem("file"), Path(text).as_posix()
    protocol = text.partition("://")[0]
    environment = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    try:
        filesystem = _connect("/".join(text.split("/")[:3]), hash(environment), os.getpid())
    except ImportError as error:
        hint = "install s3fs: pip install s3fs" if protocol in ("s3", "s3a") else error
        raise InputError(redact(f"{text}: Seriatim cannot reach {protocol}:// storage; {hint}")) from None
    except ValueError as error:
        raise InputError(redact(f"{text}: {error}")) from None
    return filesystem, filesystem._strip_protocol(text)


@lru_cache(maxsize=16)
def _connect(root: str, _environment: int, _process: int) -> "AbstractFileSystem":
    """Connect once for each set of credentials. fsspec's own cache would outlive a change to them."""
    import fsspec

    return fsspec.url_to_fs(root, use_listings_cache=False, skip_instance_cache=True)[0]


def open_binary(location: Location, mode: str = "rb", **options: Any) -> Any:
    filesystem, path = resolve(location)
    return filesystem.open(path, mode, **options)


def map_files(
    action: Callable[[Item], Result], files: Sequence[Item], within: Location, at_once: int = 32
) -> Iterator[Result]:
    """Yield the action's result for each file, in order. Calls overlap if the files are `within` a URL."""
    with ThreadPoolExecutor(at_once) as threads:
        for first in range(0, len(files), at_once):
            yield from (threads.map if is_remote(within) else map)(action, files[first : first + at_once])


def is_storage_error(error: BaseException) -> bool:
    """Return whether storage raised this. The S3 client has exceptions that are not an OSError."""
    clients = ("botocore", "aiobotocore", "aiohttp")
    return isinstance(error, OSError) or type(error).__module__.startswith(clients)


def is_transient(error: BaseException) -> bool:
    """Return whether another try at the storage could succeed."""
    final = (FileNotFoundError, FileExistsError, PermissionError, SeriatimError)
    is_final = isinstance(error, final) or "Credentials" in type(error).__name__
    return isinstance(error, Exception) and not is_final


def redact(text: object) -> str:
    """Return text without the user, password or query of any URL, and without any storage secrets."""
    clean = re.sub(r"(?<=://)[^\s/@:]*:[^\s@]*@(?:[^\s/]*@)?", "", str(text))
    # In Azure's abfss://container@account, what stands before the @ is part of the address.
    clean = re.sub(r"(?<!abfs)(?<!abfss)://[^\s/]*@", "://", clean)
    clean = re.sub(r"(://[^\s?]*)\?[^\s'\"=]*=[^\s'\"]*", r"\1", clean)
    for variable, secret in os.environ.items():
        # A very short value is a placeholder, and blanking it would garble ordinary words.
        if len(secret) >= 6 and _SECRET_VARIABLES.fullmatch(variable):
            clean = clean.replace(secret, "***")
    return clean


def sha256(location: Location) -> str:
    with open_binary(location) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
