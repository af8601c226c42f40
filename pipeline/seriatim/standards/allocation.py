"""policy_reserves.parquet: each segment's reserve, allocated to its policies.

A policy holds a base of its own and a weighted share of the rest of its segment's reserve. The weights must
be totalled first, so each chunk's rows wait on disk.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from seriatim.execution.coordinator import abandonable
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import Chunk
from seriatim.projection.passes import (
    ClusterOptions,
    PolicyJob,
    Weights,
    between_slices,
    share_of_tail,
    timed,
    weigh_chunks,
    weighed,
)
from seriatim.projection.totals import Totals, add_into, exact_totals
from seriatim.runs.record import Record
from seriatim.runs.run import Run
from seriatim.standards.net_premiums import NET_PREMIUM_RESERVE, net_premium_reserves
from seriatim.standards.reinsurance import GROSS, ceded_segments, gross_segments, gross_totals, unceded
from seriatim.standards.reserves import floats_of, reserves_of
from seriatim_kernels.ir.measures import CASH_VALUE
from seriatim_kernels.reserves.cte import RESERVE_LEVEL

BASE, TAIL = "base", "share_of_tail"

WEIGHTS = ("weight", "face_amount", "policy_count", "row")
"""The first of these that a segment has any of is used."""

AMOUNTS = (CASH_VALUE, NET_PREMIUM_RESERVE, "reserve")

ROWS_AT_ONCE = 100_000


def base_and_weight(segment: SegmentBasis) -> tuple[pl.Expr, pl.Expr]:
    cash_value, net_premium, tail = pl.col(CASH_VALUE), pl.col(NET_PREMIUM_RESERVE).fill_null(0), pl.col(TAIL)
    if segment.reserving_category:  # VM-20 section 2.C
        # A run that was stored without its policies' own reserves shared its total by cash value.
        by_policy = segment.has_npr or segment.net_premium_reserve is None
        return (net_premium, net_premium) if by_policy else (pl.lit(0.0), cash_value)
    if segment.standard in ("vm21", "vm22"):  # VM-21 section 13
        return cash_value, (tail - cash_value).clip(0)
    return tail, pl.lit(0.0)


@dataclass(frozen=True)
class AllocationJob(PolicyJob):
    segments: Mapping[str, SegmentBasis]
    is_gross: bool

    def result(self, chunk: Chunk, cells: pl.DataFrame) -> bytes:
        cells = unceded(cells) if self.is_gross else cells
        filed = [name for name, segment in self.segments.items() if segment.reserving_category]
        own = net_premium_reserves(self.projection, cells, filed).drop("segment")
        rows = (
            weighed(timed(self.projection), cells, self.figures, between_slices).hstack(own).with_row_index()
        )
        parts = []
        for (name,), part in rows.group_by("segment"):
            base, weight = base_and_weight(self.segments[str(name)])
            parts.append(part.with_columns(base=base, weight=weight, row=1.0))
        return pl.concat(parts).sort("index").write_ipc(None).getvalue()


async def allocate(run: Run, extracts: Sequence[Extract], path: Path, options: ClusterOptions) -> str:
    """Write the file at `path`, using its folder for scratch, and give the digest of its rows."""
    record, segments = run.record, run.manifest.segments
    bases = [_Allocation("", run.filed.to_allocate(run.filed), path.parent)]
    jobs = [await abandonable(partial(_job, record, extracts, segments, record.totals, False))]
    if run.gross:
        before = segments | gross_segments({name: segments[name] for name in ceded_segments(record.totals)})
        bases.append(_Allocation(GROSS, run.gross.to_allocate(run.filed), path.parent))
        jobs.append(
            await abandonable(partial(_job, record, extracts, before, gross_totals(record.totals), True))
        )
    for basis, job in zip(bases, jobs, strict=True):
        await weigh_chunks(job, run.manifest.chunks, basis.take, options)
    return await abandonable(partial(_write, bases, run.manifest.chunks, path))


def _job(
    record: Record,
    extracts: Sequence[Extract],
    segments: Mapping[str, SegmentBasis],
    totals: Totals,
    gross: bool,
) -> AllocationJob:
    tails = {
        name: share_of_tail(segment, reserves_of(name, segment, totals, record.scenarios), RESERVE_LEVEL)[0]
        for name, segment in segments.items()
        if not segment.reserving_category
    }
    today = Weights(np.zeros(1, np.intp), {CASH_VALUE: np.ones((1, 1))})
    cash_values = {name: today for name in segments if floats_of(totals, name, CASH_VALUE, 1).any()}
    return AllocationJob(record.projection, extracts, {TAIL: tails, CASH_VALUE: cash_values}, segments, gross)


class _Allocation:
    def __init__(self, prefix: str, reserves: Mapping[str, tuple[str, float | None]], scratch: Path) -> None:
        self.prefix, self._reserves, self._scratch = prefix, reserves, scratch
        self._totals: Totals = {}

    def take(self, chunk: Chunk, rows: pl.DataFrame) -> None:
        add_into(self._totals, exact_totals(rows, (BASE, *WEIGHTS)))
        rows.write_ipc(self._file(chunk), compression="lz4")

    def rates(self) -> pl.DataFrame:
        """By segment: the figure that is allocated, and its rest for each unit of each weight."""
        rates = []
        for name, (figure, reserve) in self._reserves.items():
            total = {key: float(floats_of(self._totals, name, key, 1)[0, 0]) for key in (BASE, *WEIGHTS)}
            used = next(key for key in WEIGHTS if total[key] > 0)
            rest = np.nan if reserve is None else reserve - total[BASE]
            per_unit = {f"per_{key}": rest / total[used] * (key == used) for key in WEIGHTS}
            rates.append({"segment": name, "part_of": figure, **per_unit})
        return pl.DataFrame(rates).fill_nan(None)

    def rows(self, chunk: Chunk, rates: pl.DataFrame) -> pl.DataFrame:
        rows = pl.read_ipc(self._file(chunk).read_bytes()).join(rates, on="segment", maintain_order="left")
        reserve = sum((pl.col(key) * pl.col(f"per_{key}") for key in WEIGHTS), pl.col(BASE))
        amounts = rows.with_columns(reserve=reserve).select(pl.col(AMOUNTS).name.prefix(self.prefix))
        return (
            amounts if self.prefix else rows.select("policy_id", "plan", "segment", "part_of").hstack(amounts)
        )

    def _file(self, chunk: Chunk) -> Path:
        return self._scratch / f"{self.prefix}{chunk.index}.arrow"


def _write(bases: Sequence[_Allocation], chunks: Sequence[Chunk], path: Path) -> str:
    rates, digest, parts = [basis.rates() for basis in bases], 0, []
    for chunk in chunks:
        sides = [basis.rows(chunk, each) for basis, each in zip(bases, rates, strict=True)]
        rows = pl.concat(sides, how="horizontal")
        # A sum of the rows' hashes is the same in any order.
        lines = rows.write_csv(include_header=False).encode().splitlines()
        digest += sum(int.from_bytes(hashlib.sha256(line).digest()) for line in lines)
        parts.append(path.with_name(f"{chunk.index}.parquet"))
        rows.write_parquet(parts[-1], compression="lz4")
    pl.scan_parquet(parts, glob=False).sink_parquet(path, row_group_size=ROWS_AT_ONCE)
    return f"{digest % 2**256:064x}"
