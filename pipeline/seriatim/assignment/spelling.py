"""Names that a spreadsheet, a shell or a typist has altered, and that must not pass for new ones."""

import os
import re
import unicodedata
from collections.abc import Collection
from os import PathLike

_DRIVE = re.compile(r"^(\\\\\?\\)?[A-Za-z]:(?=[\\/]|[^@]*$)")
_PASSWORD = re.compile(r":.*@|\b(password|pwd)\s*=", re.IGNORECASE | re.DOTALL)
_ADDRESS = re.compile(
    r"""
    :(?!\d\d(\D|$))                              # a colon, except in a time of day
    | \bdbname\s*=
    | ^\W*(postgres[\w+]*|https?)\W*(//|\W.*@)   # a URL that has lost its colon
    | ^\W*(https?\W+)?[\w.-]+\.(com|net|org|io)/ # or its scheme
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_address(location: str | PathLike[str]) -> bool:
    """Return whether this is a URL or a connection string, however mangled, and so must not be quoted."""
    text = _DRIVE.sub("", os.fspath(location))
    return bool(_PASSWORD.search(text) or (_ADDRESS.search(text) and not os.path.lexists(location)))


def near_misses(written: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Map each unknown id to a known one from which it differs only in case, leading zeros or punctuation."""
    unknown = sorted(id for id in written if id not in known)
    meant = {_loosely(id): id for id in sorted(known)} if unknown else {}
    return {id: meant[loose] for id in unknown if (loose := _loosely(id)) in meant} if meant else {}


def _loosely(id: str) -> str:
    text = unicodedata.normalize("NFKC", id).casefold()
    text = re.sub(r"^(\d+)\.0$", r"\1", text)  # a column of whole numbers that became floats
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):  # a number that was given thousands separators
        text = text.replace(",", "")
    return " ".join(word.lstrip("0") or "0" for word in re.findall(r"[^\W\d_]+|\d+", text)) or text
