"""Load mortality tables and other rates by age, from the SOA's library, XTbML files and plain tables."""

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
from seriatim.inputs.mortality.table import OLDEST_AGE, MortalityTable, Select, Ultimate, read_rates, to_array
from seriatim.inputs.mortality.xtbml import read_xtbml, read_xtbml_scale, soa_document
from seriatim.io import storage
from seriatim.io.files import read_text
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.tables import Source, is_source

_BANDS = "{ 60 = 0.04, 65 = 0.05 }"  # Messages give this example of rates by age.

# Internal Revenue Code 7702(d)(2): the percentage falls evenly between these attained ages.
_CORRIDOR = {40: 250, 45: 215, 50: 185, 55: 150, 60: 130, 65: 120, 70: 115, 75: 105, 90: 105, 95: 100}

# VM-20 9.C.6.c.ii gives these for the 2015 VBT, in thousandths: to age 45, and then for each two years.
_INDUSTRY_MARGINS = (
    204, 202, 200, 198, 196, 192, 189, 185, 182, 178, 174, 169, 165, 161, 156, 151,
    146, 141, 136, 130, 125, 119, 113, 107, 101, 94, 88, 81, 74, 67, 60, 53,
)  # fmt: skip

# Any plan may name these age tables without declaring them.
PRESCRIBED = {
    "irc_7702": dict(enumerate(np.interp(range(96), list(_CORRIDOR), list(_CORRIDOR.values())) / 100)),
    "vm20_industry": {
        age: margin / 1000 for age, margin in zip([0, *range(46, 107, 2)], _INDUSTRY_MARGINS, strict=True)
    },
}


def load_mortality_table(source: Source, format: FileFormat = DETECT) -> MortalityTable:
    """Load a mortality table, as a valuation does for each of its `mortality_tables`.

    Args:
        source: The id of one of the Society of Actuaries' tables, such as "soa:3265"; an XTbML file, whose
            name ends in .xml or .xtbml; or a file or frame with the columns `age` (attained), `q` and, for
            select rates, `policy_year`.
        format: How to read a file that is ambiguous.

    Examples:
        >>> table = seriatim.load_mortality_table("soa:3265")
        >>> table.q(issue_age=45, policy_year=1)
        0.00035
    """
    if isinstance(source, int):
        raise InputError(f'{source} is not a mortality table: for the SOA\'s table, write "soa:{source}"')
    if (identity := soa_identity(source)) is not None:
        return copy.deepcopy(_soa_table(identity))
    name = _file_name(source) or "the mortality frame"
    if isinstance(source, str | os.PathLike) and _is_xtbml(name):
        return read_xtbml(read_text(source), name)
    return MortalityTable.from_rates(name, name, *read_rates(source, name, format, "q"))


def load_age_table(source: Any, format: FileFormat) -> NDArray[np.float64]:
    """Return rates other than mortality, by attained age and policy year. The last age's rates carry on."""
    rates = to_array(*_read_age_table(source, format))
    return np.pad(rates, ((0, OLDEST_AGE + 1 - len(rates)), (0, 0)), "edge")


def soa_identity(source: object) -> str | None:
    """Return what follows "soa:", or None for a source that is a file or a frame."""
    named = isinstance(source, str) and re.fullmatch(r"\s*soa\s*:(.*)", source, re.IGNORECASE | re.DOTALL)
    return named[1].strip() if named else None


@functools.lru_cache(maxsize=64)
def _soa_table(identity: str) -> MortalityTable:
    """Return an SOA table. They are cached, since they never change and parsing them is slow."""
    return read_xtbml(soa_document(identity), f"soa:{int(identity)}")


def _read_age_table(source: Any, format: FileFormat) -> tuple[Ultimate, Select]:
    if isinstance(source, Mapping):
        return _expand_bands(source), {}
    if not is_source(source):
        raise InputError(f'must be an id ("soa:2583"), a file, a frame or {_BANDS}, not {source!r:.60}')
    if (identity := soa_identity(source)) is not None:
        return read_xtbml_scale(soa_document(identity), f"soa:{int(identity)}"), {}
    name = _file_name(source) or "the frame"
    if _is_xtbml(name):
        return read_xtbml_scale(read_text(source), name), {}
    return read_rates(source, name, format, "rate")


def _file_name(source: Source) -> str:
    return PurePath(storage.redact(os.fspath(source))).name if isinstance(source, str | os.PathLike) else ""


def _is_xtbml(name: str) -> bool:
    return name.lower().endswith((".xml", ".xtbml"))


def _expand_bands(given: Mapping[Any, Any]) -> Ultimate:
    """Return a rate for every age, from rates that each hold from their age until the next."""
    starts = {}
    for age, rate in given.items():
        if not (str(age).isdecimal() and int(age) <= OLDEST_AGE) or int(age) in starts:
            raise InputError(f"{age} is not a new whole age from 0 to {OLDEST_AGE}; write {_BANDS}")
        if not isinstance(rate, Real) or isinstance(rate, bool) or not math.isfinite(rate):
            raise InputError(f"the rate at age {age} must be a number, not {rate!r:.60}")
        starts[int(age)] = float(rate)
    if not starts:
        raise InputError("has no rates")
    ages = range(min(starts), max(starts) + 1)
    return {age: starts[max(start for start in starts if start <= age)] for age in ages}
