"""The stored form of a run's inputs: every key of inputs/basis.json, and every column of its tables.

These names are fixed, as those of schema.py are.
"""

import json
from collections.abc import Iterable, Mapping
from datetime import date
from types import SimpleNamespace
from typing import Literal, Self

import numpy as np
import polars as pl
from pydantic import Field

from seriatim.inputs.assumptions.table import Assumption, Key
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.scenarios import Scenarios
from seriatim.runs.schema import Stored, StoredStandard, adapter_for, to_parquet
from seriatim_kernels.ir.rows import FIRST_YEAR

StoredKind = Literal["text", "number", "date", "timestamp", "flag"]


class StoredInput(Stored):
    kind: Literal["number", "whole", "flag", "choice", "date", "table", "age table", "fund", "yield"]
    meaning: str
    default: float | str | None
    low: float
    high: float
    by_policy_year: bool
    choices: dict[str, float]
    optional: bool
    zero_before_issue: bool
    cover: Literal["any", "as long", "for life"]
    needed_with: str | None
    same_as: str | None
    not_below: str | None
    instead_of: str | None
    part_of: str | None
    after_years: str | None
    from_age: str | None
    percent_from: float | None
    adjustment: bool
    role: str | None
    invested_in: str | None
    issue_age: str | None = None
    since: str | None = None
    for_years: str | None = None


class StoredCashFlow(Stored):
    sign: Literal[1, -1]
    timing: Literal["start", "end"]
    role: Literal["gross premium", "death benefit", "survival benefit", "expense"] | None


class StoredCheck(Stored):
    node: int
    message: str


class StoredPhase(Stored):
    state: dict[str, int]
    measures: dict[str, int]
    checks: list[StoredCheck]


class StoredProduct(Stored):
    name: str
    standard: StoredStandard
    features: dict[str, str]
    left_out: tuple[str, ...]
    inputs: dict[str, StoredInput]
    balances: tuple[str, ...]
    cash_flows: dict[str, StoredCashFlow]
    outputs: tuple[str, ...]
    output_roles: dict[str, Literal["hedge target"]] = Field(default_factory=dict)
    nodes: list[tuple[str, tuple[int, ...], str]]
    """Each node is an operation, the positions of its operands, and the name of what it reads."""
    opening: StoredPhase
    monthly: StoredPhase
    maturity: StoredPhase | None
    prescribed: "StoredProduct | None" = None


class StoredAssumption(Stored):
    digest: str  # It finds the table in inputs/assumptions.parquet.


class StoredPlan(Stored):
    name: str
    product: int | None
    segment: str | None
    values: dict[str, float | str | tuple[float, ...] | StoredAssumption]
    features: dict[str, str]
    declined: tuple[str, ...]


class StoredOperand(Stored):
    column: str
    kind: StoredKind
    blank_is_empty: bool
    expects_blanks: bool


class StoredExpression(Stored):
    key: str
    sql: str
    operands: dict[str, StoredOperand]


class StoredDerivedColumn(Stored):
    name: str
    kind: StoredKind | None
    expression: StoredExpression


class StoredInforceFile(Stored):
    name: str
    path: str  # relative to the run folder if the file was converted
    rows: int
    converted: bool
    origin: str | None
    columns: tuple[str, ...]
    source_columns: tuple[str, ...]
    headers: dict[str, str]
    partition: dict[str, str | None]
    needs_arrow: bool
    mask: tuple[tuple[int, str], ...] = ()
    kinds: dict[str, StoredKind]
    decimal: Literal[".", ","]
    date_order: Literal["day-first", "month-first"] | None
    two_digit_years_from: int | None
    dates_from_1904: bool
    names: dict[str, str]
    codes: dict[str, dict[str, str | bool | float]]
    percents: tuple[str, ...]
    left_out: dict[str, float]
    derived: list[StoredDerivedColumn] = Field(default_factory=list)

    @classmethod
    def of(cls, extract: Extract) -> Self:
        fields = vars(extract.part) | vars(extract.reader) | vars(extract)
        return cls.model_validate(SimpleNamespace(**fields))

    def extract_at(self, path: str) -> Extract:
        fields = self.for_engine() | {"path": path, "file": self.name}
        return adapter_for(Extract).validate_python(fields | {"part": fields, "reader": fields})


class StoredBasis(Stored):
    valuation_date: date
    new_business: bool
    projection_years: int | None
    products: list[StoredProduct]
    plans: list[StoredPlan]
    segments: tuple[str, ...]
    standards: dict[str, StoredStandard] | None
    tables: tuple[str, ...]
    age_tables: tuple[str, ...]
    funds: tuple[str, ...]
    treaties: tuple[str, ...] = ()
    operative_dates: dict[str, date] | None = None
    with_minimum_reserve: tuple[str, ...] = ()
    prescribed_segments: tuple[str, ...] = ()
    base_per_draw: float = 0.0

    def with_tables(self, tables: Mapping[str, Assumption]) -> Basis:
        fields = self.for_engine()
        for values in (plan["values"] for plan in fields["plans"]):
            values |= {key: tables[each["digest"]] for key, each in values.items() if isinstance(each, dict)}
        return adapter_for(Basis).validate_python(fields)


class StoredInputs(Stored):
    """The keys of inputs/basis.json."""

    basis: StoredBasis
    inforce: list[StoredInforceFile]
    written_to: str  # where the run was written, so that an in-force that moved with it can be found


def store_rates(rates: Rates) -> bytes:
    """Return a Parquet file with a row for each rate. An ultimate rate has no `policy_year`.

    There is a column `calendar_year` only if a table is by calendar year.
    """
    tables = [pl.DataFrame(schema={"table": str, "age": int, "policy_year": int, "q": float})]
    for name, q in rates.items():
        age, year, column = np.indices(np.atleast_3d(q).shape).reshape(3, -1)
        policy_year = pl.Series(year + 1).scatter(np.flatnonzero(year + 1 == q.shape[1]), None)
        dated = {"calendar_year": FIRST_YEAR + column} if q.ndim == 3 else {}
        cells = {"table": name, "age": age, "policy_year": policy_year, "q": q.ravel()}
        tables.append(pl.DataFrame(cells | dated))
    return to_parquet(pl.concat(tables, how="diagonal"))


def load_rates(table: pl.DataFrame) -> Rates:
    rates = {}
    for (name,), rows in table.group_by("table", maintain_order=True):
        years = rows.get_column("calendar_year", default=pl.Series([None])).drop_nulls().n_unique()
        rates[str(name)] = rows["q"].to_numpy().reshape(rows["age"].n_unique(), -1, *[years] * bool(years))
    return rates


def store_assumptions(tables: Iterable[Assumption]) -> bytes:
    """Return a Parquet file with a row for each table. Its arrays are flattened in C order."""
    rows = [
        {
            "digest": table.digest,
            "source": table.source,
            "keys": json.dumps(
                [[column, labels, list(map(str, edges))] for column, labels, edges in table.keys]
            ),
            "combinations": pl.Series(table.combinations.ravel()).implode(),
            "shape": pl.Series(table.rates.shape).implode(),
            "first_calendar_year": table.first_calendar_year,
            "rates": pl.Series(table.rates.ravel()).implode(),
        }
        for table in tables
    ]
    return to_parquet(pl.concat(map(pl.DataFrame, rows)))


def load_assumptions(stored: pl.DataFrame) -> dict[str, Assumption]:
    tables = {}
    for row in stored.iter_slices(1):
        keys = tuple(
            Key(column, labels, tuple(map(float, edges)))
            for column, labels, edges in json.loads(row["keys"][0])
        )
        rates = row["rates"][0].to_numpy().reshape(row["shape"][0].to_list())
        combinations = row["combinations"][0].to_numpy().reshape([key.size for key in keys])
        tables[row["digest"][0]] = Assumption(
            rates, row["first_calendar_year"][0], keys, combinations, row["source"][0]
        )
    return tables


def store_scenarios(scenarios: Scenarios) -> bytes:
    """Return a Parquet file with a row for each month and scenario. A shorter series ends in nulls."""
    months, count = max(map(len, scenarios.series.values()), default=1), len(scenarios.ids)
    series = [
        pl.Series(name, values.ravel()).extend_constant(None, (months - len(values)) * count)
        for name, values in scenarios.series.items()
    ]
    month = np.repeat(np.arange(months, dtype=np.int16), count)
    keys = pl.DataFrame({"scenario": np.tile(scenarios.ids, months), "month": month})
    return to_parquet(keys.hstack(series))


def load_scenarios(table: pl.DataFrame) -> Scenarios:
    ids = table.filter(month=0)["scenario"].to_numpy()
    series = table.drop("scenario", "month")
    return Scenarios(ids, {each.name: each.drop_nulls().to_numpy().reshape(-1, len(ids)) for each in series})
