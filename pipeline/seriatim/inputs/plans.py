"""Find each plan's product, check the plan against its inputs, and build the basis."""

import json
import linecache
import os
import re
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from itertools import starmap
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from seriatim.errors import InputError, suggestion
from seriatim.inputs.assumptions.building import load_assumption
from seriatim.inputs.assumptions.reader import TableReference
from seriatim.inputs.assumptions.table import Assumption
from seriatim.inputs.basis import EPOCH, TABLE_KINDS, Basis, Plan, PlanValue, name_key, template_fields
from seriatim.inputs.extends import extended_plans
from seriatim.inputs.mortality import BUILT_IN_AGE_TABLES
from seriatim.inputs.valuation import Valuation, parse_product_file
from seriatim.io import storage
from seriatim.io.faults import Faults, RejectedRows
from seriatim.io.files import read_text
from seriatim.io.format import FileFormat
from seriatim_kernels import Product, ProductError
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.dsl.policy import groups_of, inputs_of, linked_groups
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.products import BUILT_IN
from seriatim_kernels.products.formula import formula
from seriatim_kernels.products.standard_projection import (
    GIVEN_KEYS,
    policy_with_given_keys,
    record_both_bases,
)

_IN_FORMULAS = ("yield", "numbers")  # A plan's values of these kinds are recorded in its formulas.
_MAY_BE_DECLINED = ("mortality_margin", "improvement")
_PERCENT = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))\s*%")
_UNDER = {"table": " under [mortality_tables]", "age table": " under [age_tables]"}


class PlanKeys(NamedTuple):
    """The keys that a plan may write. An input in a table is named `table.input`."""

    inputs: dict[str, Input]
    tables: set[str]


class ProductRegistry:
    """A registry holds the built-in and the user's products, and records each with each set of features."""

    def __init__(self) -> None:
        self.prescribes = False  # If so, variable annuities gain the standard projection's keys and formulas.
        self.products: list[Product] = list(BUILT_IN.values())
        self.recordings: list[Recording] = []
        self._positions: dict[object, int] = {}
        self._products_in = cache(_products_in)
        self._keys: dict[object, PlanKeys] = {}

    @property
    def formulas(self) -> tuple[Formulas, ...]:
        return tuple(recording.formulas for recording in self.recordings)

    def find(self, given: object) -> Product:
        """Return the product that a plan gives as a built-in name, as `file.py:name` or as an object."""
        if in_file := parse_product_file(given):
            given = self._find_in_file(*in_file)
        named = BUILT_IN | {formula.name: formula}
        product = named.get(given.strip().lower()) if isinstance(given, str) else given
        if not isinstance(product, Product):
            raise InputError(f"{given} is not a product; {suggestion(str(given), named)}")
        if product not in self.products:
            self.products.append(product)
        return product

    def keys(self, product: Product | None = None) -> PlanKeys:
        """Return the keys of a product, or of all products for a plan whose rows name their own."""
        policies = tuple(self._policy(each) for each in ([product] if product else self.products))
        if policies not in self._keys:
            inputs = {key: rule for policy in policies for key, rule in inputs_of(policy).items()}
            tables = {name for policy in policies for name in groups_of(policy)}
            self._keys[policies] = PlanKeys(inputs, tables)
        return self._keys[policies]

    def missing_yields(self, product: Product, features: Mapping[str, str]) -> list[str]:
        """Return the yields that a plan has yet to name. Unlike other inputs, they cannot come as columns."""
        tables = {"", *features, *(name for name, table in groups_of(product.policy).items() if table.always)}
        yields = {key: rule for key, rule in self.keys(product).inputs.items() if rule.kind in _IN_FORMULAS}
        unnamed = [key for key, rule in yields.items() if not features.get(key, rule.default)]
        return [key for key in unnamed if key.rpartition(".")[0] in tables]

    def record(self, product: Product, features: Mapping[str, str]) -> int | None:
        """Return the position of the formulas with these features, or None if they lack a yield."""
        keys = self.keys(product)
        own = {key: value for key, value in features.items() if key in keys.tables or key in keys.inputs}
        variant = (self.products.index(product), *own.items())
        if variant not in self._positions:
            if self.missing_yields(product, own):
                return None
            try:
                self.recordings.append((record_both_bases if self.prescribes else Recording)(product, own))
            except ProductError as error:
                raise InputError(str(error)) from None
            self._positions[variant] = len(self.recordings) - 1
        return self._positions[variant]

    def record_all(self, features_of_plans: Iterable[Mapping[str, str]]) -> None:
        """Record every product with every plan's features, since a row may name any product."""
        by_name = {product.name.casefold(): product for product in self.products}
        for features in map(dict, dict.fromkeys(tuple(each.items()) for each in features_of_plans)):
            for product in by_name.values():
                if self.record(product, features) is None and features:
                    missing = self.missing_yields(product, features)[0]
                    if "." in missing:
                        raise InputError(f"{missing} is required of a plan that writes that table")

    def _policy(self, product: Product) -> type:
        return policy_with_given_keys(product) if self.prescribes else product.policy

    def _find_in_file(self, file: str, name: str) -> Product:
        defined = self._products_in(storage.absolute(file))
        if name in defined:
            return defined[name]
        own = [key for key, product in defined.items() if product not in BUILT_IN.values()]
        problem = f"has no product {name}" if name else "must be followed by a colon and the product's name"
        raise InputError(f"{storage.redact(file)} {problem}; {suggestion(name, own)}")


def resolve_basis(
    valuation: Valuation, registry: ProductRegistry, funds: Collection[str] | None, faults: Faults
) -> Basis:
    """Return the basis, and add its problems to `faults`. `funds` is None if the scenarios did not open."""
    files = " or ".join(file.rpartition("/")[2] for file in valuation.files)
    prefix = f"{files}: " if files else ""
    prescribed = tuple(sorted(name for name, each in valuation.segments.items() if each.standard_projection))
    registry.prescribes = bool(prescribed)
    # Products are found first, since a plan that names none may write the keys of any of them.
    products, extended = {}, extended_plans(valuation.plans, faults, prefix)
    for name, written in extended.items():
        if written.get("product") is not None:
            with faults.collecting(f"{prefix}plans.{name}.product: "):
                products[name] = registry.find(written["product"])

    own = {name_key("age table", name) for name in valuation.age_tables}
    age_tables = (*valuation.age_tables, *(name for name in BUILT_IN_AGE_TABLES if name not in own))
    names = {"table": valuation.mortality_tables, "age table": age_tables, "fund": funds}
    parser = _PlanParser(registry, names, valuation.format, faults, prefix)
    plans = [parser.plan(name, written, products.get(name)) for name, written in extended.items()]
    for plan in plans if valuation.statutory else ():  # Any plan's rows may be carried, under its treaties.
        registry.record(registry.find(formula), plan.features)

    for table in ("plans", "mortality_tables", "age_tables", "segments"):
        for clash in case_clashes(getattr(valuation, table)):
            faults.note(f"{prefix}{table}: {clash} differ only in case; rename one")
    segments = [*valuation.segments, *(plan.segment for plan in plans if plan.segment)]
    segments += [product.name for product in registry.products]
    standards = {name: segment.standard for name, segment in valuation.segments.items() if segment.standard}
    has_improvement = any("improvement" in plan.features for plan in plans)
    filed = sorted(name for name, segment in valuation.segments.items() if segment.reserving_category)
    cedes_risk = any(name.startswith("yrt") for plan in plans for name in plan.features)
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
        standards=standards if valuation.statutory or has_improvement else None,
        operative_dates=_operative_dates(valuation) if valuation.statutory else None,
        with_minimum_reserve=tuple(filed) if cedes_risk else (),
        prescribed_segments=prescribed,
    )


def _operative_dates(valuation: Valuation) -> dict[str, date]:
    """Return the first issue date that each segment models, where its settings decide that."""
    dates = {}
    for name, segment in valuation.segments.items():
        if segment.stochastic_exclusion == "documented" and not (
            segment.reserving_category or segment.hedging
        ):
            dates[name] = date.max  # Under VM-22, an exclusion that needs no test needs no model either.
        elif segment.operative_date:
            dates[name] = segment.operative_date
    return dates


def product_labels(products: Iterable[Formulas]) -> list[str]:
    """Return a distinct label for each product, made of its name and features, and a number if need be."""

    def feature(key: str, value: str) -> str:
        return value if value.isidentifier() else key  # A yield is shown by its name, and a list by its key.

    names = [" + ".join([each.name, *starmap(feature, each.features.items())]) for each in products]
    numbers = [names[: i + 1].count(name) for i, name in enumerate(names)]
    return [name if n == 1 else f"{name} ({n})" for name, n in zip(names, numbers, strict=True)]


def case_clashes(names: Iterable[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(name.strip().casefold(), []).append(name)
    return [" and ".join(group) for group in spellings.values() if len(group) > 1]


def is_share(rule: Input) -> bool:
    """Return whether an input is a decimal rate, which users may mistakenly write in percent."""
    return rule.kind in ("number", "age table") and rule.high < 100


def describe_range(rule: Input) -> str:
    kind = "a whole number" if rule.kind == "whole" else "a number"
    as_decimal = " (write 5% as 0.05, and 110% as 1.1)" if is_share(rule) else ""
    return f"{kind} from {rule.low:g} to {rule.high:g}{as_decimal}"


@dataclass(frozen=True)
class _PlanParser:
    registry: ProductRegistry
    names: Mapping[str, Collection[str] | None]  # A plan may name these tables, age tables and funds.
    format: FileFormat
    faults: Faults
    prefix: str
    loaded: dict[object, PlanValue | InputError] = field(default_factory=dict)

    def plan(self, name: str, written: Mapping[str, Any], product: Product | None) -> Plan:
        if product is None and "product" in written:
            return Plan(name, None, None, {}, is_valid=False)
        keys = self.registry.keys(product)
        declined = tuple(key for key in _MAY_BE_DECLINED if key in keys.tables and written.get(key) is False)
        removed = [key for key in keys.tables if written.get(key) is False]  # It may have been inherited.
        if "glwb" in keys.tables:  # These may stay in a plan while the standard projection is turned off.
            removed += [key for key in GIVEN_KEYS if key not in keys.inputs]
        inputs = {key: written[key] for key in written if key not in ("product", "segment", *removed)}
        values, problems = self._values(inputs, keys)

        tables = {key: "" for key in keys.tables if isinstance(written.get(key), Mapping)}
        yields = {key: str(value) for key, value in values.items() if keys.inputs[key].kind in _IN_FORMULAS}
        features = dict(sorted((tables | yields).items()))
        missing = self.registry.missing_yields(product, features) if product else ()
        problems += [
            f"{key} is required" for key in missing if key not in dict(_flatten(written, keys.tables))
        ]

        if product and values:
            read = inputs_of(product.policy, without=keys.tables - features.keys())
            for key in (key for key in values if "." in key and key not in read):
                needed = " and ".join(sorted(linked_groups(keys.inputs[key]) - {"", *features}))
                problems.append(f"{key} has no effect unless the plan also writes {needed}")

        given = written.get("segment")
        segment = given.strip() if isinstance(given, str) else None
        if given is not None and not segment:
            problems.append(f"segment: must be a name in quotes, not {given!r}")
        self.faults.note(*(f"{self.prefix}plans.{name}.{problem}" for problem in problems))
        position = self.registry.record(product, features) if product else None
        return Plan(name, position, segment, values, features, not problems, declined)

    def _values(self, written: Mapping[str, Any], keys: PlanKeys) -> tuple[dict[str, PlanValue], list[str]]:
        values, problems = {}, []
        for key, given in _flatten(written, keys.tables):
            if key not in keys.inputs or (key in written and "." in key):
                hint = suggestion(key, [*keys.inputs, *keys.tables, "product", "segment", "extends"])
                if key in written and (table := key.partition(".")[0]) in keys.tables:
                    hint = f"write it as a table, {table} = {{ ... }}"
                problems.append(f"{key} is not a key of this product; {hint}")
                continue
            try:
                rule = keys.inputs[key]
                is_table = isinstance(given, Mapping) and rule.kind in ("number", "whole", *TABLE_KINDS)
                values[key] = self._table(key, given, keys.inputs) if is_table else self._value(given, rule)
            except InputError as error:
                problems += [f"{key}: {problem}" for problem in error.problems]
        for key, value in values.items():
            other = keys.inputs[key].not_below or ""
            if isinstance(value, float) and isinstance(least := values.get(other), float) and value < least:
                problems.append(f"{key} is {value:g}, but cannot be below {other.split('.')[-1]}, {least:g}")
        return values, problems

    def _value(self, given: Any, rule: Input) -> PlanValue:
        if isinstance(given, Assumption):  # A run has read and checked it.
            return given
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
            case "numbers":
                return json.dumps(_parse_rows(given, rule))
            case "choice" | "table" | "age table" | "fund":
                return _parse_name(given, rule, self.names.get(rule.kind))
        return _parse_numbers(given, rule)

    def _table(self, key: str, given: Mapping[str, Any], inputs: Mapping[str, Input]) -> PlanValue:
        """Return a table from a file or a frame. It is read once, however many plans give it."""
        reference, rule = TableReference.parse(given), inputs[key]
        file = reference.file if isinstance(reference.file, str | os.PathLike) else id(reference.file)
        identity = key, repr(rule), file, repr(reference.model_dump(exclude={"file"}))
        if identity not in self.loaded:
            allowed = "a probability from 0 to 1" if rule.kind == "table" else describe_range(rule)
            try:
                self.loaded[identity] = load_assumption(key, reference, inputs, self.format, allowed)
            except RejectedRows as error:
                self.faults.merge(error.faults)
                self.loaded[identity] = InputError("its table has the faulty rows that are listed below")
            except InputError as error:
                self.loaded[identity] = error
        if isinstance(table := self.loaded[identity], InputError):
            raise table
        return table


def _flatten(written: Mapping[str, Any], tables: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield a plan's keys and values, with `glwb.fee` for the `fee` in the table `glwb`."""
    for key, given in written.items():
        if key in tables and isinstance(given, Mapping):
            yield from ((f"{key}.{inner}", value) for inner, value in given.items())
        else:
            yield key, given


def _parse_name(given: Any, rule: Input, defined: Collection[str] | None) -> str:
    """Return a choice, or one of the `defined` tables or funds. A template is checked later, row by row."""
    if not isinstance(given, str):
        raise InputError(f"must be a name in quotes, not {given!r}")
    name, kind, known = given.strip(), rule.kind, rule.choices or defined
    try:
        is_template = bool(template_fields(name))
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None
    if is_template or known is None or name_key(kind, name) in [name_key(kind, each) for each in known]:
        return name
    if rule.choices:
        raise InputError(f"{name} is not a choice; {suggestion(name, known)}")
    raise InputError(f"there is no {kind} {name}{_UNDER.get(kind, '')}; {suggestion(name, known)}")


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


def _parse_rows(given: Any, rule: Input) -> list[Any]:
    """Return a list of numbers, or a list of rows of them."""
    if not isinstance(given, list | tuple | np.ndarray) or len(given) == 0:
        raise InputError(f"must be a list of numbers, or a list of rows of them, not {given!r}")
    parse = _parse_rows if isinstance(given[0], list | tuple | np.ndarray) else _parse_number
    return [parse(each, rule) for each in given]


def _parse_number(given: Any, rule: Input, label: str = "") -> float:
    number = given
    if is_share(rule) and isinstance(given, str) and (percent := _PERCENT.fullmatch(given.strip())):
        number = float(f"{percent[1]}e-2")
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    if not (is_number and rule.low <= number <= rule.high) or (rule.kind == "whole" and number % 1):
        raise InputError(f"{label}must be {describe_range(rule)}, not {given!r}")
    return float(number)


def _products_in(location: str) -> dict[str, Product]:
    """Run a user's file and return its products. An import would keep the old code after an edit."""
    source, file = read_text(location), storage.redact(location)
    # Messages and the manifest must quote the text that ran, even if the file changes afterwards.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace: dict[str, object] = {"__name__": "seriatim_product_file", "__file__": file}
    try:
        exec(compile(source, file, "exec", dont_inherit=True), namespace)
    except (Exception, SystemExit) as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == file]
        problem = f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and not lines:
            lines, problem = [error.lineno], error.msg
        line = (lines[-1] if lines else None) or 1
        code = linecache.getline(file, line).strip()
        raise InputError(f"{problem}\n  {file}, line {line}\n    {code}") from None
    return {name: value for name, value in namespace.items() if isinstance(value, Product)}
