"""Work out from a table's header how its rates by age are laid out, as the settings of an assumption table.

Settings that the user gives are kept. A header that could mean two things is refused with the setting to add.
"""

import re
from collections.abc import Iterable

from seriatim.errors import InputError, listed
from seriatim.inputs.assumptions.labels import is_ultimate, parse_band
from seriatim.inputs.assumptions.reader import TableReference, Unit
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name, near_miss
from seriatim.io.tables import read_header
from seriatim_kernels.ir.rows import FIRST_YEAR

_AGES = ["attained_age", "issue_age"]
KEYS = (*_AGES, "policy_year", "calendar_year")
AGE = "age"  # This key is an age that is not said to be either of the two. It is taken as attained.
DURATION = "duration"  # Unlike a policy year, this may count from 0.

# The patterns match headers in snake case, so q(x) is q_x.
KEY_HEADERS = {
    "attained_age": r"att(ained|d)?_?age|age_attained|ult(imate)?_age|x_\d+",
    "issue_age": r"(iss(ue)?|select|entry)_?age|age_at_(issue|entry|selection)",
    AGE: r"x|(exact_)?ages?(_x|_years|_(last|nearest)(_birthday)?)?|(age_)?a[nl]b",
    "policy_year": r"pol(icy)?_?y(ea)?r",
    DURATION: r"(select_)?dur(ation)?",
    "calendar_year": r"(calendar_)?year",
}
_UNIT_HEADERS: dict[Unit, str] = {
    "per 1000": r"^1_?000_?|_?(per_)?(1_?000|thousand|mille)$",
    "percent": r"_?percent$",
}
_Q_HEADER = r"(q_?[xy]?|death_prob(ability)?|prob(ability)?_of_(death|dying)(_between_ages.*|_q_?x)?)"
_QUALIFIER = r"((fe)?males?|[mf]|unisex|total|\d{4})"
_RATE_HEADERS = {
    "q": r"(mort(ality)?_)?rate|mortality",
    "rate": r"(improvement_)?rate|improvement|scale|(corridor_)?factor|corridor",
}
_NOT_Q = {
    r"n?m_?x|central_.*": "a central death rate, which is higher than the probability of death",
    r"[ld]_?x|survivors": "a number of lives",
    r"month(ly)?": "a monthly rate, and not an annual one",
    r"p_?x": "a probability of survival",
    r"e_?x": "an expectation of life",
}
_HMD_DEATH_RATES = ["year", "age", "female", "male", "total"]
_EXPECTED = ("age", "x", "attained_age", "issue_age", "iss_age", "policy_year", "duration", "q", "qx", "rate")
_CORNER = r"column_1|(?i:age)\s*[\\/].*"  # A grid's corner is blank, or names both of its keys.
_LIKE_POLICY_YEAR = {"policy_year": r"(^|_)dur(ation)?s?(_|$)|^select_(year|period)|^years_since"}


def infer_layout(
    given: TableReference, file: str, name: str, format: FileFormat, is_mortality: bool
) -> TableReference:
    """Return the reference with its keys, headers and unit filled in. `name` is the table's own name."""
    if unknown := [key for key in given.by if key not in KEYS]:
        raise InputError(
            f"a named table cannot be by {unknown[0]}. Give each class a table of its own, as with "
            f'where = {{ {unknown[0]} = "..." }}, and name it in the plan as in "base_{{{unknown[0]}}}"'
        )
    expect = [*given.columns.values(), *given.where, *filter(None, [given.column])]
    format = format.at(given.sheet, given.range)
    header = read_header(given.file, label=file, expect=[*_EXPECTED, *expect], format=format, verbatim=True)
    found = f"Its columns are {listed((each[:40] for each in header), 20)}"
    if is_mortality and not given.unit and list(map(column_name, header)) == _HMD_DEATH_RATES:
        raise InputError(
            f"{file} has the columns of the Human Mortality Database's central death rates, which are not "
            'probabilities; use its life table or, if these are probabilities, write unit = "decimal"'
        )
    columns = _key_columns(file, header, given)
    others = [each for each in header if each not in (*columns.values(), *given.where)]
    across = given.across or (None if given.column else _grid_key(others))
    columns = _settle_ages(columns, given, is_grid=across is not None)
    if across == "calendar_year" and is_mortality:
        raise InputError(f'{file} has a column for each year; choose one, as in column = "{others[-1]}"')
    if not columns.keys() & {AGE, "attained_age", "issue_age"}:
        remedy = 'name its header, as in by = ["attained_age"], columns = { attained_age = "..." }'
        raise InputError(f"{file} has no column age; {remedy}. {found}")
    if across in ("policy_year", DURATION) and AGE in columns:
        raise InputError(
            f"{file}: the rows of this select grid could be by issue age or by attained age. Write "
            'by = ["issue_age", "policy_year"], as most are, or by = ["attained_age", "policy_year"]'
        )
    keys = [*columns, *filter(None, [across])]
    if absent := set(given.by) - {*keys, "issue_age", *["policy_year"] * (DURATION in keys)}:
        remedy = f'name its header, as in columns = {{ {min(absent)} = "..." }}'
        raise InputError(f"{file} has no column {min(absent)}; {remedy}. {found}")

    column = None if across else given.column or _value_column(file, others, name, is_mortality, found)
    if column and is_mortality:
        require_death_rates(file, column)
    for each in others if column and not {"policy_year", DURATION} & set(keys) else ():
        if each != column and near_miss(each, ["policy_year"], synonyms=_LIKE_POLICY_YEAR):
            raise InputError(f"{file}: column {each} is not known; did you mean policy_year? Rename it")
    unit = given.unit or (_unit_of(column) if column else None)
    changes = {"by": tuple(keys), "columns": columns, "across": across, "column": column, "unit": unit}
    return given.model_copy(update=changes)


def require_death_rates(file: str, header: str) -> None:
    if meaning := _other_meaning(header):
        raise InputError(f"{file}: column {header} is {meaning}. Give the probability of death, qx")


def _key_columns(file: str, header: list[str], given: TableReference) -> dict[str, str]:
    """Return the header of each key that is a column."""
    columns = dict(given.columns)
    free = [each for each in header if each not in (*columns.values(), *given.where, given.column)]
    for key, pattern in KEY_HEADERS.items():
        is_settled = key in (*columns, given.across) or (key == AGE and given.columns.keys() & _AGES)
        found = [] if is_settled else list(dict.fromkeys(_matching(pattern, free)))
        if len(found) > 1:
            raise InputError(f"{file}: {key} could be in {' or '.join(found)}; set a range that has only one")
        if found and not (key == DURATION and "policy_year" in columns):
            columns[key] = found[0]
    # In other tables, a column without a header may only number the rows.
    has_corner = _grid_key(header[1:]) or header[1:3] == ["qx", "lx"]
    if has_corner and not columns.keys() & {AGE, "issue_age"} and re.fullmatch(_CORNER, header[0]):
        columns[AGE] = header[0]
    return columns


def _settle_ages(columns: dict[str, str], given: TableReference, is_grid: bool) -> dict[str, str]:
    """Say which kind a plain age is, if the settings or a column of the other kind show it."""
    kinds = _AGES if columns.keys() & _AGES else [key for key in given.by if key in _AGES]
    if AGE in columns and kinds:
        age = columns.pop(AGE)
        columns |= {key: age for key in kinds if key not in columns}
    if "attained_age" in columns and not is_grid:  # Only a grid's row holds rates at several ages.
        columns.pop("issue_age", None)
    return columns


def _grid_key(headers: list[str]) -> str | None:
    """Return the key whose labels these headers are, if they are a grid's."""
    starts = [band.low for band in map(parse_band, headers) if band]
    if not starts or len(starts) + sum(map(is_ultimate, headers)) < 2 or {"q", "rate"} & set(headers):
        return None
    return "calendar_year" if max(starts) >= FIRST_YEAR else DURATION


def _value_column(file: str, headers: list[str], name: str, is_mortality: bool, found: str) -> str:
    """Return the one column that can hold the rates: that of the table's name, or with a usual header."""
    own = "q" if is_mortality else "rate"
    if own in headers:
        return own
    choices = _matching(f"(.+_)?n?{_Q_HEADER}(_.+)?", headers) if is_mortality else []
    usual = _matching(f"({_QUALIFIER}_)?{_Q_HEADER}(_{_QUALIFIER})?", choices)
    if not choices:
        choices = usual = _matching(_RATE_HEADERS[own], headers)
    if len(choices) == len(usual) == 1:
        return usual[0]
    # Male, male_qx and qx_male may each be the column of the table that is named male.
    named = f"({_Q_HEADER}_)?{column_name(name)}s?(_{_Q_HEADER})?"
    if name and len(matches := _matching(named, usual or headers)) == 1:
        return matches[0]
    if any("[x]" in each for each in choices):
        raise InputError(
            f"{file} seems to be a select grid; head its columns of rates 1, 2 and so on, then Ult"
        )
    if choices:
        raise InputError(f'{file} has rates in {listed(choices, 20)}; choose, as in column = "{choices[0]}"')
    for each in headers if is_mortality else ():
        if meaning := _other_meaning(each):
            raise InputError(f"{file} has no column qx, the probability of death: {each} is {meaning}")
    example = f'{{ file = "{file}", column = "{headers[0] if headers else "..."}" }}'
    raise InputError(f"{file} has no column {own}; name the column of rates, as in {example}. {found}")


def _matching(pattern: str, headers: Iterable[str]) -> list[str]:
    """Return the headers that match a pattern, once any unit is taken off."""
    units = "|".join(_UNIT_HEADERS.values())
    return [each for each in headers if re.fullmatch(pattern, re.sub(units, "", column_name(each)))]


def _unit_of(header: str) -> Unit | None:
    return next(
        (unit for unit, pattern in _UNIT_HEADERS.items() if re.search(pattern, column_name(header))), None
    )


def _other_meaning(header: str) -> str | None:
    name = column_name(header)
    return next(
        (meaning for pattern, meaning in _NOT_Q.items() if re.fullmatch(f"(.+_)?({pattern})(_.+)?", name)),
        None,
    )
