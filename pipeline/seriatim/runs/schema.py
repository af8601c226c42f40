"""The stored form of a run, format 2: its files, every key of its JSON and every column of its inputs.

Users keep runs for years, so these names are fixed, whatever the engine's classes are called. To change
one, raise FORMAT_VERSION and add a step to migration.py. Workers write the checkpoints, so the columns of
those and of the totals are in projection/totals.py.
"""

import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal, Self, TypeVar

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, TypeAdapter

from seriatim.inputs.assumptions.table import Assumption, Key
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import Chunk
from seriatim_kernels.ir.rows import FIRST_YEAR

FORMAT, FORMAT_VERSION = "seriatim-run", 2

MANIFEST, SUMMARY, REJECTS = "manifest.json", "summary.json", "rejects.csv"
RESERVES, CASHFLOWS, TOTALS = "scenario_reserves.parquet", "cashflows.parquet", "totals.parquet"
FILED_TOTALS, POLICY_RESERVES = "filed_totals.parquet", "policy_reserves.parquet"
BASIS, MORTALITY, SCENARIOS = "inputs/basis.json", "inputs/mortality.parquet", "inputs/scenarios.parquet"
DETERMINISTIC_SCENARIOS = "inputs/deterministic_scenarios.parquet"
ASSUMPTIONS = "inputs/assumptions.parquet"
ASSUMPTION_TABLE = "assumption table"  # The manifest lists each one among its inputs, in this role.
INFORCE_COPY = "inputs/inforce_{:06d}.parquet"
CHECKPOINT = re.compile(r"chunks/chunk_\d{6,}\.parquet")

Engine = TypeVar("Engine")
StoredStandard = Literal["vm20", "vm21", "vm22", "formula", "pv", "market_consistent"]
StoredCategory = Literal["term", "ulsg", "other"]
StoredStrategy = Literal["company", "guardrail"]
StoredKind = Literal["text", "number", "date", "timestamp", "flag"]
ControlTotals = dict[str, int | float]
_adapter: Callable[[type[Engine]], TypeAdapter[Engine]] = cache(TypeAdapter)  # type: ignore[assignment]


class Stored(BaseModel):
    """A JSON object in a run folder. `model_validate` converts an engine object to it, and `load` back.

    A field's name is the stored key. If the engine renames it, give the new name as its alias.
    """

    model_config = ConfigDict(extra="forbid", from_attributes=True, validate_by_name=True, defer_build=True)

    def for_engine(self) -> dict[str, Any]:
        """Return the fields under the engine's names."""
        return self.model_dump(by_alias=True)

    def load(self, target: type[Engine]) -> Engine:
        return _adapter(target).validate_python(self.for_engine())


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The keys of manifest.json: what a run was made from, its chunks, and the hash of each file."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION  # as on disk: in memory, every manifest has the current fields
    method_version: int
    identity: str  # a hash that changes with any input, setting or formula
    projection: str  # the part of the identity that every checkpoint depends on
    detail: bool
    policies: int
    scenarios: int
    settings: dict[str, Any]
    segments: dict[str, SegmentBasis]
    inputs: list[dict[str, str]]
    products: dict[str, dict[str, str]]
    environment: dict[str, str]
    control_totals: dict[str, ControlTotals]
    cut_short: dict[str, ControlTotals]  # of the rows whose cover outlasts the projection
    left_out: ControlTotals
    defaults_used: dict[str, dict[str, bool | int | float | str]]
    unread_columns: list[str]
    notes: list[str]
    illustrative: list[str]  # the scenario sets that are not the NAIC's, and an in-force that is compressed
    cells: int = 0
    execution: dict[str, int] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each, once the run has finished
    policy_digest: str = ""
    curve: tuple[tuple[float, float], ...] = ()  # the tenors and yields from which scenarios were generated

    def to_json(self) -> bytes:
        segments = {name: StoredSegment.model_validate(each) for name, each in self.segments.items()}
        chunks = [StoredChunk.model_validate(chunk) for chunk in self.chunks]
        return to_json(vars(self) | {"segments": segments, "chunks": chunks})

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Manifest":
        segments = {name: StoredSegment(**each).for_engine() for name, each in stored["segments"].items()}
        chunks = [StoredChunk(**each).for_engine() for each in stored["chunks"]]
        return _adapter(Manifest).validate_python(stored | {"segments": segments, "chunks": chunks})


class StoredChunk(Stored):
    index: int
    spans: list[tuple[int, int, int]]
    """Each span is the position of an in-force file, the offset of a row in it, and a number of rows."""
    rows: int
    cells: int
    input_hash: str
    output_hash: str | None
    platform: str | None
    scenarios: tuple[int, int] | None = None  # from this position until before that one; None is all


class StoredRung(Stored):
    years: int
    share: float
    spread: float | None
    long_term_spread: float | None
    default_cost: float = 0.0
    spread_related_factor: float = 0.0


class StoredBonds(Stored):
    ladder: list[StoredRung]
    costs: float
    portfolio_value: tuple[float, ...]
    portfolio_income: tuple[float, ...]
    guardrail: list[StoredRung] = []
    sells: bool = False
    portfolio_curve: list[StoredRung] = []
    investment_expense: float | None = None
    portfolio_defaults: tuple[float, ...] = ()


class StoredPosition(Stored):
    instrument: Literal["put", "call", "future"]
    index: str
    units: float
    index_level: float
    dividend_yield: float
    months: int
    strike: float
    market_value: float
    volatility: float


class StoredHedging(Stored):
    held: list[StoredPosition]
    targets: dict[str, str]
    trading_cost: float
    holding_cost: float
    error_factor: float
    held_in_adjusted: Literal["run_off", "cash"]


class StoredSegment(Stored):
    standard: StoredStandard
    starting_assets: float | None
    spread: float
    borrowing_spread: float | None
    months: int
    years: int
    bonds: StoredBonds | None
    other_assets: tuple[str, ...] = ()
    netting_group: str | None = None
    guardrail_spread: float | None = None
    has_loans: bool = False
    pimr: float
    has_npr: bool
    reserving_category: StoredCategory | None
    stochastic_exclusion: Literal["ratio_test", "documented"] | None
    deterministic_exclusion: bool | Literal["net_premium_test"]
    unmodelled_risks: float
    standard_projection: bool = False
    net_premium_reserve: float | None
    due_and_deferred_premium: float | None
    additional_standard_projection_amount: float | None
    gross_net_premium_reserve: float | None
    gross_due_and_deferred_premium: float | None
    gross_additional_standard_projection_amount: float | None
    statutory: bool = False
    hedging: StoredHedging | None = None
    operative_date: date | None = None
    annuity_category: Literal["payout", "accumulation", "combined"] | None = None
    single_scenario: Literal["ratio_test", "documented"] | None = None
    materiality: float | None = None
    improvement_shift: float = 0.01
    month_in_progress: bool = False
    cedes: bool = False


class StoredReserve(Stored):
    """A segment in summary.json has these keys, beside those of its filed figures."""

    model_config = ConfigDict(extra="ignore")

    standard: StoredStandard
    stochastic_reserve: float
    standard_error: float
    starting_assets: float
    separate_account: float
    pimr: float
    strategy: StoredStrategy | None = None
    stand_alone_reserve: float | None = None


class StoredFigures(Stored):
    """A segment's filed figures. The digest covers these keys, in this order."""

    model_config = ConfigDict(extra="ignore")

    stochastic_reserve: float
    net_premium_reserve: float | None = None
    due_and_deferred_premium: float | None = None
    deterministic_reserve: float | None = None
    deterministic_strategy: StoredStrategy | None = None
    adjusted_reserves: dict[str, float] | None = None
    present_value_of_benefits: float | None = None
    exclusion_ratio: float | None = None
    reserving_category: StoredCategory | None = None
    excluded: list[str] | None = None
    minimum_reserve: float | None = None
    prescribed_projection_amount: float | None = None
    standard_projection_buffer: float | None = None
    additional_standard_projection_amount: float | None = None
    aggregate_reserve: float | None = None
    yrt_credit: float | None = None
    future_net_premiums: float | None = None
    future_gross_premiums: float | None = None
    formula_reserve: float | None = None
    statutory_reserve: float | None = None
    governing: str | None = None
    month_in_progress: float | None = None
    shifted_reserves: dict[str, dict[str, float]] | None = None
    single_scenario_ratio: float | None = None
    exclusion_limit: float | None = None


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
    output_roles: dict[str, Literal["hedge target"]] = {}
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
    derived: list[StoredDerivedColumn] = []

    @classmethod
    def of(cls, extract: Extract) -> Self:
        fields = vars(extract.part) | vars(extract.reader) | vars(extract)
        return cls.model_validate(SimpleNamespace(**fields))

    def extract_at(self, path: str) -> Extract:
        fields = self.for_engine() | {"path": path, "file": self.name}
        return _adapter(Extract).validate_python(fields | {"part": fields, "reader": fields})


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
        return _adapter(Basis).validate_python(fields)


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


def to_json(value: object) -> bytes:
    """Return JSON text as a run stores it. Digests are hashes of this text, so its layout is fixed too."""
    text = json.dumps(value, indent=1, default=lambda x: dict(x) if isinstance(x, Stored) else str(x))
    return text.encode() + b"\n"


def to_parquet(table: pl.DataFrame) -> bytes:
    table.write_parquet(stream := io.BytesIO(), compression="lz4")
    return stream.getvalue()


def sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
