"""Match the in-force's headers with the names that the model reads."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from seriatim.errors import InputError, suggestion
from seriatim.inputs.assumptions.labels import band_of, parse_band
from seriatim.inputs.basis import Basis, Plan, template_fields
from seriatim.inputs.inforce.policies import ISSUE_YEAR
from seriatim.inputs.inforce.unread import derivations, synonyms_of
from seriatim.inputs.plans import ProductRegistry
from seriatim.inputs.valuation import Valuation, file_settings
from seriatim.io.cells import Kind
from seriatim.io.derived import headers_named, source_names, unknown_names
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.headers import column_name, comparable_name, near_miss
from seriatim.io.parts import Part
from seriatim.io.sql import columns_named
from seriatim_kernels.ir.graph import Formulas

IDENTIFYING = dict.fromkeys(["policy_id", "plan", "product", "segment"], Kind.TEXT)
IDENTIFYING["valuation_date"] = Kind.DATE
COMPRESSION_WEIGHT = "compression_weight"  # An in-force with this column is a sample, and is never filed.
_INPUT_KINDS = {"number": Kind.NUMBER, "whole": Kind.NUMBER, "flag": Kind.FLAG, "date": Kind.DATE}
_PLAN_KINDS = ("yield", "numbers")  # Inputs of these kinds cannot vary by row.
_CODE_TYPES: dict[Kind, type] = {Kind.TEXT: str, Kind.FLAG: bool, Kind.NUMBER: float}


class Columns:
    """The in-force columns that a valuation refers to, or that any of its products could read."""

    def __init__(self, valuation: Valuation, basis: Basis, registry: ProductRegistry) -> None:
        self._valuation, self._basis, self._registry = valuation, basis, registry
        self.in_templates = template_columns(basis.plans)
        given = {*IDENTIFYING, *(column_of(key) for product in basis.products for key in product.inputs)}
        inputs = list(map(column_of, registry.keys().inputs))
        self.kept = [*map(column_name, valuation.keep_columns), COMPRESSION_WEIGHT]
        own = (each.derived or {} for each in valuation.format.files.values())
        derived = {column_name(name) for each in (valuation.derived, *own) for name in each}
        groups = [name for name in self.kept if name in derived and name not in (*given, *inputs)]
        # Beside inputs, a run reads the tables' keys and the derived columns that are kept for grouping.
        keys = [key.column for key in basis.table_keys if key.column not in given]
        self._others = dict.fromkeys([*keys, *groups], Kind.TEXT)
        self.known = list(dict.fromkeys([*IDENTIFYING, *self.in_templates, *self._others, *inputs]))
        self.mapped = {name: column_name(header) for name, header in valuation.columns.items()}
        tested = [] if valuation.where is None else columns_named("where", valuation.where)
        sources = [*source_names(valuation.derived), *headers_named(valuation.format)]
        named = [*map(column_name, tested), *sources]
        every = [*named, *self.known, *self.kept, *self.mapped.values()]
        spellings = {comparable_name(header): header for header in every}
        self.in_where = {name: spellings[comparable_name(name)] for name in tested}
        self.in_expressions = [spellings[comparable_name(name)] for name in named]
        self.expected, self._spellings = list(spellings.values()), spellings
        files = {name: self._under_headers(each) for name, each in valuation.format.files.items()}
        self.format = valuation.format.model_copy(update={"files": files})

    def format_of(self, part: Part) -> FileFormat:
        """Return a file's settings, with each column of `[derived]` that it does not give in its own way."""
        own = self.format.for_file(part.origin or part.name)
        shared = self._under_headers(FileFormat(derived=self._valuation.derived)).derived or {}
        derived = {name: sql for name, sql in shared.items() if name not in (own.columns or ())}
        return own.model_copy(update={"derived": derived | (own.derived or {})})

    def match(self, parts: Sequence[Part]) -> tuple[dict[str, str], dict[str, Kind]]:
        """Return the header for each key that the files have, and the kind of each of those headers."""
        present = {header for part in parts for header in self._headers(part)}
        taken = {*self.kept, *self.mapped.values()}
        unmapped = {name: name for name in self.known if name not in taken or name in self._others}
        found = {name: header for name, header in (unmapped | self.mapped).items() if header in present}
        for key in self._basis.table_keys:
            is_free = key.column in self._others.keys() & found.keys() - set(self.in_templates)
            if key.edges and is_free and not _holds_bands(parts, found[key.column]):
                self._others[key.column] = Kind.NUMBER
        if "product" in found:
            self._registry.record_all(plan.features for plan in self._basis.plans if plan.is_valid)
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

    def misnamed(self, parts: Sequence[Part], products: Sequence[Formulas]) -> Iterator[str]:
        """Yield a problem for each unread column that seems to be an input of one of these products."""
        inputs = {column_of(key): rule for product in products for key, rule in product.inputs.items()}
        read = {*IDENTIFYING, *self.in_templates, *self._others}
        read |= {name for name, rule in inputs.items() if rule.kind not in _PLAN_KINDS}
        registry, in_use = self._registry, {product.name for product in products}
        declared = [registry.keys(product) for product in registry.products if product.name in in_use]
        in_tables = {column_of(key): key for keys in declared for key in keys.inputs if "." in key}
        # A single word such as glwb is a common column in its own right, until a plan writes that table.
        plan_only = {name for keys in declared for name in keys.tables if "_" in name.rstrip("_0123456789")}
        plan_only |= {*(table for product in products for table in product.features), *inputs}

        first_file = {header: part.name for part in reversed(parts) for header in self._headers(part)}
        name_of = {header: name for name, header in self.mapped.items()}
        explained = [*self.kept, *name_of, *self.in_expressions]
        not_derived = read - {name for part in parts for name in self.format_of(part).derived or ()}
        synonyms = {
            name: pattern
            for name, rule in inputs.items()
            if name not in first_file and name not in self.mapped and (pattern := synonyms_of(name, rule))
        }
        left_out = {name: pattern for name in in_tables.keys() - inputs if (pattern := synonyms_of(name))}
        for header, file in first_file.items():
            name = name_of.get(header, header)
            if header in self.kept or name in read:
                continue
            if name in plan_only:
                problem = "cannot vary by row; write it in the plan,"
            elif table := in_tables.get(name, "").partition(".")[0]:
                problem = f"is read only for a plan that writes the table {table}; write {table} = {{ ... }},"
            elif header not in explained and (
                meant := next((key for key in left_out if re.search(left_out[key], name)), None)
            ):
                table = in_tables[meant].partition(".")[0]
                problem = (
                    f"seems to be {in_tables[meant]}, but no plan writes {table} = {{ ... }}. Write that, "
                    f'and {meant} = "{header}" under [columns],'
                )
            elif name not in self.known and (meant := near_miss(header, not_derived, explained, synonyms)):
                problem = f'is not known; did you mean {meant}? Write {meant} = "{header}" under [columns]'
            else:
                continue
            yield (
                f"{file}: column {header} {problem} or, if the model should not read it, "
                f'add it to keep_columns = ["{header}"]'
            )

    def _headers(self, part: Part) -> list[str]:
        return [*part.source_columns, *(self.format_of(part).derived or ())]

    def _under_headers(self, format: FileFormat) -> FileFormat:
        """Make a file's own columns go by the headers that `[columns]` gives the same ones in other files."""

        def renamed(written: Mapping[str, str] | None) -> dict[str, str]:
            named = {self._spellings.get(comparable_name(key), key): x for key, x in (written or {}).items()}
            return {self.mapped.get(name, name): text for name, text in named.items()}

        changes = {"columns": renamed(format.columns) or None, "derived": renamed(format.derived) or None}
        return format.model_copy(update=changes)

    def _kinds(self) -> dict[str, Kind]:
        kinds: dict[str, Kind] = {}
        for product in self._registry.formulas:
            for key, rule in product.inputs.items():
                kind = _INPUT_KINDS.get(rule.kind, Kind.TEXT)
                if rule.kind not in _PLAN_KINDS and (
                    key in IDENTIFYING or kinds.setdefault(key, kind) != kind
                ):
                    raise InputError(
                        f"Product {product.name} has an input {key}, which means something else already."
                    )
        return dict.fromkeys(self.in_templates, Kind.TEXT) | self._others | kinds | IDENTIFYING

    def _unmatched_settings(self, parts: Sequence[Part]) -> Iterator[str]:
        yield from self._unmatched_files(parts)
        present = {header for part in parts for header in self._headers(part)}
        for part in parts:
            own = self.format_of(part)
            yield from unknown_names(FileFormat(columns=own.columns), self.expected)
            read = [*self.known, *self.mapped.values(), *source_names(own.derived)]
            yield from unknown_names(FileFormat(derived=own.derived), read)
        explained = [*self.kept, *self.mapped.values(), *self.in_expressions]
        for name, header in self.mapped.items():
            if name not in self.known:
                yield (
                    f"columns.{name} is not a name that the model reads; {suggestion(name, self.known)} "
                    '(write our_name = "Their name")'
                )
            elif header not in present:
                yield f"columns.{name}: the in-force has no column {header}; {suggestion(header, present)}"
            elif name in map(column_name, self._valuation.derived):
                yield f"{name} is under both [columns] and [derived]; remove one"
            for part in parts:
                if {name, header} & {*self._headers(part)} == {name} != {header} and name not in explained:
                    yield (
                        f"{part.name} has a column {name}, but [columns] reads {header} for that. Write "
                        f'{name} = "{name}" under [format."{part.name}".columns], or list it in keep_columns'
                    )
        for name, header in self.in_where.items():
            if lacking := next((part for part in parts if header not in part.columns), None):
                hint = suggestion(header, lacking.source_columns)
                if header in self.mapped:
                    hint = f"use the file's own name, {self.mapped[header]}"
                yield f"where: {lacking.name} has no column {name}; {hint} (text goes in 'single quotes')"

    def _unmatched_files(self, parts: Sequence[Part]) -> Iterator[str]:
        """Yield a problem for each file's own map that would apply to none, as a misspelt name's would."""
        files = [part.origin or "" for part in parts]
        files += [location for role, location in file_settings(self._valuation) if role.endswith("portfolio")]
        for name, own in self.format.files.items():
            alone = FileFormat(files={name: own})
            if (own.columns or own.derived) and all(alone.for_file(file) == DETECT for file in files):
                yield f'format."{name}" maps columns, but names no file of the in-force or a bond portfolio'

    def _missing_columns(self, parts: Sequence[Part], headers: Mapping[str, str]) -> Iterator[str]:
        plans = self._basis.plans
        others = (name for name in self._others if name != ISSUE_YEAR)
        required = [*self.in_templates, *others, *(["plan"] if len(plans) > 1 else [])]
        # Every file needs ids. Another column need only be in one file, and is blank in the others.
        for name in ["policy_id", *(name for name in required if name not in headers)]:
            if part := next((part for part in parts if headers.get(name) not in self._headers(part)), None):
                found = ", ".join(header[:40] for header in part.source_columns[:30])
                hint = "add it, or name it under [columns] or [derived]"
                yield f"{part.name} has no column {name}; {hint}. It has {found}"
        sources = derivations(parts[0].source_columns, headers.get("issue_date", "issue_date"))
        for name, choices in sources.items():
            rules = [product.inputs[name] for product in self._basis.products if name in product.inputs]
            is_given = name in headers or any(name in plan.values for plan in plans)
            if choices and not is_given and rules and all(rule.default is None for rule in rules):
                written = " or ".join(f'{name} = "{sql}"' for sql, _ in choices)
                yield f"{name} is required. To work it out, write {written} under [derived]. {choices[0][1]}"
        for plan in plans:
            if plan.is_valid and plan.product is None and "product" not in headers:
                yield f"plans.{plan.name}.product is required"


def column_of(key: str) -> str:
    """Return the column name for a key, such as `glwb_base` for `glwb.base`."""
    return key.replace(".", "_")


def _holds_bands(parts: Sequence[Part], header: str) -> bool:
    """Return whether a column holds bands such as 0-39 already, and not the numbers that fall in them."""
    cells = (part.read([header], 0, 1000)[header] for part in parts[:1] if header in part.columns)
    bands = (parse_band(cell) for column in cells for cell in set(column) if isinstance(cell, str))
    return any(band and band != band_of(only=band.low) for band in bands)


def template_columns(plans: Iterable[Plan]) -> list[str]:
    names = dict.fromkeys(value for plan in plans for value in plan.values.values() if isinstance(value, str))
    return list(dict.fromkeys(column for name in names for column in template_fields(name)))
