"""This module matches the in-force's headers with the names that the model reads.

A key, such as `glwb.base`, has a column name, `glwb_base`. `[columns]` may map that name to another header.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import Basis, Plan, fields_in
from seriatim.inputs.inforce.where import columns_named
from seriatim.inputs.registry import ProductRegistry
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind
from seriatim.io.headers import column_name, letters
from seriatim.io.parts import Part

IDENTIFYING = {
    "policy_id": Kind.TEXT,
    "plan": Kind.TEXT,
    "product": Kind.TEXT,
    "segment": Kind.TEXT,
    "valuation_date": Kind.DATE,
}
"""These columns are read for every product."""

_INPUT_KINDS = {"number": Kind.NUMBER, "whole": Kind.NUMBER, "flag": Kind.FLAG, "date": Kind.DATE}
_CODE_TYPES: dict[Kind, type] = {Kind.TEXT: str, Kind.FLAG: bool, Kind.NUMBER: float}


class Columns:
    """This class gathers the in-force columns to which a valuation refers.

    Attributes:
        in_templates: The columns from which plans build names, such as `sex` in `vbt_{sex}`.
        known: Every column that the model could read, for any product.
        mapped: The header that `[columns]` gives for a name.
        kept: The headers in `keep_columns`.
        in_where: The header for each name in the `where` condition.
        expected: All of these headers.
    """

    def __init__(self, valuation: Valuation, basis: Basis, registry: ProductRegistry) -> None:
        self._valuation, self._basis, self.registry = valuation, basis, registry
        self.in_templates = template_columns(basis.plans)
        inputs = map(column_of, registry.keys().inputs)
        self.known = list(dict.fromkeys([*IDENTIFYING, *self.in_templates, *inputs]))
        self.mapped = {name: column_name(header) for name, header in valuation.columns.items()}
        self.kept = [column_name(header) for header in valuation.keep_columns]
        tested = [] if valuation.where is None else columns_named(valuation.where)
        every = [*map(column_name, tested), *self.known, *self.kept, *self.mapped.values()]
        spellings = {letters(header): header for header in every}
        self.in_where = {name: spellings[letters(name)] for name in tested}
        self.expected = list(spellings.values())

    def match(self, parts: Sequence[Part]) -> tuple[dict[str, str], dict[str, Kind]]:
        """Return the header for each key that the files have, and the kind of each of those headers.

        If the files have a `product` column, this records every product, since a row may name any of them.
        """
        present = {header for part in parts for header in part.source_columns}
        unmapped = {name: name for name in self.known if name not in [*self.kept, *self.mapped.values()]}
        found = {name: header for name, header in (unmapped | self.mapped).items() if header in present}
        if "product" in found:
            self.registry.record_all(plan.features for plan in self._basis.plans if plan.sound)
        kinds = self._kinds()
        headers = {key: found[column_of(key)] for key in kinds if column_of(key) in found}
        return headers, {header: kinds[key] for key, header in headers.items()}

    def problems(self, parts: Sequence[Part], headers: Mapping[str, str]) -> Iterator[str]:
        """Yield a problem for each missing column, and each setting that does not fit the columns."""
        kinds = {column_of(key): kind for key, kind in self._kinds().items() if key in headers}
        yield from self._unmatched_settings(parts)
        yield from self._missing_columns(parts, headers)
        for name, codes in self._valuation.codes.items():
            if name not in kinds:
                yield f"codes.{name} is not a column that the model reads; {suggestion(name, kinds)}"
            elif not all(isinstance(value, _CODE_TYPES.get(kinds[name], ())) for value in codes.values()):
                yield f"codes.{name}: each code must stand for a value of the column's kind, {kinds[name]}"
            elif len({code.strip().lower() for code in codes}) < len(codes):
                yield f"codes.{name}: two codes differ only in case; remove one"
        numeric = [name for name, kind in kinds.items() if kind == Kind.NUMBER]
        for name in self._valuation.percent_columns:
            if name not in numeric:
                hint = suggestion(name, numeric)
                yield f"percent_columns: the model reads no column of numbers {name}; {hint}"
        for name in self.in_templates:
            if kinds.get(name, Kind.TEXT) != Kind.TEXT:
                yield f"column {name} is a product's input, so it cannot be a plan's {{{name}}} too"

    def _kinds(self) -> dict[str, Kind]:
        """Return the kind of cell that each key of the recorded products is read as."""
        kinds: dict[str, Kind] = {}
        for product in self.registry.formulas:
            for key, rule in product.inputs.items():
                kind = _INPUT_KINDS.get(rule.kind, Kind.TEXT)
                if rule.kind != "yield" and (key in IDENTIFYING or kinds.setdefault(key, kind) != kind):
                    raise InputError(
                        f"Product {product.name} has an input {key}, which means something else already."
                    )
        return dict.fromkeys(self.in_templates, Kind.TEXT) | kinds | IDENTIFYING

    def _unmatched_settings(self, parts: Sequence[Part]) -> Iterator[str]:
        present = {header for part in parts for header in part.source_columns}
        for name, header in self.mapped.items():
            if name not in self.known:
                yield (
                    f"columns.{name} is not a name that the model reads; {suggestion(name, self.known)} "
                    '(write our_name = "Their name")'
                )
            elif header not in present:
                yield f"columns.{name}: the in-force has no column {header}; {suggestion(header, present)}"
        for name, header in self.in_where.items():
            if part := next((part for part in parts if header not in part.columns), None):
                hint = suggestion(header, part.source_columns)
                if header in self.mapped:
                    hint = f"use the file's own name, {self.mapped[header]}"
                yield f"where: {part.name} has no column {name}; {hint} (text goes in 'single quotes')"

    def _missing_columns(self, parts: Sequence[Part], headers: Mapping[str, str]) -> Iterator[str]:
        plans = self._basis.plans
        required = [*self.in_templates, *(["plan"] if len(plans) > 1 else [])]
        # Every file needs ids. Another column need only be in one file, and is blank in the others.
        for name in ["policy_id", *(name for name in required if name not in headers)]:
            if part := next((part for part in parts if headers.get(name) not in part.columns), None):
                found = ", ".join(header[:40] for header in part.source_columns[:30])
                yield f"{part.name}: has no column {name}; add it, or name it under [columns]. It has {found}"
        for plan in plans:
            if plan.sound and plan.product is None and "product" not in headers:
                yield f"plans.{plan.name}.product is required"


def column_of(key: str) -> str:
    """Return the column name for a key, such as `glwb_base` for `glwb.base`."""
    return key.replace(".", "_")


def template_columns(plans: Iterable[Plan]) -> list[str]:
    """Return the columns from which these plans build names."""
    names = dict.fromkeys(value for plan in plans for value in plan.values.values() if isinstance(value, str))
    return list(dict.fromkeys(column for name in names for column in fields_in(name)))
