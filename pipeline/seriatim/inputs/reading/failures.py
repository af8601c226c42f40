"""Turn a library's failure to read a file into a message for its owner."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from seriatim.errors import InputError
from seriatim.storage import is_storage_error, redact

_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, zipfile.BadZipFile, pl.exceptions.ComputeError)


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(redact(f"{name}: no such file or folder")) from None
    except UnicodeError as error:
        raise InputError(
            redact(
                f"{name}: the text is not all in one encoding ({error}); save it as UTF-8, "
                'or name its encoding, such as encoding = "cp1252" under [format]'
            )
        ) from None
    except _DAMAGE as error:
        raise damaged(name, error) from None
    except OSError as error:
        raise InputError(redact(f"{name}: cannot be read: {error}")) from None
    except Exception as error:
        # The S3 client has exceptions of its own, for a missing credential or a silent endpoint.
        if is_storage_error(error):
            raise InputError(redact(f"{name}: the storage cannot be reached: {error}")) from None
        raise


def damaged(name: str, error: object) -> InputError:
    cause = str(error).partition("\n")[0]
    return InputError(redact(f"{name}: the file is truncated or corrupt ({cause}); copy or export it again"))
