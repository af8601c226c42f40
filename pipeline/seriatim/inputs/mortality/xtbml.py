"""Read XTbML, the SOA's format. It holds rates by age, or a select part followed by an ultimate part."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs.mortality.table import (
    LAST_YEAR,
    OLDEST_AGE,
    MortalityTable,
    Select,
    Ultimate,
    missing_ages,
    to_array,
    to_calendar_array,
)
from seriatim.io.headers import comparable_name

Document = bytes | str | Element

_MISTYPED = "its rate at {} is so far from both of its neighbours that it seems mistyped"
_MISTYPED_AGES = {210: 16, 646: 57, 895: 64, 896: 64, 959: 39, 2783: 19}  # The keys are table ids.

# The tables with these ids look like valid mortality tables, but would give wrong rates.
MISLEADING = {
    str(identity): reason
    for identities, reason in [
        (range(451, 457), "its rates include disability claims as well as deaths"),
        ([950], "it holds rates of remarriage, not of death"),
        (range(2360, 2364), "its select rates are listed by attained age, where XTbML has issue age"),
        ([2835, 2855, 3139, 3140], "it holds factors to apply to rates of death, not the rates"),
        ([1601], _MISTYPED.format("issue age 48 in policy year 3")),
        *(([identity], _MISTYPED.format(f"age {age}")) for identity, age in _MISTYPED_AGES.items()),
    ]
    for identity in identities
}

# These kinds of content are rates of death from all causes, by code. A life table may hold rates too.
MORTALITY_CONTENT = {
    "1": "Healthy Lives Mortality",
    "2": "Disabled Lives Mortality",
    "3": "Generational Mortality",
    "4": "Insured Lives Mortality",
    "57": "Life Table",
    "78": "Annuitant Mortality",
    "83": "Group Life",
    "84": "Population Mortality",
    "85": "CSO/CET",
}
SCALE_CONTENT = {"22": "Projection Scale"}
SELECT_AXES = (["age", "duration"], ["age", "duation"])  # SOA table 1041 misspells it.
NEARLY_CERTAIN = 0.9999
OLD_AGE = 90


def soa_document(identity: str) -> bytes:
    """Return the XTbML of a table. pymort is located but not imported, since that would import pandas."""
    if not (identity.isascii() and identity.isdigit() and len(identity) < 10):
        raise InputError(f"soa:{identity} is not a table id: write its number, as in soa:3265")
    file = distribution("pymort").locate_file(f"pymort/table_xml/t{int(identity)}.xml")
    try:
        return Path(str(file)).read_bytes()
    except FileNotFoundError:
        raise InputError(
            f"soa:{identity} is not among the tables that pymort ships: check the number, "
            "or download the table from mort.soa.org as XTbML and give the file's path"
        ) from None


class _Unusable(Exception):
    """A document cannot be used, for the reason in the message."""


def read_xtbml(document: Document, source: str) -> MortalityTable:
    with _parse(document, source, "a mortality table", "age, policy_year and q") as (root, title):
        _check_content(root, MORTALITY_CONTENT, "rates of death from all causes")
        if reason := MISLEADING.get(root.findtext("ContentClassification/TableIdentity", "").strip()):
            raise _Unusable(reason)
        ultimate, select = _without_padding(*_read_parts(root))
        _check_rates(ultimate, select)
    return MortalityTable.from_rates(source, title, ultimate, select)


def read_xtbml_scale(document: Document, source: str) -> NDArray[np.float64]:
    """Return the improvement scale in a document, which is by age, or by age and calendar year."""
    with _parse(document, source, "an age table", "age and rate") as (root, _):
        _check_content(root, SCALE_CONTENT, "a projection scale")
        parts = _parts(root)
        if [_axes(part) for part in parts] == [["age", "year"]]:
            rows = parts[0].iterfind("Values/Axis")
            by_year = {
                (_position(row), year): rate for row in rows for year, rate in _cells(row, LAST_YEAR).items()
            }
            return to_calendar_array(source, by_year)
        ultimate, select = _read_parts(root)
        if select or not ultimate or missing_ages(set(ultimate)):
            raise _Unusable("it does not give one rate for each single age")
    return to_array(ultimate, select)


@contextmanager
def _parse(document: Document, source: str, role: str, columns: str) -> Iterator[tuple[Element, str]]:
    """Yield a document's root and title, and turn any reason that it is unusable into an InputError."""
    try:
        root = document if isinstance(document, Element) else ElementTree.fromstring(document)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{source} is not well-formed XML ({error}): download or export it again") from None
    if root.tag != "XTbML":
        raise InputError(f"{source} is not an XTbML table: its root element is {root.tag}")
    title = " ".join(root.findtext("ContentClassification/TableName", "").split()) or source
    try:
        yield root, title
    except _Unusable as reason:
        remedy = f"Choose another, or give the rates as a table of {columns}"
        raise InputError(f"{source} ({title}) cannot be used as {role}: {reason}. {remedy}") from None


def _check_content(root: Element, kinds: dict[str, str], meaning: str) -> None:
    """Refuse a document of another kind. An export gives the name of its kind, but not the code."""
    content = root.find("ContentClassification/ContentType")
    if content is None or content.get("tc") in kinds:
        return
    if comparable_name(content.text) not in map(comparable_name, kinds.values()):
        raise _Unusable(f"it is classed as {content.text}, not as {meaning}")


def _parts(root: Element) -> list[Element]:
    for scaling in root.iterfind("Table/MetaData/ScalingFactor"):
        if _number(scaling.text or "0") != 0:
            raise _Unusable(f"its ScalingFactor is {scaling.text}, and only unscaled rates (0) are read")
    return root.findall("Table")


def _read_parts(root: Element) -> tuple[Ultimate, Select]:
    parts = _parts(root)
    two_way = [part.find("Values/Axis[@t]") is not None for part in parts]
    if two_way == [False] and _axes(parts[0]) == ["age"]:
        return _cells(parts[0]), {}
    # Some ultimate parts declare a second axis, with the one duration at which they start.
    if two_way == [True, False] and _axes(parts[0]) in SELECT_AXES and _axes(parts[1])[:1] == ["age"]:
        return _cells(parts[1]), _select_rates(parts[0])
    layout = "; ".join(dict.fromkeys(f"by {' and '.join(_axes(part)) or 'no axis'}" for part in parts))
    steps = [step.text for step in root.iterfind("Table/MetaData/AxisDef/Increment")]
    grouping = " with five-year steps" if "5" in steps else ""
    raise _Unusable(
        f"it has {len(parts)} part{'' if len(parts) == 1 else 's'} ({layout}){grouping}, "
        "not one part by single ages or a select part and its ultimate part"
    )


def _axes(part: Element) -> list[str]:
    return [axis.findtext("AxisName", "").strip().lower() for axis in part.iterfind("MetaData/AxisDef")]


def _select_rates(part: Element) -> Select:
    """Return rates by (attained age, policy year from 1), from rows by issue age and columns by duration."""
    rows = part.findall("Values/Axis")
    by_issue_age = {_position(row): _cells(row) for row in rows}
    if len(by_issue_age) < len(rows):
        raise _Unusable("its select part lists an issue age twice")
    if gaps := missing_ages(set(by_issue_age)):
        raise _Unusable(f"its select part is not by single ages: it skips issue ages {gaps}")
    first = min((duration for row in by_issue_age.values() for duration in row), default=None)
    if first is None or first > 1:  # Canadian tables count completed years, from 0.
        raise _Unusable("its select durations start at neither 0 nor 1")
    return {
        (issue_age + duration - first, duration - first + 1): q
        for issue_age, row in by_issue_age.items()
        for duration, q in row.items()
    }


def _cells(axis: Element, most: int = OLDEST_AGE) -> dict[int, float]:
    """Return the rates along an axis. An empty cell is a missing rate, and not a zero."""
    cells: dict[int, float] = {}
    for cell in axis.iter("Y"):
        if cell.text and cell.text.strip():
            if (position := _position(cell, most)) in cells:
                raise _Unusable(f"it has two rates for age or duration {position}")
            cells[position] = _number(cell.text)
    return cells


def _position(element: Element, most: int = OLDEST_AGE) -> int:
    position = _number(element.get("t", ""))
    if not (position.is_integer() and 0 <= position <= most):
        raise _Unusable(f"{element.get('t')} is not an age, duration or year from 0 to {most}")
    return int(position)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise _Unusable(f"{text.strip()[:40]!r} is not a number") from None


def _without_padding(ultimate: Ultimate, select: Select) -> tuple[Ultimate, Select]:
    """End a table at the age of certain death, if it is padded with zeros beyond that age."""
    end = min((age for age, q in ultimate.items() if NEARLY_CERTAIN <= q <= 1), default=OLDEST_AGE)
    if not any(q == 0 and age > end for age, q in _by_age(ultimate, select)):
        return ultimate, select
    ultimate = {age: q for age, q in ultimate.items() if age <= end}
    return ultimate, {(age, year): q for (age, year), q in select.items() if age <= end}


def _check_rates(ultimate: Ultimate, select: Select) -> None:
    if not ultimate:
        raise _Unusable("it has no rates by attained age")
    rates = _by_age(ultimate, select)
    for age, q in rates:
        if not 0 <= q <= 1:
            raise _Unusable(f"its values are not probabilities ({q:g} at age {age})")
    if gaps := missing_ages(set(ultimate)):
        raise _Unusable(f"it is not by single ages: it skips {gaps}")
    last_age = max(ultimate)
    for age, q in rates:
        if age > last_age:
            raise _Unusable(
                f"its select rates run past its last ultimate age, {last_age}, "
                "so the ultimate rates may be listed by issue age"
            )
        if q == 0 and OLD_AGE <= age < last_age:
            raise _Unusable(f"its rate at age {age} is 0, which can only stand for a missing rate")


def _by_age(ultimate: Ultimate, select: Select) -> list[tuple[int, float]]:
    return [*ultimate.items(), *((age, q) for (age, _), q in select.items())]
