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

from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.chunks import ResourceEstimate, RowSource
from seriatim.projection.model import CASH_VALUE_TODAY, Model, PolicyFigures
from seriatim.projection.passes import Pass, Result, run_pass
from seriatim.projection.totals import (
    GROSS,
    NET,
    Totals,
    TotalsByBasis,
    add_bases_into,
    floats_of,
    sum_policies,
)
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import Figures
from seriatim.standards.filing import ProjectedBlock
from seriatim.standards.net_premiums import NET_PREMIUM_RESERVE, net_premium_reserves
from seriatim.standards.reinsurance import ceded_segments, gross_segments, gross_totals, without_reinsurance
from seriatim.standards.reserves import reserves_of, share_of_tail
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


async def allocate(
    executor: Executor,
    block: ProjectedBlock,
    sources: Sequence[RowSource],
    net: Figures,
    gross: Figures | None,
    path: Path,
) -> str:
    """Write the file at `path`, using its folder for scratch, and return the digest of its rows."""
    segments, totals = dict(block.segments), block.totals_by_basis
    bases = {NET: await to_daemon_thread(_Basis.of, block, segments, totals[NET])}
    if gross:
        segments |= gross_segments({name: segments[name] for name in ceded_segments(totals)})
        bases[GROSS] = await to_daemon_thread(_Basis.of, block, segments, gross_totals(totals))
    estimate = ResourceEstimate.of(block.model, segments).by_policy(
        *(each.figures for each in bases.values())
    )
    job = Pass("weigh", partial(_bases_and_weights, block.model, bases), sources, estimate, 2 * len(bases))

    sums: TotalsByBasis = {}
    files = [path.with_name(f"{chunk.index}.arrow") for chunk in block.chunks]
    async with run_pass(executor, job, block.chunks) as results:
        async for result in results:
            add_bases_into(sums, result.totals())
            await to_daemon_thread(files[result.chunk.index].write_bytes, result.arrow)
    figures = {NET: net, GROSS: gross or net}
    rates = {basis: _rates(figures[basis].to_allocate(net), sums[basis]) for basis in bases}
    return await to_daemon_thread(_write, files, rates, path)


@dataclass(frozen=True)
class _Basis:
    """The segments on one basis, with the weights of the figures that their policies need."""

    segments: Mapping[str, SegmentBasis]
    figures: PolicyFigures

    @classmethod
    def of(cls, block: ProjectedBlock, segments: Mapping[str, SegmentBasis], totals: Totals) -> "_Basis":
        tails = {
            name: share_of_tail(segment, reserves_of(name, segment, totals, block.scenarios), RESERVE_LEVEL)[
                0
            ]
            for name, segment in segments.items()
            if not segment.reserving_category
        }
        funded = [name for name in segments if floats_of(totals, name, CASH_VALUE, 1).any()]
        return cls(dict(segments), {TAIL: tails, CASH_VALUE: dict.fromkeys(funded, CASH_VALUE_TODAY)})


def _bases_and_weights(model: Model, bases: Mapping[str, _Basis], frame: pl.DataFrame) -> Result:
    """Return each row's base and weights on each basis, and their sums by segment."""
    totals, found = {}, []
    for name, basis in bases.items():
        rows = without_reinsurance(frame) if name == GROSS else frame
        filed = [segment for segment, each in basis.segments.items() if each.reserving_category]
        own = net_premium_reserves(model, rows, filed).drop("segment")
        rows, parts = model.policy_figures(rows, basis.figures).hstack(own).with_row_index(), []
        for (segment,), part in rows.group_by("segment"):
            base, weight = base_and_weight(basis.segments[str(segment)])
            parts.append(part.with_columns(base=base, weight=weight, row=1.0, basis=pl.lit(name)))
        found.append(pl.concat(parts).sort("index"))
        totals[name] = sum_policies(found[-1], (BASE, *WEIGHTS))
    return Result(totals, pl.concat(found))


def _rates(reserves: Mapping[str, tuple[str, float | None]], sums: Totals) -> pl.DataFrame:
    """Return, by segment, the figure that is allocated, and its rest for each unit of each weight."""
    rates = []
    for name, (figure, reserve) in reserves.items():
        total = {key: float(floats_of(sums, name, key, 1)[0, 0]) for key in (BASE, *WEIGHTS)}
        used = next(key for key in WEIGHTS if total[key] > 0)
        rest = np.nan if reserve is None else reserve - total[BASE]
        per_unit = {f"per_{key}": rest / total[used] * (key == used) for key in WEIGHTS}
        rates.append({"segment": name, "part_of": figure, **per_unit})
    return pl.DataFrame(rates).fill_nan(None)


def _write(files: Sequence[Path], rates: Mapping[str, pl.DataFrame], path: Path) -> str:
    reserve = sum((pl.col(key) * pl.col(f"per_{key}") for key in WEIGHTS), pl.col(BASE))
    digest, parts = 0, [file.with_suffix(".parquet") for file in files]
    for file, part in zip(files, parts, strict=True):
        both = pl.read_ipc(file.read_bytes())
        sides = {
            basis: both.filter(basis=basis)
            .join(each, on="segment", maintain_order="left")
            .with_columns(reserve=reserve)
            for basis, each in rates.items()
        }
        rows = sides[NET].select("policy_id", "plan", "segment", "part_of", *AMOUNTS)
        if GROSS in sides:
            rows = rows.hstack(sides[GROSS].select(pl.col(AMOUNTS).name.prefix("gross_")))
        # A sum of the rows' hashes is the same in any order.
        lines = rows.write_csv(include_header=False).encode().splitlines()
        digest += sum(int.from_bytes(hashlib.sha256(line).digest()) for line in lines)
        rows.write_parquet(part, compression="lz4")
    pl.scan_parquet(parts, glob=False).sink_parquet(path, row_group_size=ROWS_AT_ONCE)
    return f"{digest % 2**256:064x}"
