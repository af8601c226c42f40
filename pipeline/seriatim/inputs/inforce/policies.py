"""Turn rows of the in-force into policies that are ready to project.

Each row is classified, takes each input from its cell, its plan or the default, and gets its months of cover.
Nothing is raised: what cannot be resolved is left missing, for `rules.py` to report.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache, cached_property, partial
from string import Formatter
from typing import NamedTuple, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs.assumptions.labels import comparable_label
from seriatim.inputs.assumptions.table import Assumption, Key
from seriatim.inputs.basis import EPOCH, TABLE_KINDS, Basis, Plan, Rates, name_key, template_fields
from seriatim.inputs.inforce.categoricals import Categorical, Floats, Mask, fill_nan
from seriatim.inputs.inforce.coverage import coverage, months_begun
from seriatim.io.headers import column_name
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.rows import IN_TABLE
from seriatim_kernels.ir.treaties import yrt_treaties
from seriatim_kernels.reserves.standards import STANDARDS, StandardFacts

CATEGORICAL_KINDS = ("choice", "table", "age table", "fund")
FORMULA = "formula"  # This product and segment take the policies outside principle-based reserving.
FUTURE_YEARS = "improvement.future_years"
ISSUE_YEAR = "issue_year"  # A table may have this key although the in-force has no such column.
_FEW_EDGES = 100  # Up to this many, comparing with each edge of the bands is quicker than a binary search.

Name = str | None
Names = Categorical[Name]


class Classification(NamedTuple):
    """A row belongs to a plan and a product, which are positions in the basis, and to a segment."""

    plan: int
    product: int
    segment: str


class Unclassified(NamedTuple):
    """A row cannot be classified because of its cell in `column` or, if that is None, its invalid plan."""

    plan: int | None
    column: str | None


Classified = Categorical[Classification | Unclassified]


@dataclass(frozen=True)
class Policies:
    """Rows of one product, with every input resolved."""

    basis: Basis
    rates: Rates
    product: int
    formulas: Formulas
    batch: pl.DataFrame  # The batch holds the typed cells of these rows, and perhaps of others.
    positions: NDArray[np.intp]
    classification: Categorical[Classification]
    categoricals: dict[str, Names]  # These inputs are given as names.
    numbers: dict[str, Floats]  # Every input is here, with the results of `coverage`. NaN means missing.
    schedules: Mapping[str, Assumption] = field(default_factory=dict)
    """The engine has worked out these inputs' tables. A row's number is IN_TABLE plus its combination."""

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def segment(self) -> str:
        """The segment that the rows share."""
        return self.classification.values[0].segment

    def where(self, chosen: Mask) -> NDArray[np.intp]:
        """Return the positions of the chosen rows, for `take`."""
        return np.flatnonzero(np.broadcast_to(chosen, len(self)))

    def take(self, rows: NDArray[np.intp]) -> "Policies":
        """Return the rows at these positions, which must be ascending and not empty."""
        if len(rows) == len(self):
            return self
        return replace(
            self,
            positions=self.positions.take(rows),
            classification=self.classification.take(rows),
            categoricals={key: each.take(rows) for key, each in self.categoricals.items()},
            numbers={key: each.take(rows) if each.ndim else each for key, each in self.numbers.items()},
        )

    def with_numbers(self, **numbers: Floats) -> "Policies":
        return replace(self, numbers=self.numbers | numbers)

    @cached_property
    def frame(self) -> pl.DataFrame:
        return self.batch if len(self) == len(self.batch) else self.batch[self.positions]

    @cached_property
    def values(self) -> pl.DataFrame:
        """A frame of `numbers`, `_plan` and `_segment`. Null is missing, and NaN is a table by time."""
        columns = {}
        for key, numbers in self.numbers.items():
            column = pl.Series(np.atleast_1d(numbers), nan_to_null=True)
            if key in self.formulas.inputs and self.formulas.inputs[key].by_policy_year:
                column = column.set(column >= IN_TABLE, math.nan)
            columns[key] = pl.lit(column) if numbers.ndim else pl.lit(column.item(), column.dtype)
        columns |= _plan_and_segment(self.classification)
        return self.frame.with_columns(**columns).select(list(columns))


def policies_by_product(
    cells: pl.DataFrame, basis: Basis, rates: Rates, classified: Classified | None = None
) -> Iterator[Policies]:
    """Yield the rows of each product with their inputs resolved. Unclassified rows are left out."""
    if cells.is_empty():
        return
    classified = classified or classify(cells, basis)
    products = classified.numbers(lambda row: row.product if isinstance(row, Classification) else None)
    for product in sorted({row.product for row in classified.values if isinstance(row, Classification)}):
        positions = np.flatnonzero(products == product) if products.ndim else np.arange(len(cells))
        own_cells = cells if len(positions) == len(cells) else cells[positions]
        own = cast(Categorical[Classification], classified.take(positions))
        formulas = basis.formulas(product)
        categoricals, numbers = _resolve_inputs(own_cells, own, formulas, basis)
        policies = Policies(basis, rates, product, formulas, cells, positions, own, categoricals, numbers)
        _resolve_tables(policies)
        for key, rule in formulas.inputs.items():
            if other := rule.instead_of:
                numbers[other] = np.where(np.isnan(numbers[key]), numbers[other], 0.0)
                numbers[key] = fill_nan(numbers[key], 0.0)
        for name in yrt_treaties(formulas.inputs):  # Only a minimum reserve leaves out a treaty's cash flows.
            is_filed = own.where(lambda row: row.segment in basis.with_minimum_reserve)
            numbers[f"{name}.guaranteed"] = np.where(is_filed, numbers[f"{name}.guaranteed"], 1.0)
        numbers |= coverage(numbers, formulas, basis, rates)
        yield policies


def classify(cells: pl.DataFrame, basis: Basis) -> Classified:
    """Return each row's plan, product and segment. A row's own product or segment wins over its plan's."""
    plans = {plan.name.strip().casefold(): position for position, plan in enumerate(basis.plans)}
    segments = {name.casefold(): name for name in basis.segments}
    columns = set(cells.columns)
    variants: dict[str, list[int]] = {}
    for position, formulas in enumerate(basis.products):
        variants.setdefault(formulas.name.casefold(), []).append(position)

    def product_of(plan: Plan, name: str) -> int | None:
        if not name or (plan.product is not None and name == basis.products[plan.product].name.casefold()):
            return plan.product
        # The named product takes as many of the plan's features as it has.
        features = {position: basis.products[position].features for position in variants.get(name, ())}
        fitting = [position for position in features if features[position].items() <= plan.features.items()]
        return max(reversed(fitting), key=lambda position: len(features[position]), default=None)

    def classify_row(plan_name: Name, product_name: Name, segment: Name) -> Classification | Unclassified:
        position = plans.get((plan_name or "").casefold()) if "plan" in columns else 0
        if position is None:
            return Unclassified(None, "plan")
        plan = basis.plans[position]
        if not plan.is_valid:
            return Unclassified(position, None)
        if (product := product_of(plan, (product_name or "").casefold())) is None:
            return Unclassified(position, "product")
        if "segment" in columns and not (segment or plan.segment):
            return Unclassified(position, "segment")
        segment = segment or plan.segment or basis.products[product].name
        return Classification(position, product, segments.get(segment.casefold(), segment))

    column = partial(Categorical.from_column, cells)
    names = column("plan").zip(column("product")).zip(column("segment"))
    classified = names.map(lambda row: classify_row(*row[0], row[1]))
    if basis.operative_dates is None or cells.is_empty():
        return classified

    def reclassified(row: Classification | Unclassified, is_outside: bool) -> Classification | Unclassified:
        if is_outside and (product := product_of(basis.plans[row.plan or 0], FORMULA)) is not None:
            return Classification(row.plan or 0, product, segments[FORMULA])
        return row

    outside = Categorical.from_codes(_precedes_operative_date(cells, classified, basis), bool)
    return classified.zip(outside).map(lambda pair: reclassified(*pair))


def with_plan_and_segment(cells: pl.DataFrame, basis: Basis) -> pl.DataFrame:
    """Return the cells with each row's plan position in `_plan` and its segment in `_segment`."""
    return cells.with_columns(**_plan_and_segment(classify(cells, basis)))


def is_projected(numbers: Mapping[str, Floats]) -> Mask:
    return (numbers["policy_count"] > 0) & (numbers["_first_month"] < numbers["_stop_month"])


def improvement_limit(row: Classification, basis: Basis) -> int | None:
    """Return the most years of future mortality improvement that the row's standard allows, if it says."""
    return None if basis.standards is None else _standard_of(row, basis).improvement_limit


def blank_means_none(key: str, formulas: Formulas, basis: Basis) -> bool:
    """Return whether a blank takes an input's default, because another product may be why it has a column.

    The default must mean that there is none. A count or a guarantee, such as `gmdb`, never qualifies.
    """
    rule = formulas.inputs[key]
    is_shared = formulas.name == FORMULA or any(
        key in other.inputs for other in basis.products if other.name not in (formulas.name, FORMULA)
    )
    return is_shared and rule.kind == "number" and not rule.role and (rule.default == 0 or rule.adjustment)


def policy_month_of(key: str, numbers: Mapping[str, Floats]) -> Floats:
    """Return the first policy month that starts on or after a date. A blank gives the first one projected."""
    if np.isnan(numbers[key]).all():
        return numbers["_duration"]
    return fill_nan(months_begun(numbers["issue_date"], numbers[key] - 1), numbers["_duration"])


def _standard_of(row: Classification, basis: Basis) -> StandardFacts:
    return STANDARDS[(basis.standards or {}).get(row.segment, basis.products[row.product].standard)]


def _precedes_operative_date(cells: pl.DataFrame, classified: Classified, basis: Basis) -> Mask:
    """Return the rows that were issued before principle-based reserves applied to their segment."""

    def operative_day(row: Classification | Unclassified) -> float | None:
        if isinstance(row, Unclassified) or not (usual := (facts := _standard_of(row, basis)).operative_date):
            return None
        day = (basis.operative_dates or {}).get(row.segment, usual)
        return ((day if day < date.max or facts.excludes_to_formula else usual) - EPOCH).days

    issued = _plan_numbers(classified.map(lambda row: basis.plans[row.plan or 0]), "issue_date")
    if "issue_date" in cells.columns:
        issued = fill_nan(cells["issue_date"].cast(pl.Float64).to_numpy(), issued)
    return np.asarray(issued < classified.numbers(operative_day))


def _plan_and_segment(classified: Classified) -> dict[str, pl.Expr]:
    segments = classified.map(lambda row: row.segment if isinstance(row, Classification) else None)
    plans = classified.map(lambda row: row.plan)
    return {"_plan": plans.column(pl.Int64), "_segment": segments.column(pl.String)}


def _resolve_inputs(
    cells: pl.DataFrame, classified: Categorical[Classification], formulas: Formulas, basis: Basis
) -> tuple[dict[str, Names], dict[str, Floats]]:
    """Return the inputs that are names, and every input as a number.

    An input with a column takes the cell, or else the plan's value. It takes its default only if it
    has no column, or if `blank_means_none`.
    """
    plans = classified.map(lambda row: basis.plans[row.plan])
    columns, column = set(cells.columns), cache(partial(Categorical.from_column, cells))
    names: dict[str, Names] = {}
    numbers: dict[str, Floats] = {}
    for key, rule in formulas.inputs.items():
        if rule.kind in CATEGORICAL_KINDS:
            of_plan = _plan_names(plans, key, column)
            if key in columns:
                names[key] = _coalesce(column(key), of_plan)
            else:
                declared = Categorical.constant(cast(str | None, rule.default))
                names[key] = _coalesce(of_plan, names[rule.same_as] if rule.same_as else declared)
            numbers[key] = _encode(names[key], rule, basis)
        elif rule.kind == "yield":  # The formulas hold the yield's name.
            numbers[key] = np.array(0.0)
        elif key in columns:
            numbers[key] = cells[key].cast(pl.Float64).to_numpy()
            if rule.by_policy_year:  # No cell may pass for a table's number.
                numbers[key] = np.minimum(numbers[key], IN_TABLE - 1)
            if cells[key].has_nulls():
                none = rule.default_number if blank_means_none(key, formulas, basis) else math.nan
                numbers[key] = fill_nan(numbers[key], fill_nan(_plan_numbers(plans, key), none))
        else:
            default = numbers[rule.same_as] if rule.same_as else np.array(rule.default, np.float64)
            if key == FUTURE_YEARS:
                default = fill_nan(classified.numbers(partial(improvement_limit, basis=basis)), default)
            numbers[key] = fill_nan(_plan_numbers(plans, key), default)
    return names, numbers


def _plan_numbers(plans: Categorical[Plan], key: str) -> Floats:
    return plans.numbers(lambda plan: value if isinstance(value := plan.values.get(key), float) else None)


def _resolve_tables(policies: Policies) -> None:
    """Give each row the value in its plan's table or, if that changes over time, its combination's number."""
    basis, numbers, inputs = policies.basis, policies.numbers, policies.formulas.inputs
    plans = policies.classification.map(lambda row: basis.plans[row.plan])
    tabled = {key for plan in plans.values for key in plan.tables}
    keys = {key.column for plan in plans.values for table in plan.tables.values() for key in table.keys}
    # An input that is another's key is resolved first.
    for key in sorted(inputs, key=lambda key: key.replace(".", "_") not in keys) if tabled else ():
        if (leader := inputs[key].same_as) in tabled and key not in policies.batch.columns:
            follows = plans.where(lambda plan: key not in plan.values)  # noqa: B023
            numbers[key] = np.where(follows, numbers[leader], numbers[key])
            tabled.add(key)
        if key in tabled:
            tables, rows = plan_tables(policies, key)
            found = _table_numbers(policies, tables, inputs[key].kind in TABLE_KINDS)
            numbers[key] = found if rows.all() else np.where(rows, found, numbers[key])


def plan_tables(policies: Policies, key: str) -> tuple[Categorical[Assumption | None], Mask]:
    """Return each row's plan's table for an input, and whether the row takes it, as it has no cell."""
    tables = policies.classification.map(lambda row: policies.basis.plans[row.plan].tables.get(key))
    rows = tables.where(bool)
    if key in policies.batch.columns and rows.any():
        rows = rows & policies.frame[key].is_null().to_numpy()
    return tables, rows


def key_cells(policies: Policies, column: str) -> Floats | Names:
    """Return each row's value of a table's key, which is an input, a part of its class, or a column."""
    basis, key = policies.basis, {key.replace(".", "_"): key for key in policies.formulas.inputs}.get(column)
    if column in ("plan", "product", "segment"):
        return policies.classification.map(
            lambda row: {"plan": basis.plans[row.plan].name, "segment": row.segment}.get(
                column, policies.formulas.name
            )
        )
    if key in policies.categoricals:
        return policies.categoricals[key]
    if key:
        numbers = policies.numbers[key]
        return (
            np.where(numbers < IN_TABLE, numbers, np.nan)
            if policies.formulas.inputs[key].by_policy_year
            else numbers
        )
    if column == ISSUE_YEAR and column not in policies.batch.columns:
        years = policies.numbers["issue_date"].astype("datetime64[D]").astype("datetime64[Y]")
        return np.asarray(1970 + (years - np.datetime64(0, "Y")) / np.timedelta64(1, "Y"))
    cells = policies.batch.select(pl.selectors.by_name(column, require_all=False))
    cells = cells[policies.positions] if cells.width and len(policies) < len(cells) else cells
    if cells.width and cells[column].dtype != pl.String:
        return cells[column].cast(pl.Float64).to_numpy()
    return Categorical.from_column(cells, column)


def _table_numbers(policies: Policies, tables: Categorical[Assumption | None], is_by_age: bool) -> Floats:
    def numbers(table: Assumption) -> Floats:
        """Return the number for each of the table's combinations, and then NaN for a row that has none."""
        entries = IN_TABLE + policies.basis.entries[table] + np.arange(len(table.rates))
        return np.append(entries if table.is_by_time or is_by_age else table.rates, np.nan)

    found = tables.numbers(lambda table: float(numbers(table)[0]) if table and not table.keys else None)
    cells = cache(partial(key_cells, policies))
    for table in (table for table in dict.fromkeys(tables.values) if table and table.keys):
        rows = policies.where(tables.where(table.__eq__)) if tables.codes.ndim else None
        combination = np.zeros((), np.intp)
        for key in table.keys:
            combination = combination * key.size + _levels(key, cells(key.column), rows)
        own = np.asarray(numbers(table).take(table.combinations.take(combination)))
        if rows is None:
            return own
        found = found if found.ndim else np.full(len(policies), found)
        found[rows] = own
    return found


def _levels(key: Key, cells: Floats | Names, rows: NDArray[np.intp] | None) -> NDArray[np.intp]:
    """Return the key's level on some rows or on all. Text matches a label, and a number falls in a band."""
    if not isinstance(cells, Categorical):
        cells = cells.take(rows) if rows is not None and cells.ndim else cells
        if len(key.edges) > _FEW_EDGES:
            return np.asarray(np.searchsorted(key.edges, cells, "right"))
        if key.edges:
            return np.asarray(sum((cells >= edge for edge in key.edges), np.int8(0)))
        distinct, codes = np.unique(cells, return_inverse=True)
        cells = Categorical([f"{number:.15g}" for number in distinct], codes.reshape(cells.shape))
    elif rows is not None:
        cells = cells.take(rows)
    levels = [0 if text is None else key.labels.get(comparable_label(text), 0) for text in cells.values]
    return np.asarray(np.take(levels, cells.codes))


def _plan_names(plans: Categorical[Plan], key: str, column: Callable[[str], Names]) -> Names:
    """Return the name that each row's plan writes. A template such as `vbt_{sex}` is filled from the row."""
    templates = plans.map(lambda plan: value if isinstance(value := plan.values.get(key), str) else None)
    fields = list(dict.fromkeys(name for each in templates.values for name in template_fields(each or "")))
    cells: Categorical[tuple[str | None, ...]] = Categorical.constant(())
    for name in fields:
        cells = cells.zip(column(name)).map(lambda pair: (*pair[0], pair[1]))

    def fill(template: str | None, row: tuple[str | None, ...]) -> str | None:
        if not template or not template_fields(template):
            return template
        # A blank is marked, so that it cannot happen to spell another table's name.
        return "".join(
            text if name is None else text + (row[fields.index(column_name(name))] or f"<blank {name}>")
            for text, name, _, _ in Formatter().parse(template)
        )

    return templates.zip(cells).map(lambda pair: fill(*pair))


def _coalesce(first: Names, second: Names) -> Names:
    if None not in first.values:
        return first
    return first.zip(second).map(lambda pair: pair[1] if pair[0] is None else pair[0])


def _encode(names: Names, rule: Input, basis: Basis) -> Floats:
    """Return the number that each choice stands for, or the position of each table or fund in the basis."""
    numbers = rule.choices or {name: float(i) for i, name in enumerate(basis.names(rule.kind))}
    known = {name_key(rule.kind, name): number for name, number in numbers.items()}
    return names.numbers(lambda name: None if name is None else known.get(name_key(rule.kind, name)))
