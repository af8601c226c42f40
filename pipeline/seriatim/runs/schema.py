"""The stored form of a run, format 2: its files, and every key of its manifest and summary.

Users keep runs for years, so these names are fixed, whatever the engine's classes are called. To change
one, raise FORMAT_VERSION and add a step to migration.py. The files under inputs/ are in stored_inputs.py.
Workers write the checkpoints, so the columns of those and of the totals are in projection/totals.py.
"""

import hashlib
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from typing import Any, Literal, TypeVar

import polars as pl
from pydantic import BaseModel, ConfigDict, TypeAdapter

from seriatim.inputs.segment_rules import untested_rules
from seriatim.inputs.segments import SegmentBasis, filing_standard
from seriatim.projection.chunks import Chunk
from seriatim.runtime.environment import Device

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
ControlTotals = dict[str, int | float]
adapter_for: Callable[[type[Engine]], TypeAdapter[Engine]] = cache(TypeAdapter)  # type: ignore[assignment]


class Stored(BaseModel):
    """A JSON object in a run folder. `model_validate` converts an engine object to it, and `load` back.

    A field's name is the stored key. If the engine renames it, give the new name as its alias.
    """

    model_config = ConfigDict(extra="forbid", from_attributes=True, validate_by_name=True, defer_build=True)

    def for_engine(self) -> dict[str, Any]:
        """Return the fields under the engine's names."""
        return self.model_dump(by_alias=True)

    def load(self, target: type[Engine]) -> Engine:
        return adapter_for(target).validate_python(self.for_engine())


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
    device: Device = "cpu"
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

    def qualifications(self) -> dict[str, Any]:
        """Return those keys of the summary that qualify its filed reserves, if any apply."""
        is_pro_forma = self.settings["new_business"] and any(map(filing_standard, self.segments.values()))
        found = {"untested": untested_rules(self.segments), "pro_forma": is_pro_forma}
        return {key: value for key, value in found.items() if value}

    def to_json(self) -> bytes:
        segments = {name: StoredSegment.model_validate(each) for name, each in self.segments.items()}
        chunks = [StoredChunk.model_validate(chunk) for chunk in self.chunks]
        return to_json(vars(self) | {"segments": segments, "chunks": chunks})

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Manifest":
        segments = {name: StoredSegment(**each).for_engine() for name, each in stored["segments"].items()}
        chunks = [StoredChunk(**each).for_engine() for each in stored["chunks"]]
        return adapter_for(Manifest).validate_python(stored | {"segments": segments, "chunks": chunks})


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


def to_json(value: object) -> bytes:
    """Return JSON text as a run stores it. Digests are hashes of this text, so its layout is fixed too."""
    text = json.dumps(value, indent=1, default=lambda x: dict(x) if isinstance(x, Stored) else str(x))
    return text.encode() + b"\n"


def to_parquet(table: pl.DataFrame) -> bytes:
    table.write_parquet(stream := io.BytesIO(), compression="lz4")
    return stream.getvalue()


def sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
