"""Plans: which product each is, and the values that it writes for that product's inputs."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from numbers import Real
from string import Formatter
from typing import Any

import numpy as np

from seriatim.errors import InputError, suggestion
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.headers import column_name
from seriatim.io.tables import is_source, read_table
from seriatim_kernels.dsl.inputs import Input


def read_schedule(key: str, settings: Mapping[str, Any], valuation: Valuation, faults: Faults) -> list[float]:
    """The column's values for policy years 1, 2 and so on. The column is named like the key, by default."""
    if not is_source(settings.get("file")) or set(settings) - {"file", "column"}:
        raise InputError('a table in a file is written { file = "rates.csv", column = "name" }')
    column = column_name(settings.get("column", key))
    kinds = {"policy_year": Kind.NUMBER, column: Kind.NUMBER}
    file = settings["file"]
    table = read_table(file, kinds, label=key, required=kinds, faults=faults, format=valuation.format)
    values = []
    for year, row in enumerate(table.sort("policy_year", nulls_last=True).iter_rows(named=True), 1):
        where = f"{row['_file']}, row {row['_row']}"
        if row["policy_year"] != year:
            raise InputError(f"{where}: policy year {year} was expected; count from 1, with each year once")
        if row[column] is None:
            raise InputError(f"{where}: {column} has no number; fill it in, or end the table before this row")
        values.append(row[column])
    return values


Value = float | str | tuple[float, ...]
"""A number; a word, which may hold {column} fields; or numbers by policy year. A date is its day number."""


EPOCH = date(1970, 1, 1)

MAY_BE_DECLINED = ("mortality_margin", "improvement")

_PERCENT = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))\s*%")


@dataclass(frozen=True)
class Plan:
    name: str
    product: int | None
    """Its position among the valuation's products; None if each row names its own."""
    segment: str | None
    values: dict[str, Value]
    features: dict[str, str] = field(default_factory=dict)
    """The tables that it writes and the yields that it names, which decide its product's formulas."""
    sound: bool = True
    """False once a problem has been reported, so that its rows do not repeat it."""
    declined: tuple[str, ...] = ()
    """The tables that it writes as false, to say that it has none rather than that it forgot them."""


@dataclass(frozen=True)
class Keys:
    """What a plan may write."""

    inputs: dict[str, Input]
    tables: frozenset[str]


def plan_values(
    written: Mapping[str, Any], keys: Keys, where: str, valuation: Valuation, faults: Faults
) -> tuple[dict[str, Value], bool]:
    """The plan's values by input, and whether all of them were sound."""
    values: dict[str, Value] = {}
    problems = []
    for key, given in _flattened(written, keys.tables):
        if key in declined_in(written, keys):
            continue
        if key not in keys.inputs or (key in written and "." in key):
            known = [*keys.inputs, *keys.tables, "product", "segment"]
            table = key.partition(".")[0]
            if table in keys.tables and (key == table or key in written):
                hint = f"write it as a table, {table} = {{ ... }}"
            else:
                hint = suggestion(key, known)
            problems.append(f"{where}.{key} is not a key of this product; {hint}")
            continue
        try:
            values[key] = _value(key, given, keys.inputs[key], valuation, faults)
        except InputError as error:
            problems += [f"{where}.{key}: {problem}" for problem in error.problems]
    problems += [f"{where}.{problem}" for problem in _order_problems(values, keys.inputs)]
    for problem in problems:
        faults.note(problem)
    return values, not problems


def features_of(written: Mapping[str, Any], values: Mapping[str, Value], keys: Keys) -> dict[str, str]:
    tables = {key: "" for key, given in written.items() if key in keys.tables and isinstance(given, Mapping)}
    yields = {key: str(value) for key, value in values.items() if keys.inputs[key].kind == "yield"}
    return dict(sorted((tables | yields).items()))


def declined_in(written: Mapping[str, Any], keys: Keys) -> tuple[str, ...]:
    return tuple(key for key in MAY_BE_DECLINED if key in keys.tables and written.get(key) is False)


def column_of(key: str) -> str:
    """The in-force column for an input: `glwb_base` for the `base` of the table `glwb`."""
    return key.replace(".", "_")


def fields_in(template: str) -> list[str]:
    """The columns that a name such as `vbt_{sex}_{smoker}` is built from."""
    return [column_name(field) for _, field, _, _ in Formatter().parse(template) if field is not None]


def is_share(rule: Input) -> bool:
    return rule.kind in ("number", "age table") and rule.high < 100


def range_of(rule: Input) -> str:
    kind = "a whole number" if rule.kind == "whole" else "a number"
    as_decimal = " (write 5% as 0.05, and 110% as 1.1)" if is_share(rule) else ""
    return f"{kind} from {rule.low:g} to {rule.high:g}{as_decimal}"


def _flattened(written: Mapping[str, Any], tables: Collection[str]) -> Iterator[tuple[str, Any]]:
    for key, given in written.items():
        if key in tables and isinstance(given, Mapping):
            yield from ((f"{key}.{member}", value) for member, value in given.items())
        elif key not in ("product", "segment"):
            yield key, given


def _order_problems(values: Mapping[str, Value], inputs: Mapping[str, Input]) -> Iterator[str]:
    for key, value in values.items():
        other = inputs[key].not_below or ""
        if isinstance(value, float) and isinstance(least := values.get(other), float) and value < least:
            yield f"{key} is {value:g}, but cannot be below {other.rpartition('.')[2]}, {least:g}"


def _value(key: str, given: Any, rule: Input, valuation: Valuation, faults: Faults) -> Value:
    match rule.kind:
        case "flag":
            if not isinstance(given, bool | np.bool_):
                raise InputError(f"must be true or false, not {given!r}")
            return float(given)
        case "date":
            if type(given) is not date:
                raise InputError(f"must be a date such as 2020-03-31, without quotes, not {given!r}")
            return float((given - EPOCH).days)
        case "yield":
            if not (isinstance(given, str) and re.fullmatch(r"ust_\d+[my]", given.strip().lower())):
                raise InputError(f'must be a Treasury yield such as "ust_10y", not {given!r}')
            return given.strip().lower()
        case "choice" | "table" | "age table" | "fund":
            return _word(given, rule)
    if isinstance(given, Mapping) and rule.by_policy_year:
        given = read_schedule(key.rpartition(".")[2], given, valuation, faults)
    if isinstance(given, str | Mapping) or not hasattr(given, "__len__"):
        number = _number(given, rule)
        if _reads_as_percent(number, rule) and not isinstance(given, str):
            raise InputError(
                f"{number:g} means {100 * number:g}%, which is unlikely. For {number:g}%, write "
                f'{number / 100:g}; if {100 * number:g}% is meant, write "{100 * number:g}%"'
            )
        return number
    if not rule.by_policy_year:
        if len(given) == 1 and _reads_as_percent(number := _number(given[0], rule), rule):
            return number
        raise InputError("must be one number, not a list")
    if len(given) == 0:
        raise InputError("the list is empty; give at least the first policy year")
    return tuple(_number(value, rule, f"policy year {year} ") for year, value in enumerate(given, 1))


def _reads_as_percent(number: float, rule: Input) -> bool:
    return rule.percent_from is not None and abs(number) >= rule.percent_from


def _word(given: Any, rule: Input) -> str:
    if not isinstance(given, str):
        raise InputError(f"must be a name in quotes, not {given!r}")
    try:
        fields = fields_in(given)
    except ValueError as error:
        raise InputError(f"{given}: {error}") from None
    if (
        rule.kind == "choice"
        and not fields
        and given.strip().casefold() not in map(str.casefold, rule.choices)
    ):
        raise InputError(f"{given} is not a choice; {suggestion(given, rule.choices)}")
    return given.strip()


def _number(given: Any, rule: Input, which: str = "") -> float:
    number = given
    if is_share(rule) and isinstance(given, str) and (percent := _PERCENT.fullmatch(given.strip())):
        number = float(f"{percent[1]}e-2")
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    if not (
        is_number
        and rule.low <= number <= rule.high
        and (rule.kind != "whole" or number == math.floor(number))
    ):
        raise InputError(f"{which}must be {range_of(rule)}, not {given!r}")
    return float(number)
