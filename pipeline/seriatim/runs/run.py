"""A finished run: its reserves, and what can be asked of it without projecting again."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from seriatim.errors import InputError, RunError, suggestion
from seriatim.inputs.valuation import Segment, problems_in
from seriatim.io import storage
from seriatim.projection.totals import Totals, totals_hash
from seriatim.runs.folder import CASHFLOWS, POLICY_RESERVES, RESERVES, SUMMARY, Folder
from seriatim.runs.record import Record, open_record
from seriatim.runs.schema import Manifest, sha256, to_json
from seriatim.runs.text import collar_warning, filing_lines, run_text
from seriatim.standards.figures import Figures, SegmentFigures, filing_problems
from seriatim.standards.filing import net_and_gross
from seriatim.standards.net_premiums import net_premium_schedule
from seriatim.standards.reserves import (
    SegmentReserve,
    cashflows_frame,
    digest_of,
    reserve_segments,
    reserves_frame,
)
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, Tail, tail

CAPITAL_LEVEL = 0.98

ASSETS = ("starting_assets", "spread", "borrowing_spread", "pimr")

_STORED = ("standard", "stochastic_reserve", "standard_error", "starting_assets", "separate_account", "pimr")


class StartingAssetsWarning(UserWarning):
    """Given starting assets are far enough from the reserve to distort it."""


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    manifest: Manifest
    segments: Mapping[str, SegmentReserve]
    scenario_ids: NDArray[np.int64]
    filed: Figures
    """Net premium, deterministic, minimum and aggregate reserves, as far as they were asked for."""
    gross: Figures | None
    """The same before reinsurance, if any is ceded."""
    digest: str
    chunks: dict[str, int]
    """How many there are in `total`, and how many the last command `computed` and `reused`."""
    record: Record

    @classmethod
    def reserved(cls, manifest: Manifest, record: Record, chunks: dict[str, int]) -> "Run":
        segments = reserve_segments(manifest.segments, record.totals, record.scenarios)
        filed, gross = net_and_gross(manifest.segments, segments, record)
        run = cls(manifest, segments, record.scenarios.ids, filed, gross, "", chunks, record)
        return replace(run, digest=run.hash_results())

    def hash_results(self) -> str:
        """Return the digest of this run's figures, and of the cash flows behind them."""
        record, bases = self.record, filter(None, (self.filed, self.gross))
        digest = digest_of(self.manifest.segments, self.segments, record.totals, record.scenarios)
        if self.gross or self.filed.totals():
            figures = [[each.summary() for each in basis.segments.values()] for basis in bases]
            digest = sha256(to_json([digest, figures, totals_hash(record.filed_totals)]))
        policies = self.manifest.policy_digest
        return sha256(to_json([digest, policies])) if policies else digest

    def allocated(self, policy_digest: str) -> "Run":
        """With its reserves by policy, which have this digest."""
        run = replace(self, manifest=replace(self.manifest, policy_digest=policy_digest))
        return replace(run, digest=run.hash_results())

    @property
    def stochastic_reserve(self) -> float:
        """CTE70, summed over segments. It is one part of the reserve that is filed."""
        return math.fsum(segment.stochastic_reserve for segment in self.segments.values())

    @property
    def scenario_reserves(self) -> pl.DataFrame:
        return reserves_frame(self.segments, self.scenario_ids)

    @property
    def policy_reserves(self) -> pl.DataFrame:
        """A row for each of the in-force's, adding up to each segment's reserve."""
        if not self.manifest.policy_digest:
            raise InputError("This run has no reserves by policy. Value it with policy_reserves = true.")
        return self.record.table(POLICY_RESERVES)

    @property
    def cashflows(self) -> pl.DataFrame:
        """By segment, scenario and month: every measure if the run has detail, and else the net cash flow."""
        if self.manifest.detail:
            return self.record.table(CASHFLOWS)
        return cashflows_frame(
            self.manifest.segments, self.record.totals, self.scenario_ids, ("net_cashflow",)
        )

    def net_premiums(self, policy_id: str, inforce: storage.Location | None = None) -> pl.DataFrame:
        """The workings of a term policy's net premium reserve. `inforce` says where the in-force is now."""
        if (row := self.record.find_policy(policy_id, inforce)) is not None:
            return net_premium_schedule(self.record.model, row)
        raise InputError(f"The in-force has no policy {policy_id}.")

    def cte(self, level: float = RESERVE_LEVEL) -> float:
        """At any level, summed over segments, on the starting assets of the run."""
        return math.fsum(found.cte for found in self.tails(level).values())

    def tails(self, level: float = RESERVE_LEVEL) -> dict[str, Tail]:
        """Each segment's CTE and its standard error."""
        try:
            return {name: tail(segment.scenario_reserves, level) for name, segment in self.segments.items()}
        except ValueError as error:
            raise InputError(str(error)) from None

    def with_assets(self, segment: str | None = None, **assets: float | None) -> "Run":
        """Reserve one segment, or all, again on other assets: any of the keys in ASSETS."""
        if segment is not None and segment not in self.segments:
            raise InputError(f"There is no segment {segment}; {suggestion(segment, self.segments)}")
        if "standard" in assets:
            raise InputError("Another standard may need other scenario months; value the block again.")
        if others := sorted(assets.keys() & Segment.model_fields.keys() - {*ASSETS}):
            raise InputError(f"To change {others[0]}, value the block again with overwrite=True.")
        try:
            changes = Segment.model_validate(assets).model_dump(exclude_unset=True)
        except ValidationError as error:
            raise InputError(*problems_in(error)) from None
        segments = {
            name: replace(basis, **changes) if segment in (None, name) else basis
            for name, basis in self.manifest.segments.items()
        }
        chunks = {"total": self.chunks["total"], "computed": 0, "reused": self.chunks["total"]}
        manifest = replace(self.manifest, segments=segments)
        if segments != self.manifest.segments:
            manifest = replace(manifest, policy_digest="")
        return Run.reserved(manifest, self.record, chunks).accepted().warned()

    def accepted(self) -> "Run":
        """Return the run, or refuse it if a filed figure rests on what the Valuation Manual rejects."""
        if problems := list(
            filing_problems(self.manifest.segments, self.segments, self.filed, self.record.totals_by_basis)
        ):
            raise InputError(*problems)
        return self

    def warned(self) -> "Run":
        for name, segment in self.segments.items():
            given = self.manifest.segments[name].starting_assets is not None
            if (
                given
                and segment.outside_collar
                and not self.filed.segments[name].collar_admits(segment.assets)
            ):
                warnings.warn(collar_warning(name, segment), StartingAssetsWarning, stacklevel=3)
        return self

    def summary(self) -> dict[str, Any]:
        """What summary.json holds."""
        segments = {}
        for name, segment in self.segments.items():
            segments[name] = {key: getattr(segment, key) for key in _STORED} | self.filed.segments[
                name
            ].summary()
            segments[name] |= {"cte98": self._cte98[name]} if name in self._cte98 else {}
            segments[name] |= {"gross": self.gross.segments[name].summary()} if self.gross else {}
        return {
            **self.filed.summary(),
            **({"gross": self.gross.summary()} if self.gross else {}),
            "illustrative": bool(self.manifest.illustrative),
            "policies": self.manifest.policies,
            "scenarios": self.manifest.scenarios,
            "digest": self.digest,
            "segments": segments,
            "chunks": self.chunks,
            "defaults_used": self.manifest.defaults_used,
        }

    def tables(self, totals: Totals) -> dict[str, pl.DataFrame]:
        """Return the result tables by file name. `totals` has every measure if the run has detail."""
        tables = {RESERVES: self.scenario_reserves}
        if self.manifest.detail:
            tables[CASHFLOWS] = cashflows_frame(self.manifest.segments, totals, self.scenario_ids)
        return tables

    @property
    def _cte98(self) -> dict[str, float]:
        vm21 = {name: segment for name, segment in self.segments.items() if segment.standard == "vm21"}
        return {name: tail(segment.scenario_reserves, CAPITAL_LEVEL).cte for name, segment in vm21.items()}

    def __repr__(self) -> str:
        filing = filing_lines(self.manifest, self.filed, self.gross, self._cte98)
        return run_text(
            self.manifest, self.segments, self.stochastic_reserve, self.digest, self.chunks, filing
        )


def open_run(location: storage.Location) -> Run:
    """A finished run, with the figures that it stored."""
    return recorded_run(*open_record(Folder(location)))


def recorded_run(record: Record, summary: dict[str, Any]) -> Run:
    """Return the run with the figures of its summary, without working any of them out again."""
    table = record.table(RESERVES)
    try:
        segments = {
            name: SegmentReserve(
                **{key: figures[key] for key in _STORED},
                scenario_reserves=table.filter(segment=name)["reserve"].to_numpy(),
            )
            for name, figures in summary["segments"].items()
        }
        ids = table["scenario"].unique(maintain_order=True).to_numpy()
        figures = TypeAdapter(dict[str, SegmentFigures]).validate_python
        filed, gross = Figures(figures(summary["segments"])), None
        if "gross" in summary:
            gross = Figures(figures({name: each["gross"] for name, each in summary["segments"].items()}))
        run = Run(record.manifest, segments, ids, filed, gross, summary["digest"], summary["chunks"], record)
        agrees = math.isclose(run.stochastic_reserve, run.cte(), rel_tol=1e-12, abs_tol=1e-9)
    except (KeyError, TypeError, IndexError, AttributeError, ValidationError):
        agrees = False
    if not agrees:
        raise RunError(f"{record.folder}/{SUMMARY} does not agree with {RESERVES}.")
    return run
