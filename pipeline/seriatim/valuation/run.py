"""A finished run: its reserves, and what can be asked of it without projecting again."""

import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import ValidationError

from seriatim import storage
from seriatim.errors import InputError, RunError, suggestion
from seriatim.inputs.valuation import Segment, problems_in
from seriatim.valuation.folder import CASHFLOWS, MANIFEST, RESERVES, SUMMARY, Folder
from seriatim.valuation.manifest import Manifest, parse_manifest, sha256
from seriatim.valuation.printing import collar_warning, run_text
from seriatim.valuation.record import Record
from seriatim.valuation.reserving import (
    SegmentReserve,
    cashflows_frame,
    digest_of,
    reserve_segments,
    reserves_frame,
)
from seriatim_kernels.cte import RESERVE_LEVEL, Tail, tail


class StartingAssetsWarning(UserWarning):
    """Given starting assets are far enough from the reserve to distort it."""


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    manifest: Manifest
    segments: Mapping[str, SegmentReserve]
    scenario_ids: NDArray[np.int64]
    digest: str
    chunks: dict[str, int]
    """How many there are in `total`, and how many the last command `computed` and `reused`."""
    record: Record

    @classmethod
    def reserved(cls, manifest: Manifest, record: Record, chunks: dict[str, int]) -> "Run":
        segments = reserve_segments(manifest.segments, record.totals, record.scenarios)
        digest = digest_of(manifest.segments, segments, record.totals, record.scenarios)
        return cls(manifest, segments, record.scenarios.ids, digest, chunks, record)

    @property
    def stochastic_reserve(self) -> float:
        """CTE70, summed over segments. It is one part of the reserve that is filed."""
        return math.fsum(segment.stochastic_reserve for segment in self.segments.values())

    @property
    def scenario_reserves(self) -> pl.DataFrame:
        return reserves_frame(self.segments, self.scenario_ids)

    @property
    def cashflows(self) -> pl.DataFrame:
        """By segment, scenario and month: every measure if the run has detail, and else the net cash flow."""
        if self.manifest.detail:
            return self.record.table(CASHFLOWS)
        return cashflows_frame(
            self.manifest.segments, self.record.totals, self.scenario_ids, ("net_cashflow",)
        )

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
        """Reserve one segment, or all, again on other `starting_assets`, `spread` or `borrowing_spread`."""
        if segment is not None and segment not in self.segments:
            raise InputError(f"There is no segment {segment}; {suggestion(segment, self.segments)}")
        if "standard" in assets:
            raise InputError("Another standard may need other scenario months; value the block again.")
        try:
            changes = Segment.model_validate(assets).model_dump(exclude_unset=True)
        except ValidationError as error:
            raise InputError(*problems_in(error)) from None
        segments = {
            name: replace(basis, **changes) if segment in (None, name) else basis
            for name, basis in self.manifest.segments.items()
        }
        chunks = {"total": self.chunks["total"], "computed": 0, "reused": self.chunks["total"]}
        return Run.reserved(replace(self.manifest, segments=segments), self.record, chunks).warned()

    def warned(self) -> "Run":
        for name, segment in self.segments.items():
            if segment.outside_collar and self.manifest.segments[name].starting_assets is not None:
                warnings.warn(collar_warning(name, segment), StartingAssetsWarning, stacklevel=3)
        return self

    def summary(self) -> dict[str, Any]:
        """What summary.json holds."""
        reported = ("standard", "stochastic_reserve", "standard_error", "starting_assets", "separate_account")
        return {
            "stochastic_reserve": self.stochastic_reserve,
            "policies": self.manifest.policies,
            "scenarios": self.manifest.scenarios,
            "digest": self.digest,
            "segments": {
                name: {key: getattr(segment, key) for key in reported}
                for name, segment in self.segments.items()
            },
            "chunks": self.chunks,
        }

    def __repr__(self) -> str:
        return run_text(self.manifest, self.segments, self.stochastic_reserve, self.digest, self.chunks)


def open_run(location: storage.Location) -> Run:
    """A finished run, with the figures that it stored."""
    record, summary = open_record(Folder(location))
    table = record.table(RESERVES)
    try:
        segments = {
            name: SegmentReserve(
                **figures, scenario_reserves=table.filter(segment=name)["reserve"].to_numpy()
            )
            for name, figures in summary["segments"].items()
        }
        ids = table["scenario"].unique(maintain_order=True).to_numpy()
        run = Run(record.manifest, segments, ids, summary["digest"], summary["chunks"], record)
        agrees = math.isclose(run.stochastic_reserve, run.cte(), rel_tol=1e-12, abs_tol=1e-9)
    except (KeyError, TypeError, IndexError, AttributeError):
        agrees = False
    if not agrees:
        raise RunError(f"{record.folder}/{SUMMARY} does not agree with {RESERVES}.")
    return run


def open_record(folder: Folder) -> tuple[Record, dict[str, Any]]:
    """A finished run's files, and its summary."""
    content, summary_content = folder.read(MANIFEST), folder.read(SUMMARY)
    if content is None and summary_content is None:
        raise InputError(f"{folder} holds no run: it has no {MANIFEST}.")
    if content is None:
        raise RunError(f"{folder}/{MANIFEST} is missing.")
    if (manifest := parse_manifest(content, folder)) is None:
        raise InputError(f"{folder} holds no run: its {MANIFEST} is not one of ours.")
    if summary_content is None:
        raise RunError(
            f"{folder} is unfinished: it has no {SUMMARY}. Give the same command again to resume it."
        )
    try:
        summary = json.loads(summary_content)
        recorded = summary.pop("manifest_sha256")
    except (ValueError, KeyError, AttributeError, TypeError):
        raise RunError(f"{folder}/{SUMMARY} is damaged.") from None
    if recorded != sha256(content):
        raise RunError(f"{folder}/{MANIFEST} differs from its hash in {SUMMARY}.")
    return Record(folder, manifest), summary
