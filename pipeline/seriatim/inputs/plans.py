"""This module checks each `[plans.NAME]` table against its product's inputs, and builds the basis."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from numbers import Real
from typing import Any

import numpy as np

from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import EPOCH as EPOCH
from seriatim.inputs.basis import Basis, PlanValue, name_key
from seriatim.inputs.basis import Plan as Plan
from seriatim.inputs.basis import fields_in as fields_in
from seriatim.inputs.mortality.loading import PRESCRIBED
from seriatim.inputs.registry import PlanKeys, ProductRegistry
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.tables import is_source, read_table
from seriatim_kernels import Product
from seriatim_kernels.dsl.inputs import Input

_MAY_BE_DECLINED = ("mortality_margin", "improvement")
_PERCENT = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))\s*%")
_DEFINED_UNDER = {"table": " under [mortality_tables]", "age table": " under [age_tables]"}


def resolve_basis(
    valuation: Valuation, registry: ProductRegistry, funds: Collection[str] | None, faults: Faults
) -> Basis:
    """Return the basis, and add its problems to `faults`. `funds` is None if the scenarios did not open."""
    prefix = f"{valuation.file.rpartition('/')[2]}: " if valuation.file else ""
    # Products are found first, since a plan that names none may write the keys of any of them.
    products = {}
    for name, written in valuation.plans.items():
        if written.get("product") is not None:
            with faults.gathering(f"{prefix}plans.{name}.product: "):
                products[name] = registry.find(written["product"])

    own = {name_key("age table", name) for name in valuation.age_tables}
    age_tables = (*valuation.age_tables, *(name for name in PRESCRIBED if name not in own))
    names = {"table": valuation.mortality_tables, "age table": age_tables, "fund": funds}
    parser = _PlanParser(registry, names, valuation.format, faults, prefix)
    plans = [parser.plan(name, written, products.get(name)) for name, written in valuation.plans.items()]

    for table in ("plans", "mortality_tables", "age_tables", "segments"):
        for clash in case_clashes(getattr(valuation, table)):
            faults.note(f"{prefix}{table}: {clash} differ only in case; rename one")
    segments = [
        *valuation.segments,
        *(plan.segment for plan in plans if plan.segment),
        *(product.name for product in registry.products),
    ]
    standards = {name: segment.standard for name, segment in valuation.segments.items() if segment.standard}
    return Basis(
        valuation_date=valuation.valuation_date,
        new_business=valuation.new_business,
        projection_years=valuation.projection_years,
        products=registry.formulas,
        plans=tuple(plans),
        segments=tuple({name.casefold(): name for name in reversed(segments)}.values()),
        tables=tuple(valuation.mortality_tables),
        age_tables=age_tables,
        funds=tuple(funds or ()),
        standards=standards if any("improvement" in plan.features for plan in plans) else None,
    )


def case_clashes(names: Iterable[str]) -> list[str]:
    """Return each set of names that differ only in case, joined for a message."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(name.strip().casefold(), []).append(name)
    return [" and ".join(group) for group in spellings.values() if len(group) > 1]


def is_share(rule: Input) -> bool:
    """Return whether an input is a decimal rate, which users may mistakenly write in percent."""
    return rule.kind in ("number", "age table") and rule.high < 100


def range_of(rule: Input) -> str:
    """Return the words with which a message describes the values that an input may take."""
    kind = "a whole number" if rule.kind == "whole" else "a number"
    as_decimal = " (write 5% as 0.05, and 110% as 1.1)" if is_share(rule) else ""
    return f"{kind} from {rule.low:g} to {rule.high:g}{as_decimal}"


@dataclass(frozen=True)
class _PlanParser:
    registry: ProductRegistry
    names: Mapping[str, Collection[str] | None]
    """These are the tables, age tables and funds that a plan may name."""
    format: FileFormat
    faults: Faults
    prefix: str
    """Each message starts with this name of the valuation file."""

    def plan(self, name: str, written: Mapping[str, Any], product: Product | None) -> Plan:
        """Return the plan with the values that could be read, and report the others."""
        if product is None and "product" in written:
            return Plan(name, None, None, {}, sound=False)
        keys = self.registry.keys(product)
        declined = tuple(key for key in _MAY_BE_DECLINED if key in keys.tables and written.get(key) is False)
        values, problems = self._values(written, keys, skip=("product", "segment", *declined))

        tables = {key: "" for key in keys.tables if isinstance(written.get(key), Mapping)}
        yields = {key: str(value) for key, value in values.items() if keys.inputs[key].kind == "yield"}
        features = dict(sorted((tables | yields).items()))
        if product and not problems:
            problems += [f"{key} is required" for key in self.registry.missing_yields(product, features)]

        given = written.get("segment")
        segment = given.strip() if isinstance(given, str) else None
        if given is not None and not segment:
            problems.append(f"segment: must be a name in quotes, not {given!r}")
        problems += self._unknown_names(values, keys)
        for problem in problems:
            self.faults.note(f"{self.prefix}plans.{name}.{problem}")
        position = self.registry.record(product, features) if product else None
        return Plan(name, position, segment, values, features, not problems, declined)

    def _values(
        self, written: Mapping[str, Any], keys: PlanKeys, skip: Collection[str]
    ) -> tuple[dict[str, PlanValue], list[str]]:
        """Return the plan's value for each input that it writes, and its problems."""
        values, problems = {}, []
        for key, given in _flatten(written, keys.tables):
            if key in skip:
                continue
            if key not in keys.inputs or (key in written and "." in key):
                problems.append(f"{key} is not a key of this product; {_hint(key, written, keys)}")
                continue
            try:
                values[key] = self._value(key, given, keys.inputs[key])
            except InputError as error:
                problems += [f"{key}: {problem}" for problem in error.problems]
        for key, value in values.items():
            other = keys.inputs[key].not_below or ""
            if isinstance(value, float) and isinstance(least := values.get(other), float) and value < least:
                problems.append(
                    f"{key} is {value:g}, but cannot be below {other.rpartition('.')[2]}, {least:g}"
                )
        return values, problems

    def _value(self, key: str, given: Any, rule: Input) -> PlanValue:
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
                return _parse_name(given, rule)
        if isinstance(given, Mapping) and rule.by_policy_year:
            given = self._read_schedule(key.rpartition(".")[2], given)
        return _parse_numbers(given, rule)

    def _read_schedule(self, key: str, given: Mapping[str, Any]) -> list[float]:
        """Return the values by policy year from a file's column, which by default is named like the key."""
        if not is_source(given.get("file")) or set(given) - {"file", "column"}:
            raise InputError('a table in a file is written { file = "rates.csv", column = "name" }')
        column = column_name(given.get("column", key))
        kinds = {"policy_year": Kind.NUMBER, column: Kind.NUMBER}
        table = read_table(
            given["file"], kinds, label=key, required=kinds, faults=self.faults, format=self.format
        ).sort("policy_year", nulls_last=True)
        for year, row in enumerate(table.iter_rows(named=True), 1):
            place = f"{row['_file']}, row {row['_row']}"
            if row["policy_year"] != year:
                raise InputError(
                    f"{place}: policy year {year} was expected; count from 1, with each year once"
                )
            if row[column] is None:
                raise InputError(
                    f"{place}: {column} has no number; fill it in, or end the table before this row"
                )
        return table[column].to_list()

    def _unknown_names(self, values: Mapping[str, PlanValue], keys: PlanKeys) -> Iterator[str]:
        """Yield a problem for each table or fund that does not exist. Templates are checked row by row."""
        for key, value in values.items():
            kind = keys.inputs[key].kind
            if (names := self.names.get(kind)) is None or not isinstance(value, str) or fields_in(value):
                continue
            if name_key(kind, value) not in [name_key(kind, name) for name in names]:
                place = _DEFINED_UNDER.get(kind, "")
                yield f"{key}: there is no {kind} {value}{place}; {suggestion(value, names)}"


def _flatten(written: Mapping[str, Any], tables: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield a plan's keys and values, with `glwb.fee` for the `fee` in the table `glwb`."""
    for key, given in written.items():
        if key in tables and isinstance(given, Mapping):
            yield from ((f"{key}.{inner}", value) for inner, value in given.items())
        else:
            yield key, given


def _hint(unknown: str, written: Mapping[str, Any], keys: PlanKeys) -> str:
    table = unknown.partition(".")[0]
    if table in keys.tables and unknown in written:
        return f"write it as a table, {table} = {{ ... }}"
    return suggestion(unknown, [*keys.inputs, *keys.tables, "product", "segment"])


def _parse_name(given: Any, rule: Input) -> str:
    if not isinstance(given, str):
        raise InputError(f"must be a name in quotes, not {given!r}")
    try:
        is_template = bool(fields_in(given))
    except ValueError as error:
        raise InputError(f"{given}: {error}") from None
    is_choice = given.strip().casefold() in map(str.casefold, rule.choices)
    if rule.kind == "choice" and not (is_choice or is_template):
        raise InputError(f"{given} is not a choice; {suggestion(given, rule.choices)}")
    return given.strip()


def _parse_numbers(given: Any, rule: Input) -> float | tuple[float, ...]:
    """Return one number, or one for each policy year. A rate that looks like a percent needs its sign."""
    percent_from = np.inf if rule.percent_from is None else rule.percent_from
    if isinstance(given, str | Mapping) or not hasattr(given, "__len__"):
        number = _parse_number(given, rule)
        if abs(number) >= percent_from and not isinstance(given, str):
            raise InputError(
                f"{number:g} means {100 * number:g}%, which is unlikely. For {number:g}%, write "
                f'{number / 100:g}; if {100 * number:g}% is meant, write "{100 * number:g}%"'
            )
        return number
    if not rule.by_policy_year:
        # A list of one is the other way to insist on such a rate.
        if len(given) == 1 and abs(number := _parse_number(given[0], rule)) >= percent_from:
            return number
        raise InputError("must be one number, not a list")
    if len(given) == 0:
        raise InputError("the list is empty; give at least the first policy year")
    return tuple(_parse_number(value, rule, f"policy year {year} ") for year, value in enumerate(given, 1))


def _parse_number(given: Any, rule: Input, label: str = "") -> float:
    number = given
    if is_share(rule) and isinstance(given, str) and (percent := _PERCENT.fullmatch(given.strip())):
        number = float(f"{percent[1]}e-2")
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    if not (is_number and rule.low <= number <= rule.high) or (rule.kind == "whole" and number % 1):
        raise InputError(f"{label}must be {range_of(rule)}, not {given!r}")
    return float(number)
