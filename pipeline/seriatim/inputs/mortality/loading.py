"""Tell an SOA id from an XTbML file from a plain table."""

import copy
import functools
import os
import re
from pathlib import PurePath

from seriatim import storage
from seriatim.errors import InputError
from seriatim.inputs.mortality.plain import read_plain_table
from seriatim.inputs.mortality.soa import soa_document
from seriatim.inputs.mortality.table import MortalityTable
from seriatim.inputs.mortality.xtbml import read_xtbml
from seriatim.inputs.reading import FileFormat, Source, read_text
from seriatim.inputs.reading.format import DETECT


def load_mortality_table(source: Source, format: FileFormat = DETECT) -> MortalityTable:
    """Load "soa:3265", an XTbML file (.xml or .xtbml), or a file or frame of age, [policy_year,] q."""
    if isinstance(source, int):
        raise InputError(f'{source} is not a mortality table: for the SOA\'s table, write "soa:{source}"')
    if (identity := soa_identity(source)) is not None:
        return copy.deepcopy(_soa_table(identity))
    if not isinstance(source, str | os.PathLike):
        return read_plain_table(source, "the mortality frame", format)
    file = PurePath(storage.redact(os.fspath(source)))
    if file.suffix.lower() in (".xml", ".xtbml"):
        return read_xtbml(read_text(source), file.name)
    return read_plain_table(source, file.name, format)


@functools.lru_cache(maxsize=64)
def _soa_table(identity: str) -> MortalityTable:
    """Unlike a user's files, these do not change, and parsing them is much of a small valuation."""
    return read_xtbml(soa_document(identity), f"soa:{int(identity)}")


def soa_identity(source: object) -> str | None:
    """What follows "soa:", or None for a source that is a file or a frame."""
    named = isinstance(source, str) and re.fullmatch(r"\s*soa\s*:(.*)", source, re.IGNORECASE | re.DOTALL)
    return named[1].strip() if named else None
