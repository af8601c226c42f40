"""Load mortality tables and other rates by age, from the SOA's library, XTbML files and assumption tables."""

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
from seriatim.inputs.assumptions.reader import TableReference
from seriatim.inputs.mortality.credibility import VBT_2015_MARGINS, PrudentEstimate
from seriatim.inputs.mortality.layouts import infer_layout
from seriatim.inputs.mortality.rates import RateRows
from seriatim.inputs.mortality.soa_export import read_export
from seriatim.inputs.mortality.table import OLDEST_AGE, MortalityTable, Ultimate, to_array, to_calendar_array
from seriatim.inputs.mortality.xtbml import Document, read_xtbml, read_xtbml_scale, soa_document
from seriatim.io import storage
from seriatim.io.files import read_text
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.tables import Source, is_source

_BANDS = "{ 60 = 0.04, 65 = 0.05 }"  # Messages give this example of rates by age.

# Internal Revenue Code 7702(d)(2): the percentage falls evenly between these attained ages.
_CORRIDOR = {40: 250, 45: 215, 50: 185, 55: 150, 60: 130, 65: 120, 70: 115, 75: 105, 90: 105, 95: 100}

# Any plan may name these age tables without declaring them.
BUILT_IN_AGE_TABLES = {
    "irc_7702": dict(enumerate(np.interp(range(96), list(_CORRIDOR), list(_CORRIDOR.values())) / 100)),
    "vm20_industry": VBT_2015_MARGINS,
}


def load_mortality_table(
    source: Source | Mapping[str, Any], format: FileFormat = DETECT, *, name: str = ""
) -> MortalityTable:
    """Load a mortality table, as a valuation does for each of its `mortality_tables`.

    Args:
        source: The id of one of the Society of Actuaries' tables, such as "soa:3265"; an XTbML file, whose
            name ends in .xml or .xtbml; an export from mort.soa.org; a file or frame of rates by age; or
            the settings of one, such as `{"file": "life.csv", "column": "Male", "unit": "per 1000"}`.
            Settings with `company` and `industry` give VM-20's prudent estimate from those two tables.
        format: How to read a file that is ambiguous.
        name: The table's name. Of several columns of rates, it chooses the one that has this header.

    Examples:
        >>> table = seriatim.load_mortality_table("soa:3265")
        >>> table.q(issue_age=45, policy_year=1)
        0.00035
    """
    if isinstance(source, int):
        raise InputError(f'{source} is not a mortality table: for the SOA\'s table, write "soa:{source}"')
    if isinstance(source, Mapping) and source.keys() & {"company", "industry"}:
        settings = PrudentEstimate.parse(source)
        company, industry = (
            load_mortality_table(each, format, name=name) for each in (settings.company, settings.industry)
        )
        scale = (
            None if settings.improvement is None else load_age_table(settings.improvement, format, name=name)
        )
        return settings.table(company, industry, scale)
    if (identity := soa_identity(source)) is not None:
        return copy.deepcopy(_soa_table(identity))
    reference = _as_reference(source, 'an id such as "soa:3265", a file or a frame')
    file = _file_name(reference.file) or "the mortality frame"
    if (document := _xtbml_in(reference, file, format)) is not None:
        return read_xtbml(document, file)
    layout = infer_layout(reference, file, name, format, is_mortality=True)
    return MortalityTable.from_rates(
        file, file, *RateRows(layout, format, is_mortality=True).by_policy_year()
    )


def load_age_table(source: Any, format: FileFormat = DETECT, *, name: str = "") -> NDArray[np.float64]:
    """Return rates other than mortality, by attained age and policy year. The last age's rates carry on.

    A table by calendar year has that as a third axis, from FIRST_YEAR.
    """
    rates = _read_age_table(source, format, name)
    return rates.take(range(OLDEST_AGE + 1), axis=0, mode="clip")


def soa_identity(source: object) -> str | None:
    """Return what follows "soa:", or None for a source that is a file or a frame."""
    named = isinstance(source, str) and re.fullmatch(r"\s*soa\s*:(.*)", source, re.IGNORECASE | re.DOTALL)
    return named[1].strip() if named else None


@functools.lru_cache(maxsize=64)
def _soa_table(identity: str) -> MortalityTable:
    """Return an SOA table. They are cached, since they never change and parsing them is slow."""
    return read_xtbml(soa_document(identity), f"soa:{int(identity)}")


def _read_age_table(source: Any, format: FileFormat, name: str) -> NDArray[np.float64]:
    if isinstance(source, Mapping) and "file" not in source:
        return to_array(_expand_bands(source), {})
    if (identity := soa_identity(source)) is not None:
        return read_xtbml_scale(soa_document(identity), f"soa:{int(identity)}")
    reference = _as_reference(source, f'an id ("soa:2583"), a file, a frame or {_BANDS}')
    file = _file_name(reference.file) or "the frame"
    if (document := _xtbml_in(reference, file, format)) is not None:
        return read_xtbml_scale(document, file)
    layout = infer_layout(reference, file, name, format, is_mortality=False)
    if layout.unit == "per 1000":
        raise InputError(
            f"{file}: rates per 1,000 could be premium rates, which are read as they stand, or shares. "
            'Write unit = "decimal" to take the numbers as they stand, or divide shares by 1,000'
        )
    rows = RateRows(layout, format, is_mortality=False)
    if "calendar_year" in layout.by:
        return to_calendar_array(file, rows.by_calendar_year())
    return to_array(*rows.by_policy_year())


def _as_reference(source: Any, forms: str) -> TableReference:
    if not (is_source(source) or isinstance(source, Mapping)):
        raise InputError(f"must be {forms}, not {source!r:.60}")
    return TableReference.parse(source if isinstance(source, Mapping) else {"file": source})


def _xtbml_in(reference: TableReference, file: str, format: FileFormat) -> Document | None:
    """Return the document in an XTbML file or an export from mort.soa.org, or None for any other table."""
    if file.lower().endswith((".xml", ".xtbml")):
        document: Document | None = read_text(reference.file)
    else:
        document = read_export(reference.file, format.at(reference.sheet, reference.range))
    if document is not None and (unused := reference.model_fields_set - {"file", "sheet", "range"}):
        raise InputError(f"{file} states its own layout; remove {', '.join(sorted(unused))}")
    return document


def _file_name(source: Source) -> str:
    return PurePath(storage.redact(os.fspath(source))).name if isinstance(source, str | os.PathLike) else ""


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
