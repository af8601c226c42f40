"""A user's product in a file of its own: `product = "my_annuity.py:my_annuity"`."""

import linecache
import re
import traceback
from typing import Any

from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.files import read_text


def product_file(given: object) -> tuple[str, str] | None:
    """The file and the name in it, which may be blank; or None if `given` names no file."""
    named = isinstance(given, str) and re.fullmatch(
        r"(.+\.py)\s*(?::\s*(\w*))?", given.strip(), re.IGNORECASE
    )
    return (named[1], named[2] or "") if named else None


def run_file(location: str) -> dict[str, Any]:
    """The names that the file defines. It is not imported, since Python would keep the old module."""
    source, file = read_text(location), storage.redact(location)
    # So that messages and the manifest quote the text that ran.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names: dict[str, Any] = {"__name__": "seriatim_product_file", "__file__": file}
    try:
        exec(compile(source, file, "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        problem = f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and not lines:
            lines, problem = [error.lineno], error.msg
        line = (lines[-1] if lines else None) or 1
        raise InputError(
            f"{problem}\n  {file}, line {line}\n    {linecache.getline(file, line).strip()}"
        ) from None
    return names
