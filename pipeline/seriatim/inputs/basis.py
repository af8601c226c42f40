"""The basis: all that a projection needs beside its rows and scenarios, resolved into plain data."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError, suggestion
from seriatim.inputs.catalogue import Catalogue
from seriatim.inputs.mortality import load_mortality_table
from seriatim.inputs.mortality.loading import PRESCRIBED, load_age_table
from seriatim.inputs.plans import Plan, declined_in, features_of, fields_in, plan_values
from seriatim.inputs.valuation import Valuation
from seriatim.io.faults import Faults
from seriatim.io.headers import letters
from seriatim.io.tables import is_source
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.dsl.product import Standard
from seriatim_kernels.ir.graph import Formulas


@dataclass(frozen=True)
class Basis:
    valuation_date: date
    new_business: bool
    projection_years: int | None
    products: tuple[Formulas, ...]
    """One for each product and set of features."""
    plans: tuple[Plan, ...]
    segments: tuple[str, ...]
    """Those that are named anywhere but in the in-force."""
    tables: tuple[str, ...]
    age_tables: tuple[str, ...]
    funds: tuple[str, ...]
    standards: dict[str, Standard] | None = None
    """The standard of each segment that names one. It is None if no cash flow depends on a standard."""

    def names(self, kind: str) -> tuple[str, ...]:
        return {"table": self.tables, "age table": self.age_tables, "fund": self.funds}[kind]


Rates = dict[str, NDArray[np.float64]]
"""Each table's rates, by attained age and policy year. An age table's name is prefixed with AGE_TABLES."""

AGE_TABLES = "age_tables."


def resolve_basis(
    valuation: Valuation, catalogue: Catalogue, funds: Collection[str] | None, faults: Faults
) -> Basis:
    """`funds` is None when the scenarios could not be opened."""
    prefix = f"{valuation.file.rpartition('/')[2]}: " if valuation.file else ""
    products = {}
    for name, written in valuation.plans.items():
        if (given := written.get("product")) is not None:
            with faults.gathering(f"{prefix}plans.{name}.product: "):
                products[name] = catalogue.find(given)

    own = {name_key("age table", name) for name in valuation.age_tables}
    age_tables = (*valuation.age_tables, *(name for name in PRESCRIBED if name not in own))
    known = {"table": valuation.mortality_tables, "age table": age_tables, "fund": funds}
    plans = []
    for name, written in valuation.plans.items():
        where, product = f"{prefix}plans.{name}", products.get(name)
        if product is None and "product" in written:
            plans.append(Plan(name, None, None, {}, sound=False))
            continue
        keys = catalogue.keys(product)
        values, sound = plan_values(written, keys, where, valuation, faults)
        segment, features = written.get("segment"), features_of(written, values, keys)
        segment = segment.strip() if isinstance(segment, str) else segment
        plan = Plan(name, None, segment, values, features, declined=declined_in(written, keys))
        problems = list(_unknown_names(plan, keys.inputs, known))
        if product and sound:
            problems += [f"{key} is required" for key in catalogue.missing_yields(product, features)]
        for problem in problems:
            faults.note(f"{where}.{problem}")
        position = catalogue.position(product, features) if product else None
        plans.append(replace(plan, product=position, sound=sound and not problems))

    segments = [
        *valuation.segments,
        *(plan.segment for plan in plans if isinstance(plan.segment, str)),
        *(product.name for product in catalogue.products),
    ]
    named_once: dict[str, Mapping[str, Any]] = {
        "plans": valuation.plans,
        "mortality_tables": valuation.mortality_tables,
        "age_tables": valuation.age_tables,
        "segments": valuation.segments,
    }
    for table, names in named_once.items():
        for twins in same_but_for_case(names):
            faults.note(f"{prefix}{table}: {twins} differ only in case; rename one")
    standards = {name: segment.standard for name, segment in valuation.segments.items() if segment.standard}
    return Basis(
        valuation.valuation_date,
        valuation.new_business,
        valuation.projection_years,
        tuple(catalogue.formulas),
        tuple(plans),
        tuple({name.casefold(): name for name in reversed(segments)}.values()),
        tuple(valuation.mortality_tables),
        age_tables,
        tuple(funds or ()),
        standards if any("improvement" in plan.features for plan in plans) else None,
    )


def load_rates(valuation: Valuation, basis: Basis, faults: Faults) -> Rates:
    """The tables that load. The others are left out, with their problems in `faults`."""
    rates = {}
    names = {name_key("table", name) for name in valuation.mortality_tables}
    to_close = {name_key("table", name): name for name in valuation.close_tables}
    for name in (name for key, name in to_close.items() if key not in names):
        faults.note(
            f"close_tables: there is no table {name} under [mortality_tables]; "
            f"{suggestion(name, valuation.mortality_tables)}"
        )
    for name, source in valuation.mortality_tables.items():
        with faults.gathering(f"mortality_tables.{name}: "):
            if not (is_source(source) or isinstance(source, int)):
                raise InputError(f'must be an id such as "soa:3265", a file or a frame, not {source!r:.60}')
            table = load_mortality_table(source, valuation.format)
            rates[name] = (table.closed() if name_key("table", name) in to_close else table).rates
    for name in basis.age_tables:
        with faults.gathering(f"{AGE_TABLES}{name}: "):
            source = valuation.age_tables[name] if name in valuation.age_tables else PRESCRIBED[name]
            rates[AGE_TABLES + name] = load_age_table(source, valuation.format)
    return rates


def product_labels(products: Iterable[Formulas]) -> list[str]:
    """Names that tell a product from itself with other features, and from a variation that kept its name."""
    names = [
        " + ".join([product.name, *(series or table for table, series in product.features.items())])
        for product in products
    ]
    return [
        f"{name} ({names[:i].count(name) + 1})" if name in names[:i] else name for i, name in enumerate(names)
    ]


def same_but_for_case(names: Iterable[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(name.strip().casefold(), []).append(name)
    return [" and ".join(twins) for twins in spellings.values() if len(twins) > 1]


def name_key(kind: str, name: str) -> str:
    """What names are matched by. A fund is matched like the header of its scenario column."""
    return letters(name) if kind == "fund" else name.strip().casefold()


def _unknown_names(
    plan: Plan, inputs: Mapping[str, Input], known: Mapping[str, Collection[str] | None]
) -> Iterator[str]:
    if plan.segment is not None and not (isinstance(plan.segment, str) and plan.segment):
        yield f"segment: must be a name in quotes, not {plan.segment!r}"
    for key, value in plan.values.items():
        kind = inputs[key].kind
        names = known.get(kind)
        if names is None or not isinstance(value, str) or fields_in(value):
            continue
        if name_key(kind, value) not in [name_key(kind, name) for name in names]:
            home = {"table": " under [mortality_tables]", "age table": " under [age_tables]"}.get(kind, "")
            yield f"{key}: there is no {kind} {value}{home}; {suggestion(value, names)}"
