"""Which of the in-force's columns the model reads, and as what."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import Basis
from seriatim.inputs.catalogue import Catalogue
from seriatim.inputs.inforce.extract import Extract, unchecked_totals
from seriatim.inputs.inforce.unknown_columns import (
    IDENTIFYING,
    TELLING_NAMES,
    telling_columns,
    template_fields,
    unknown_columns,
)
from seriatim.inputs.inforce.where import Condition, columns_named
from seriatim.inputs.plans import column_of
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind, Reader, infer_format
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name, letters
from seriatim.io.parts import Part
from seriatim.io.tables import is_source, open_parts, subset
from seriatim_kernels.ir.graph import Formulas

_KINDS = {"number": Kind.NUMBER, "whole": Kind.NUMBER, "flag": Kind.FLAG, "date": Kind.DATE}
_CODE_TYPES: dict[Kind, type] = {Kind.TEXT: str, Kind.FLAG: bool, Kind.NUMBER: float}


def open_inforce(
    valuation: Valuation, basis: Basis, catalogue: Catalogue, staging: Path, faults: Faults
) -> list[Extract]:
    """An extract for each file. A column that any file has counts as blank in those that lack it.

    If rows name their own products, all that they could name are added to the catalogue.
    """
    if not is_source(valuation.inforce):
        raise InputError(f"inforce must be a file, folder, glob, URL or frame, not {valuation.inforce!r:.60}")
    fields = dict.fromkeys(template_fields(basis), Kind.TEXT)
    declared = (column_of(key) for product in catalogue.products for key in catalogue.keys(product).inputs)
    known = list(dict.fromkeys([*IDENTIFYING, *fields, *declared]))
    mapped = {ours: column_name(theirs) for ours, theirs in valuation.columns.items()}
    kept = [column_name(name) for name in valuation.keep_columns]
    tested = [] if valuation.where is None else columns_named(valuation.where)
    spellings = {letters(name): name for name in [*map(column_name, tested), *known, *kept, *mapped.values()]}
    filtered_on = {name: spellings[letters(name)] for name in tested}
    # Other columns may be personal, so they are never copied.
    parts = open_parts(
        valuation.inforce,
        label="inforce",
        staging=staging,
        expect=spellings.values(),
        format=valuation.format,
        keep=set(spellings.values()),
        keep_like=TELLING_NAMES,
    )

    present = list(dict.fromkeys(name for part in parts for name in part.source_columns))
    own = {name: name for name in known if name not in kept and name not in mapped.values()}
    available = {ours: theirs for ours, theirs in (own | mapped).items() if theirs in present}
    if "product" in available:
        catalogue.admit_all(plan.features for plan in basis.plans if plan.sound)
    kinds = fields | _kinds_of(catalogue.formulas) | IDENTIFYING
    names = {key: available[column_of(key)] for key in kinds if column_of(key) in available}
    read = {column_of(key): kinds[key] for key in names}

    for problem in unknown_columns(parts, basis.products, valuation, basis, catalogue).values():
        faults.note(problem)
    problems = [
        *_map_problems(mapped, known, present),
        *_missing(parts, names, basis, fields),
        *_where_problems(parts, filtered_on, mapped),
        *_code_problems(valuation.codes, read),
        *_kind_problems(valuation.percent_columns, fields, read),
    ]
    if problems:
        raise InputError(*problems)
    codes = {
        available[ours]: {code.strip().lower(): meaning for code, meaning in table.items()}
        for ours, table in valuation.codes.items()
    }
    percents = tuple(available[name] for name in valuation.percent_columns)
    their_kinds = {theirs: kinds[ours] for ours, theirs in names.items()}
    accounted_for = {*names.values(), *kept, *filtered_on.values()}
    condition = None if valuation.where is None else Condition(valuation.where, filtered_on, their_kinds)
    extracts = []
    for whole in parts:
        part, rest = whole, None
        if condition:
            flags = condition.rows_kept(whole, valuation.format, faults)
            part, rest = (
                subset(whole, whole.columns, staging, flags),
                subset(whole, their_kinds, staging, ~flags),
            )
        for problem in telling_columns(part, accounted_for, names, valuation):
            faults.note(problem)
        try:
            reader = _reader(whole, part, their_kinds, valuation.format)
        except InputError as error:
            problems += error.problems
            continue
        extract = Extract(subset(part, accounted_for, staging), reader, names, codes, percents)
        left_out = unchecked_totals(replace(extract, part=rest), basis) if rest else {}
        extracts.append(replace(extract, left_out=left_out))
    if problems:
        raise InputError(*problems)
    if not any(extract.part.rows for extract in extracts):
        raise InputError(f"where: none of the in-force's {sum(part.rows for part in parts):,} rows meets it.")
    return extracts


def _reader(whole: Part, kept: Part, kinds: Mapping[str, Kind], format: FileFormat) -> Reader:
    """Rows that are left out may show how a file writes its dates and numbers, but are never at fault."""
    try:
        return infer_format([whole], kinds, format)[0]
    except InputError:
        if kept is whole:
            raise
        return infer_format([kept], kinds, format)[0]


def _where_problems(
    parts: Sequence[Part], filtered_on: Mapping[str, str], mapped: Mapping[str, str]
) -> Iterator[str]:
    for written, name in filtered_on.items():
        if part := next((part for part in parts if name not in part.columns), None):
            hint = (
                f"use the file's own name, {mapped[name]}"
                if name in mapped
                else suggestion(name, part.source_columns)
            )
            yield f"where: {part.name} has no column {written}; {hint} (text goes in 'single quotes')"


def _kinds_of(products: Sequence[Formulas]) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    for product in products:
        for key, rule in product.inputs.items():
            if rule.kind == "yield":
                continue
            kind = _KINDS.get(rule.kind, Kind.TEXT)
            if key in IDENTIFYING or kinds.setdefault(key, kind) != kind:
                raise InputError(
                    f"Product {product.name} has an input {key}, which means something else already."
                )
    return kinds


def _map_problems(mapped: Mapping[str, str], known: Sequence[str], present: Sequence[str]) -> Iterator[str]:
    for ours, theirs in mapped.items():
        if ours not in known:
            yield (
                f"columns.{ours} is not a name that the model reads; {suggestion(ours, known)} "
                '(write our_name = "Their name")'
            )
        elif theirs not in present:
            yield f"columns.{ours}: the in-force has no column {theirs}; {suggestion(theirs, present)}"


def _missing(
    parts: Sequence[Part], names: Mapping[str, str], basis: Basis, fields: Mapping[str, Kind]
) -> Iterator[str]:
    needed = ["policy_id", *fields, *(["plan"] if len(basis.plans) > 1 else [])]
    for name in needed:
        # A file without ids holds no policies, so it is refused even if the other files have the column.
        searched = parts if name == "policy_id" or name not in names else []
        if part := next((part for part in searched if names.get(name) not in part.columns), None):
            found = ", ".join(column[:40] for column in part.source_columns[:30])
            yield f"{part.name}: has no column {name}; add it, or name it under [columns]. It has {found}"
    for plan in basis.plans:
        if plan.sound and plan.product is None and "product" not in names:
            yield f"plans.{plan.name}.product is required"
    if not any(part.rows for part in parts):
        yield f"{parts[0].name}: the in-force has no rows"


def _code_problems(codes: Mapping[str, Mapping[str, object]], kinds: Mapping[str, Kind]) -> Iterator[str]:
    for name, table in codes.items():
        if name not in kinds:
            yield f"codes.{name} is not a column that the model reads; {suggestion(name, kinds)}"
        elif not all(isinstance(meaning, _CODE_TYPES.get(kinds[name], ())) for meaning in table.values()):
            yield (
                f"codes.{name}: each code must stand for a value of the column's kind, which is {kinds[name]}"
            )
        elif len({code.strip().lower() for code in table}) < len(table):
            yield f"codes.{name}: two codes differ only in case; remove one"


def _kind_problems(
    percents: Sequence[str], fields: Mapping[str, Kind], kinds: Mapping[str, Kind]
) -> Iterator[str]:
    numbers = [name for name, kind in kinds.items() if kind == Kind.NUMBER]
    for name in percents:
        if name not in numbers:
            yield f"percent_columns: the model reads no column of numbers {name}; {suggestion(name, numbers)}"
    for name in fields:
        if kinds.get(name, Kind.TEXT) != Kind.TEXT:
            yield f"column {name} is a product's input, so it cannot be a plan's {{{name}}} too"
