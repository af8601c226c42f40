"""Files on this machine or behind a URL, through fsspec.

Credentials and endpoints come from each machine's own environment and configuration. We never carry them.
"""

import hashlib
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seriatim.errors import InputError, SeriatimError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Location = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_SECRET_VARIABLES = re.compile(r"(AWS|FSSPEC)_\w*(SECRET|SECRET_ACCESS_KEY|KEY|KEY_ID|TOKEN|PASSWORD)")


def is_remote(location: Location) -> bool:
    text = os.fspath(location)
    return bool(_URL.match(text)) and not text.startswith("file://")


def absolute(location: Location, base: Path | str | None = None) -> str:
    """A location that means the same in any working directory."""
    text = os.fspath(location)
    if is_remote(text):
        return text
    path = Path(text.removeprefix("file://")).expanduser()
    if base is None or path.is_absolute():
        return os.path.normpath(path.absolute())
    if is_remote(base):
        return f"{str(base).rstrip('/')}/{path.as_posix()}"
    return os.path.normpath(Path(absolute(base), path))


def resolve(location: Location) -> tuple["AbstractFileSystem", str]:
    """The file system that holds a location, and the path within it."""
    import fsspec

    text = absolute(location)
    if not is_remote(text):
        return fsspec.filesystem("file"), Path(text).as_posix()
    protocol = text.partition("://")[0]
    environment = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    try:
        filesystem = _connect("/".join(text.split("/")[:3]), hash(environment), os.getpid())
    except ImportError as error:
        mend = "install the s3 extra: pip install 'seriatim[s3]'" if protocol in ("s3", "s3a") else error
        raise InputError(redact(f"{text}: cannot reach {protocol}:// storage; {mend}")) from None
    except ValueError as error:
        raise InputError(redact(f"{text}: {error}")) from None
    return filesystem, filesystem._strip_protocol(text)


@lru_cache(maxsize=16)
def _connect(root: str, _environment: int, _process: int) -> "AbstractFileSystem":
    """fsspec's own cache would keep the old credentials after a notebook's user has corrected them."""
    import fsspec

    return fsspec.url_to_fs(root, use_listings_cache=False, skip_instance_cache=True)[0]


def open_binary(location: Location, mode: str = "rb", **options: Any) -> Any:
    filesystem, path = resolve(location)
    return filesystem.open(path, mode, **options)


def is_storage_error(error: BaseException) -> bool:
    """Return whether storage raised this. The S3 client has exceptions that are not an OSError."""
    clients = ("botocore", "aiobotocore", "aiohttp")
    return isinstance(error, OSError) or type(error).__module__.startswith(clients)


def may_heal(error: BaseException) -> bool:
    """Whether another try at the storage could succeed."""
    final = (FileNotFoundError, FileExistsError, PermissionError, SeriatimError)
    is_final = isinstance(error, final) or "Credentials" in type(error).__name__
    return isinstance(error, Exception) and not is_final


def redact(text: object) -> str:
    """The text without the user, password or query of any URL, and without this machine's storage secrets."""
    clean = re.sub(r"(?<=://)(?:[^\s/@:]*:[^\s@]*@)?(?:[^\s/]*@)?", "", str(text))
    clean = re.sub(r"(://[^\s?]*)\?[^\s'\"=]*=[^\s'\"]*", r"\1", clean)
    for variable, secret in os.environ.items():
        # A very short value is a placeholder, and blanking it would garble ordinary words.
        if len(secret) >= 6 and _SECRET_VARIABLES.fullmatch(variable):
            clean = clean.replace(secret, "***")
    return clean


def sha256(location: Location) -> str:
    digest = hashlib.sha256()
    with open_binary(location) as stream:
        while block := stream.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
