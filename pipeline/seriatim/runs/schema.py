"""The stored form of a run, format 2: every key of its JSON files and every column of its kept inputs.

Users keep runs for years, so the names here are fixed, whatever the engine's classes come to be called. Each
model converts from an engine object with `of`, and back with `load`. To change what is stored, raise
FORMAT_VERSION and add a step to migration.py.

Workers write the checkpoints, so their columns, which totals.parquet shares, are in projection/totals.py.
"""

import dataclasses
import hashlib
import io
import json
from dataclasses import dataclass
from datetime import date
from typing import Any, Literal, Self, TypeVar

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, TypeAdapter

from seriatim.inputs.basis import Basis, Plan, Rates
from seriatim.inputs.bonds import Bonds, Reinvestment
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.io.cells import Kind, Reader
from seriatim.io.parts import Part
from seriatim.projection.chunks import Chunk, Span
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.dsl.state import CashFlow
from seriatim_kernels.ir.graph import Check, Formulas, Node, Phase

FORMAT, FORMAT_VERSION = "seriatim-run", 2

Engine = TypeVar("Engine")
StoredStandard = Literal["vm20", "vm21", "vm22", "pv"]
StoredCategory = Literal["term", "ulsg", "other"]
ControlTotals = dict[str, int | float]
"""These are the `rows`, `policies`, `face_amount` and `account_value` of some rows."""


class Stored(BaseModel):
    """A JSON object in a run folder.

    A conversion copies the fields that have the same name on both sides, and spells out the others. A field
    that is renamed in the engine therefore becomes one more keyword in `of` and in `load`. Every field of
    the result must get a value, so a new one in the engine cannot be lost unnoticed.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def copy_of(cls, source: object, /, **others: Any) -> Self:
        return cls(**{key: getattr(source, key) for key in cls.model_fields if key not in others}, **others)

    def copy_as(self, target: type[Engine], /, **others: Any) -> Engine:
        keys = [field.name for field in dataclasses.fields(target)]  # type: ignore[arg-type]
        return target(**{key: getattr(self, key) for key in keys if key not in others}, **others)


# manifest.json


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a run was made from, how it was cut into chunks, and the hash of each file that it wrote.

    The fields are the keys of manifest.json.
    """

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    """This is the version on disk. In memory, a manifest always has the current fields."""
    method_version: int
    """This is the version of the methods by which its reserves follow from its cash flows."""
    identity: str
    """This hash changes with any input, setting or formula."""
    projection: str
    """This is the part of the identity that every checkpoint depends on."""
    detail: bool
    policies: int
    scenarios: int
    cells: int
    settings: dict[str, Any]
    """The keys are those of the valuation file."""
    segments: dict[str, SegmentBasis]
    inputs: list[dict[str, str]]
    """Each input has a `role`, a `location` and a `sha256`."""
    products: dict[str, dict[str, str]]
    """Each product has the `sha256` of its formulas and the `source` of its events."""
    environment: dict[str, str]
    control_totals: dict[str, ControlTotals]
    cut_short: dict[str, ControlTotals]
    """These are the control totals of the rows whose cover outlasts the projection."""
    left_out: ControlTotals
    """These are the control totals of the rows that `where` left out."""
    defaults_used: dict[str, dict[str, bool | int | float | str]]
    unread_columns: list[str]
    notes: list[str]
    illustrative: list[str]
    """This names the scenario sets that are not the NAIC's."""
    execution: dict[str, int]
    chunks: list[Chunk]
    files: dict[str, str]
    """This holds the SHA-256 of each file. It is empty until the run has finished."""
    policy_digest: str
    """This is a hash of the rows of policy_reserves.parquet, in any order, if the run has that file."""

    def to_json(self) -> bytes:
        segments = {name: StoredSegment.of(segment) for name, segment in self.segments.items()}
        return to_json(vars(self) | {"segments": segments, "chunks": list(map(StoredChunk.of, self.chunks))})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        segments = {name: StoredSegment(**each).load() for name, each in stored["segments"].items()}
        chunks = [StoredChunk(**each).load() for each in stored["chunks"]]
        return TypeAdapter(cls).validate_python(stored | {"segments": segments, "chunks": chunks})


class StoredChunk(Stored):
    index: int
    spans: list[tuple[int, int, int]]
    """Each span is the position of an in-force file, the offset of a row in it, and a number of rows."""
    rows: int
    cells: int
    input_hash: str
    output_hash: str | None
    platform: str | None

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        return cls.copy_of(chunk, spans=[(span.part, span.offset, span.rows) for span in chunk.spans])

    def load(self) -> Chunk:
        spans = tuple(Span(part=part, offset=offset, rows=rows) for part, offset, rows in self.spans)
        return self.copy_as(Chunk, spans=spans)


class StoredRung(Stored):
    years: int
    share: float
    spread: float | None
    long_term_spread: float | None


class StoredBonds(Stored):
    ladder: list[StoredRung]
    costs: float
    portfolio_value: tuple[float, ...]
    portfolio_income: tuple[float, ...]

    @classmethod
    def of(cls, bonds: Bonds) -> Self:
        return cls.copy_of(bonds, ladder=[StoredRung.copy_of(rung) for rung in bonds.ladder])

    def load(self) -> Bonds:
        return self.copy_as(Bonds, ladder=tuple(rung.copy_as(Reinvestment) for rung in self.ladder))


class StoredSegment(Stored):
    standard: StoredStandard
    starting_assets: float | None
    spread: float
    borrowing_spread: float | None
    months: int
    years: int
    bonds: StoredBonds | None
    pimr: float
    has_npr: bool
    reserving_category: StoredCategory | None
    stochastic_exclusion: Literal["ratio_test", "documented"] | None
    deterministic_exclusion: bool
    unmodelled_risks: float
    net_premium_reserve: float | None
    due_and_deferred_premium: float | None
    additional_standard_projection_amount: float | None
    gross_net_premium_reserve: float | None
    gross_due_and_deferred_premium: float | None
    gross_additional_standard_projection_amount: float | None

    @classmethod
    def of(cls, segment: SegmentBasis) -> Self:
        return cls.copy_of(segment, bonds=segment.bonds and StoredBonds.of(segment.bonds))

    def load(self) -> SegmentBasis:
        return self.copy_as(SegmentBasis, bonds=self.bonds and self.bonds.load())


# summary.json, in which each segment has the keys of both of these models


class StoredReserve(Stored):
    model_config = ConfigDict(extra="ignore")

    standard: StoredStandard
    stochastic_reserve: float
    standard_error: float
    starting_assets: float
    separate_account: float
    pimr: float


class StoredFigures(Stored):
    """A segment's filed figures. The digest covers these keys, in this order."""

    model_config = ConfigDict(extra="ignore")

    stochastic_reserve: float
    net_premium_reserve: float | None = None
    due_and_deferred_premium: float | None = None
    deterministic_reserve: float | None = None
    adjusted_reserves: dict[str, float] | None = None
    present_value_of_benefits: float | None = None
    exclusion_ratio: float | None = None
    reserving_category: StoredCategory | None = None
    excluded: list[str] | None = None
    minimum_reserve: float | None = None
    aggregate_reserve: float | None = None


# inputs/basis.json

StoredInputRole = Literal[
    "lapse rate",
    "benefit base",
    "lifetime income",
    "secondary guarantee",
    "current premium rates",
    "guaranteed premium rates",
    "level period",
    "shock lapse",
    "keep post-level profit",
    "post-level interest",
]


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
    role: StoredInputRole | None
    invested_in: str | None


class StoredCashFlow(Stored):
    sign: Literal[1, -1]
    timing: Literal["start", "end"]
    role: Literal["gross premium", "death benefit", "survival benefit", "expense"] | None


class StoredPhase(Stored):
    """The opening, a month or the maturity. Each number is the position of a node."""

    state: dict[str, int]
    measures: dict[str, int]
    checks: list[tuple[int, str]]
    """Each check is a node that must be 0, and the message to give where it is not."""

    @classmethod
    def of(cls, phase: Phase) -> Self:
        return cls.copy_of(phase, checks=[(check.step, check.message) for check in phase.checks])

    def load(self) -> Phase:
        return self.copy_as(Phase, checks=tuple(Check(node, message) for node, message in self.checks))


class StoredProduct(Stored):
    name: str
    standard: StoredStandard
    features: dict[str, str]
    left_out: tuple[str, ...]
    inputs: dict[str, StoredInput]
    balances: tuple[str, ...]
    cash_flows: dict[str, StoredCashFlow]
    outputs: tuple[str, ...]
    nodes: list[tuple[str, tuple[int, ...], str]]
    """Each node is an operation, the positions of its operands, and the name of what it reads."""
    opening: StoredPhase
    monthly: StoredPhase
    maturity: StoredPhase | None

    @classmethod
    def of(cls, formulas: Formulas) -> Self:
        return cls.copy_of(
            formulas,
            inputs={key: StoredInput.copy_of(rules) for key, rules in formulas.inputs.items()},
            cash_flows={name: StoredCashFlow.copy_of(flow) for name, flow in formulas.cash_flows.items()},
            nodes=[(node.operation, node.operands, node.name) for node in formulas.steps],
            opening=StoredPhase.of(formulas.opening),
            monthly=StoredPhase.of(formulas.monthly),
            maturity=formulas.maturity and StoredPhase.of(formulas.maturity),
        )

    def load(self) -> Formulas:
        return self.copy_as(
            Formulas,
            inputs={key: rules.copy_as(Input) for key, rules in self.inputs.items()},
            cash_flows={name: flow.copy_as(CashFlow) for name, flow in self.cash_flows.items()},
            steps=tuple(Node(operation, operands, name) for operation, operands, name in self.nodes),
            opening=self.opening.load(),
            monthly=self.monthly.load(),
            maturity=self.maturity and self.maturity.load(),
        )


class StoredPlan(Stored):
    name: str
    product: int | None
    segment: str | None
    values: dict[str, float | str | tuple[float, ...]]
    features: dict[str, str]
    declined: tuple[str, ...]


class StoredInforceFile(Stored):
    """One file of the in-force: where it is, and how its cells are read."""

    name: str
    path: str
    """This is relative to the run folder if the file was `converted`."""
    rows: int
    converted: bool
    origin: str | None
    columns: tuple[str, ...]
    source_columns: tuple[str, ...]
    headers: dict[str, str]
    partition: dict[str, str | None]
    needs_arrow: bool
    kinds: dict[str, Literal["text", "number", "date", "timestamp", "flag"]]
    decimal: Literal[".", ","]
    date_order: Literal["day-first", "month-first"] | None
    two_digit_years_from: int | None
    dates_from_1904: bool
    names: dict[str, str]
    codes: dict[str, dict[str, str | bool | float]]
    percents: tuple[str, ...]
    left_out: ControlTotals

    @classmethod
    def of(cls, extract: Extract) -> Self:
        return cls.copy_of(
            extract.part,
            kinds={column: kind.value for column, kind in extract.reader.kinds.items()},
            decimal=extract.reader.decimal,
            date_order=extract.reader.date_order,
            two_digit_years_from=extract.reader.two_digit_years_from,
            dates_from_1904=extract.reader.dates_from_1904,
            names=extract.names,
            codes=extract.codes,
            percents=extract.percents,
            left_out=extract.left_out,
        )

    def load(self) -> Extract:
        kinds = {column: Kind(kind) for column, kind in self.kinds.items()}
        reader = self.copy_as(Reader, file=self.name, kinds=kinds)
        return self.copy_as(Extract, part=self.copy_as(Part, separator=None), reader=reader)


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
    inforce: list[StoredInforceFile]
    written_to: str
    """This is where the run was written, so that an in-force that has moved with it can be found."""

    @classmethod
    def of(cls, basis: Basis, inforce: list[StoredInforceFile], written_to: str) -> Self:
        products = [StoredProduct.of(formulas) for formulas in basis.products]
        plans = [StoredPlan.copy_of(plan) for plan in basis.plans]
        return cls.copy_of(basis, products=products, plans=plans, inforce=inforce, written_to=written_to)

    def load(self) -> Basis:
        products = tuple(product.load() for product in self.products)
        plans = tuple(plan.copy_as(Plan, sound=True) for plan in self.plans)
        return self.copy_as(Basis, products=products, plans=plans)


# inputs/mortality.parquet and inputs/scenarios.parquet


def store_rates(rates: Rates) -> bytes:
    """Return a Parquet file with a row for each rate. An ultimate rate has no `policy_year`."""
    columns = pl.Schema(
        {"table": pl.String(), "age": pl.Int64(), "policy_year": pl.Int64(), "q": pl.Float64()}
    )
    tables = [columns.to_frame()]
    for name, q in rates.items():
        age, year = np.indices(q.shape).reshape(2, -1)
        policy_year = pl.Series(year + 1).scatter(np.flatnonzero(year + 1 == q.shape[1]), None)
        tables.append(pl.DataFrame({"table": name, "age": age, "policy_year": policy_year, "q": q.ravel()}))
    return to_parquet(pl.concat(tables))


def load_rates(table: pl.DataFrame) -> Rates:
    return {
        str(name): rows["q"].to_numpy().reshape(rows["age"].n_unique(), -1)
        for (name,), rows in table.group_by("table", maintain_order=True)
    }


def store_scenarios(scenarios: Scenarios) -> bytes:
    """Return a Parquet file with a row for each month and scenario. A shorter series ends in nulls."""
    months, count = max(map(len, scenarios.series.values()), default=1), len(scenarios.ids)
    series = [
        pl.Series(name, values.ravel()).extend_constant(None, (months - len(values)) * count)
        for name, values in scenarios.series.items()
    ]
    month = np.repeat(np.arange(months, dtype=np.int16), count)
    return to_parquet(
        pl.DataFrame({"scenario": np.tile(scenarios.ids, months), "month": month}).hstack(series)
    )


def load_scenarios(table: pl.DataFrame) -> Scenarios:
    ids = table.filter(month=0)["scenario"].to_numpy()
    series = table.drop("scenario", "month")
    return Scenarios(ids, {each.name: each.drop_nulls().to_numpy().reshape(-1, len(ids)) for each in series})


# Encodings


def to_json(value: object) -> bytes:
    """Return JSON text as a run stores it. Digests are hashes of this text, so its layout is fixed too."""

    def plain(value: object) -> object:
        return dict(value) if isinstance(value, Stored) else str(value)

    return json.dumps(value, indent=1, default=plain).encode() + b"\n"


def to_parquet(table: pl.DataFrame) -> bytes:
    stream = io.BytesIO()
    table.write_parquet(stream, compression="lz4")
    return stream.getvalue()


def sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
