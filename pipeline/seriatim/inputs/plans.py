"""Plans: which product each is, and the values that it writes for that product's inputs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from numbers import Real
from string import Formatter
from typing import Any

import numpy as np

from seriatim.errors import InputError, suggestion
from seriatim.inputs.faults import Faults
from seriatim.inputs.reading import FileFormat, column_name
from seriatim.inputs.schedules import read_schedule
from seriatim_kernels.interface.inputs import Input

Value = float | str | tuple[float, ...]
"""A number; a word, which may hold {column} fields; or numbers by policy year. A date is its day number."""

EPOCH = date(1970, 1, 1)


@dataclass(frozen=True)
class Plan:
    name: str
    product: int | None
    """Its position among the valuation's products; None if each row names its own."""
    segment: str | None
    values: dict[str, Value]
    sound: bool = True
    """False once a problem has been reported, so that its rows do not repeat it."""


def plan_values(
    written: Mapping[str, Any], inputs: Mapping[str, Input], where: str, format: FileFormat, faults: Faults
) -> tuple[dict[str, Value], bool]:
    """The plan's values by input, and whether all of them were sound."""
    values: dict[str, Value] = {}
    problems = []
    flat = dict(_flattened(written, inputs))
    for key, given in flat.items():
        if key not in inputs:
            known = [*inputs, *_groups(inputs), "product", "segment"]
            mend = "write it as a table" if key in _groups(inputs) else suggestion(key, known)
            problems.append(f"{where}.{key} is not a key of this product; {mend}")
            continue
        try:
            values[key] = _value(key, given, inputs[key], format, faults)
        except InputError as error:
            problems += [f"{where}.{key}: {problem}" for problem in error.problems]
    problems += [f"{where}.{problem}" for problem in _group_problems(flat, values, inputs, written)]
    for problem in problems:
        faults.note(problem)
    return values, not problems


def fields_in(template: str) -> list[str]:
    """The columns that a name such as `vbt_{sex}_{smoker}` is built from."""
    return [column_name(field) for _, field, _, _ in Formatter().parse(template) if field is not None]


def is_share(rule: Input) -> bool:
    return rule.kind == "number" and rule.high < 100


def range_of(rule: Input) -> str:
    kind = "a whole number" if rule.kind == "whole" else "a number"
    as_decimal = " (write 5% as 0.05, and 110% as 1.1)" if is_share(rule) else ""
    return f"{kind} from {rule.low:g} to {rule.high:g}{as_decimal}"


def _groups(inputs: Mapping[str, Input]) -> set[str]:
    return {key.partition(".")[0] for key in inputs if "." in key}


def _flattened(written: Mapping[str, Any], inputs: Mapping[str, Input]) -> Iterator[tuple[str, Any]]:
    for key, given in written.items():
        if key in _groups(inputs) and isinstance(given, Mapping):
            yield from ((f"{key}.{member}", value) for member, value in given.items())
        elif key not in ("product", "segment"):
            yield key, given


def _group_problems(
    flat: Mapping[str, Any],
    values: Mapping[str, Value],
    inputs: Mapping[str, Input],
    written: Mapping[str, Any],
) -> Iterator[str]:
    for key, rule in inputs.items():
        group = key.rpartition(".")[0]
        if group and isinstance(written.get(group), Mapping) and key not in flat:
            yield f"{key} is required, as the table {group} is given whole or not at all"
        value, least = values.get(key), values.get(f"{group}.{rule.not_below}")
        if isinstance(value, float) and isinstance(least, float) and value < least:
            yield f"{key} is {value:g}, but cannot be below {rule.not_below}, {least:g}"


def _value(key: str, given: Any, rule: Input, format: FileFormat, faults: Faults) -> Value:
    match rule.kind:
        case "flag":
            if not isinstance(given, bool | np.bool_):
                raise InputError(f"must be true or false, not {given!r}")
            return float(given)
        case "date":
            if type(given) is not date:
                raise InputError(f"must be a date such as 2020-03-31, without quotes, not {given!r}")
            return float((given - EPOCH).days)
        case "choice" | "table" | "fund":
            return _word(given, rule)
    if isinstance(given, Mapping) and rule.by_policy_year:
        given = read_schedule(key, given, format, faults)
    if isinstance(given, str | Mapping) or not hasattr(given, "__len__"):
        return _number(given, rule)
    if not rule.by_policy_year:
        raise InputError("must be one number, not a list")
    if len(given) == 0:
        raise InputError("the list is empty; give at least the first policy year")
    return tuple(_number(value, rule, f"policy year {year} ") for year, value in enumerate(given, 1))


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
    is_number = isinstance(given, Real) and not isinstance(given, bool)
    if not (
        is_number and rule.low <= given <= rule.high and (rule.kind != "whole" or given == math.floor(given))
    ):
        raise InputError(f"{which}must be {range_of(rule)}, not {given!r}")
    return float(given)
