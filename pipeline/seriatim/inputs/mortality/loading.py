"""Rates by age that are not mortality: improvement scales, margins, premium rates and the like."""

import copy
import functools
import math
import os
import re
from collections.abc import Mapping
from numbers import Real
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs.mortality.table import (
    OLDEST_AGE,
    MortalityTable,
    Select,
    Ultimate,
    joined,
    read_plain_rates,
    read_plain_table,
)
from seriatim.inputs.mortality.xtbml import read_xtbml, read_xtbml_scale, soa_document
from seriatim.io import storage
from seriatim.io.files import read_text
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.tables import Source, is_source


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


# Internal Revenue Code 7702(d)(2): the percentage falls evenly between these attained ages.
_CORRIDOR = {40: 250, 45: 215, 50: 185, 55: 150, 60: 130, 65: 120, 70: 115, 75: 105, 90: 105, 95: 100}

# VM-20 9.C.6.c.ii, for the 2015 VBT, in thousandths: up to age 45, and then for each two years of age.
_INDUSTRY_MARGINS = (
    204, 202, 200, 198, 196, 192, 189, 185, 182, 178, 174, 169, 165, 161, 156, 151,
    146, 141, 136, 130, 125, 119, 113, 107, 101, 94, 88, 81, 74, 67, 60, 53,
)  # fmt: skip


PRESCRIBED = {
    "irc_7702": dict(enumerate(np.interp(range(96), list(_CORRIDOR), list(_CORRIDOR.values())) / 100)),
    "vm20_industry": {
        age: margin / 1000 for age, margin in zip([0, *range(46, 107, 2)], _INDUSTRY_MARGINS, strict=True)
    },
}
"""Those that any plan may name."""


def load_age_table(source: Any, format: FileFormat) -> NDArray[np.float64]:
    """By attained age and policy year, as mortality is. The last age's rates carry on."""
    rates = joined(*_read(source, format))
    return np.pad(rates, ((0, OLDEST_AGE + 1 - len(rates)), (0, 0)), "edge")


def _read(source: Any, format: FileFormat) -> tuple[Ultimate, Select]:
    if isinstance(source, Mapping):
        return _bands(source), {}
    if not is_source(source):
        raise InputError(
            f'must be an id ("soa:2583"), a file, a frame or {{ 60 = 0.04, 65 = 0.05 }}, not {source!r:.60}'
        )
    if (identity := soa_identity(source)) is not None:
        return read_xtbml_scale(soa_document(identity), f"soa:{int(identity)}"), {}
    if not isinstance(source, str | os.PathLike):
        return read_plain_rates(source, "the frame", format, "rate")
    file = PurePath(storage.redact(os.fspath(source)))
    if file.suffix.lower() in (".xml", ".xtbml"):
        return read_xtbml_scale(read_text(source), file.name), {}
    return read_plain_rates(source, file.name, format, "rate")


def _bands(given: Mapping[Any, Any]) -> Ultimate:
    """Each rate holds from its age until the next."""
    starts = {}
    for age, rate in given.items():
        if not (str(age).isdecimal() and int(age) <= OLDEST_AGE) or int(age) in starts:
            raise InputError(
                f"{age} is not a new whole age from 0 to {OLDEST_AGE}; write {{ 60 = 0.04, 65 = 0.05 }}"
            )
        if not isinstance(rate, Real) or isinstance(rate, bool) or not math.isfinite(rate):
            raise InputError(f"the rate at age {age} must be a number, not {rate!r:.60}")
        starts[int(age)] = float(rate)
    if not starts:
        raise InputError("has no rates")
    ages = range(min(starts), max(starts) + 1)
    return {age: starts[max(start for start in starts if start <= age)] for age in ages}
