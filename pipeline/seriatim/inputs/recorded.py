"""A valuation whose products and tables are a run's stored ones, so that it needs no code and no files."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Self, cast

from pydantic import PrivateAttr

from seriatim.display import Exhibit
from seriatim.errors import InputError
from seriatim.inputs.basis import AGE_TABLES, EPOCH, Basis, Plan, Rates
from seriatim.inputs.plans import ProductRegistry
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.valuation import Valuation
from seriatim_kernels import Product
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.dsl.policy import Group
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.ir.rows import Floats
from seriatim_kernels.products.formula import formula

_FIXED = "A rolled valuation keeps its run's products and their features; value and roll another run instead."
LEFT_OUT = "The roll left out"
"""Each note on what a rolled valuation lacks of its run begins with these words."""
NO_FORMULA_ROWS = f"{LEFT_OUT} the policies that hold formula reserves."


@dataclass(frozen=True, eq=False)
class RecordedRates:
    """A mortality table or an age table, as a run read it."""

    rates: Floats = field(repr=False)


@dataclass(frozen=True)
class RecordedProduct:
    """A plan's product, by its position among the run's formulas."""

    name: str
    position: int


class RecordedValuation(Valuation):
    """A valuation that holds its products as formulas."""

    _basis: Basis = PrivateAttr()
    _notes: tuple[str, ...] = PrivateAttr()

    @classmethod
    def of(cls, basis: Basis, rates: Rates, notes: Iterable[str], **settings: Any) -> Self:
        """Return the valuation that has this basis. The `settings` give the in-force and all else."""
        valuation = cls(
            valuation_date=basis.valuation_date,
            new_business=basis.new_business,
            projection_years=basis.projection_years,
            plans={plan.name: _as_written(plan, basis.products) for plan in basis.plans},
            mortality_tables={name: cast(Any, RecordedRates(rates[name])) for name in basis.tables},
            age_tables={
                name: cast(Any, RecordedRates(rates[AGE_TABLES + name])) for name in basis.age_tables
            },
            **settings,
        )
        valuation._basis, valuation._notes = basis, tuple(dict.fromkeys(notes))
        return valuation

    @property
    def basis(self) -> Basis:
        """The run's basis at this date, which later changes to the settings do not affect."""
        return self._basis

    @property
    def notes(self) -> tuple[str, ...]:
        """These say what the valuation lacks of its run. Its own runs repeat them."""
        return self._notes

    def exhibit(self) -> Exhibit:
        return replace(super().exhibit(), notes=self.notes)

    def replace(self, changes: Mapping[str, Any] | None = None, /, **settings: Any) -> Self:
        copy = super().replace(changes, **settings)
        copy._basis, copy._notes = self._basis, self._notes
        return copy


class _RecordedRegistry(ProductRegistry):
    """A registry of products that have been recorded already, each with one set of features."""

    def __init__(self, formulas: Sequence[Formulas]) -> None:
        super().__init__()
        self.products = [
            Product(name=each.name, standard=each.standard, policy=_declared(each)) for each in formulas
        ]
        recordings = (SimpleNamespace(formulas=each, source="", has_own_events=False) for each in formulas)
        self.recordings = cast(list[Recording], list(recordings))

    def find(self, given: object) -> Product:
        if given is formula:  # A statutory reserve adds it, for the policies that are not modelled.
            return super().find(given)
        if not isinstance(given, RecordedProduct):
            raise InputError(_FIXED)
        return self.products[given.position]

    def record(self, product: Product, features: Mapping[str, str]) -> int | None:
        if product is formula:
            return super().record(product, features)
        position = self.products.index(product)
        if features != self.recordings[position].formulas.features:
            raise InputError(_FIXED)
        return position

    def record_all(self, features_of_plans: Iterable[Mapping[str, str]]) -> None:
        """Do nothing, since the run recorded every product that a row may name."""


def registry_for(valuation: Valuation) -> ProductRegistry:
    if isinstance(valuation, RecordedValuation):
        return _RecordedRegistry(valuation.basis.products)
    return ProductRegistry()


def roll_notes(valuation: Valuation) -> tuple[str, ...]:
    return valuation.notes if isinstance(valuation, RecordedValuation) else ()


def roll_problems(valuation: Valuation, segments: Mapping[str, SegmentBasis]) -> Iterator[str]:
    """Refuse a statutory total that would lack the formula reserves of its run."""
    all_modelled = all(segment.facts.is_modelled for segment in segments.values())
    if valuation.statutory and all_modelled and NO_FORMULA_ROWS in roll_notes(valuation):
        yield (
            "statutory: the roll left out the policies that hold formula reserves, so the total would be "
            "too low. Append them with their reserves at this date, or leave them out of the run with where"
        )


def with_recorded_treaties(valuation: Valuation, basis: Basis) -> Basis:
    """Return the basis, still without the treaties that the run's minimum reserves left out."""
    recorded = valuation.basis.with_minimum_reserve if isinstance(valuation, RecordedValuation) else ()
    return replace(basis, with_minimum_reserve=tuple(sorted({*basis.with_minimum_reserve, *recorded})))


def _declared(formulas: Formulas) -> Any:
    """Return a class that declares the keys which a plan may write for these formulas."""
    lists = {
        key: Input("numbers", "", low=-math.inf)
        for key, value in formulas.features.items()
        if value[:1] == "["
    }
    inputs = formulas.inputs | lists
    tables = {*formulas.left_out, *formulas.features, *(key.rpartition(".")[0] for key in inputs)} - {
        "",
        *inputs,
    }
    return type("Policy", (), inputs | dict.fromkeys(sorted(tables), Group({}, always=False)))


def _as_written(plan: Plan, products: Sequence[Formulas]) -> dict[str, Any]:
    """Return a plan as a valuation writes it."""
    own = products if plan.product is None else [products[plan.product]]
    kinds = {key: rule.kind for product in own for key, rule in product.inputs.items()}
    written: dict[str, Any] = {name: {} for name, value in plan.features.items() if not value}
    written |= dict.fromkeys(plan.declined, False)
    if plan.product is not None:
        written["product"] = RecordedProduct(own[0].name, plan.product)
    if plan.segment:
        written["segment"] = plan.segment
    for key, value in plan.values.items():
        given: Any = value
        match kinds.get(key, "numbers"):
            case "flag":
                given = bool(given)
            case "date":
                given = EPOCH + timedelta(given)
            case "numbers":
                given = json.loads(given)
        table, _, member = key.rpartition(".")
        (written[table] if table else written)[member] = list(given) if isinstance(given, tuple) else given
    return written
