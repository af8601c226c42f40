"""The basis: all that a projection needs beside its rows and scenarios, resolved into plain data."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError, suggestion
from seriatim.inputs.faults import Faults
from seriatim.inputs.mortality import load_mortality_table
from seriatim.inputs.plans import Plan, fields_in, plan_values
from seriatim.inputs.reading import is_source
from seriatim.inputs.reading.names import letters
from seriatim.inputs.valuation import Valuation
from seriatim_kernels import Product, ProductError
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.formulas.record import record
from seriatim_kernels.interface.inputs import Input
from seriatim_kernels.products import BUILT_IN


@dataclass(frozen=True)
class Basis:
    valuation_date: date
    new_business: bool
    projection_years: int | None
    products: tuple[Formulas, ...]
    plans: tuple[Plan, ...]
    segments: tuple[str, ...]
    """Those that are named anywhere but in the in-force."""
    tables: tuple[str, ...]
    funds: tuple[str, ...]


Rates = dict[str, NDArray[np.float64]]
"""Each mortality table's rates, by attained age and policy year."""


def resolve_basis(
    valuation: Valuation, funds: Collection[str] | None, faults: Faults
) -> tuple[Basis, dict[str, str]]:
    """The basis, and the source of its products. `funds` is None when the scenarios could not be opened."""
    prefix = f"{valuation.file.rpartition('/')[2]}: " if valuation.file else ""
    products: list[Product] = list(BUILT_IN.values())
    positions = {}
    for name, written in valuation.plans.items():
        given = written.get("product")
        product = BUILT_IN.get(given.strip().lower()) if isinstance(given, str) else given
        if isinstance(product, Product):
            products += [] if product in products else [product]
            positions[name] = products.index(product)
        elif given is not None:
            faults.note(
                f"{prefix}plans.{name}.product: {given} is not a product; {suggestion(str(given), BUILT_IN)}"
            )
    try:
        formulas, sources = zip(*map(record, products), strict=True)
    except ProductError as error:
        raise InputError(str(error)) from None

    plans = []
    for name, written in valuation.plans.items():
        where, position = f"{prefix}plans.{name}", positions.get(name)
        candidates = formulas if position is None else [formulas[position]]
        inputs = {key: rule for product in candidates for key, rule in product.inputs.items()}
        values, sound = plan_values(written, inputs, where, valuation.format, faults)
        segment = written.get("segment")
        plan = Plan(name, position, segment.strip() if isinstance(segment, str) else segment, values)
        problems = list(_unknown_names(plan, inputs, {"table": valuation.mortality_tables, "fund": funds}))
        for problem in problems:
            faults.note(f"{where}.{problem}")
        sound &= not problems and (position is not None or "product" not in written)
        plans.append(replace(plan, sound=sound))

    segments = [
        *valuation.segments,
        *(plan.segment for plan in plans if isinstance(plan.segment, str)),
        *(product.name for product in formulas),
    ]
    named_once: dict[str, Mapping[str, Any]] = {
        "plans": valuation.plans,
        "mortality_tables": valuation.mortality_tables,
        "segments": valuation.segments,
    }
    for table, names in named_once.items():
        for twins in same_but_for_case(names):
            faults.note(f"{prefix}{table}: {twins} differ only in case; rename one")
    basis = Basis(
        valuation.valuation_date,
        valuation.new_business,
        valuation.projection_years,
        tuple(formulas),
        tuple(plans),
        tuple({name.casefold(): name for name in reversed(segments)}.values()),
        tuple(valuation.mortality_tables),
        tuple(funds or ()),
    )
    return basis, dict(zip(product_labels(formulas), sources, strict=True))


def load_rates(valuation: Valuation, faults: Faults) -> Rates:
    """The tables that load. The others are left out, with their problems in `faults`."""
    rates = {}
    for name, source in valuation.mortality_tables.items():
        with faults.gathering(f"mortality_tables.{name}: "):
            if not (is_source(source) or isinstance(source, int)):
                raise InputError(f'must be an id such as "soa:3265", a file or a frame, not {source!r:.60}')
            rates[name] = load_mortality_table(source, valuation.format).rates
    return rates


def product_labels(products: Iterable[Formulas]) -> list[str]:
    """Names that tell a built-in product from a user's variation that kept its name."""
    names = [product.name for product in products]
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
            yield f"{key}: there is no {kind} {value}; {suggestion(value, names)}"
