"""Each segment's reserve, allocated to its policies in policy_reserves.parquet.

A policy holds a base amount, and a weighted share of the rest of its segment's reserve. Its standard says
what the base and the weight are. The shares need the totals of both, so each chunk's rows wait on disk.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from seriatim.projection.chunks import ResourceEstimate, RowSource
from seriatim.projection.model import CASH_VALUE_TODAY, Model, PolicyFigures
from seriatim.projection.passes import Pass, Result, run_pass
from seriatim.projection.totals import GROSS, NET, Totals, add_bases_into, floats_of, sum_policies
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import SHARE_OF_TAIL, Figures, ProjectedBlock, Weigher
from seriatim.standards.filing import METHODS
from seriatim.standards.net_premiums import NET_PREMIUM_RESERVE, net_premium_reserves_by_basis
from seriatim.standards.reinsurance import gross_segments, rows_on, totals_on
from seriatim.standards.reserves import Segments, reserves_of, share_of_tail
from seriatim_kernels.ir.measures import CASH_VALUE

WEIGHTS = ("weight", "second_weight", "face_amount", "policy_count", "row")
"""The rest of a segment's reserve is shared by the first of these columns whose total is positive."""
RELIEFS = ("relief", "second_relief")
"""If the rest is negative, it first goes to one of these that can absorb it, where a standard gives them."""
SHARED_BY = (*RELIEFS, *WEIGHTS)
AMOUNTS = (CASH_VALUE, NET_PREMIUM_RESERVE, "reserve")
COLUMNS = {
    NET: pl.col("policy_id", "plan", "segment", "part_of", *AMOUNTS),
    GROSS: pl.col(AMOUNTS).name.prefix("gross_"),
}
ROW_GROUP_SIZE = 100_000


class Request(NamedTuple):
    """Workers need this for each basis: its segments, and how to find what their allocation reads."""

    segments: Segments
    figures: PolicyFigures
    weighers: Mapping[str, Weigher]


async def allocate(
    executor: Executor,
    block: ProjectedBlock,
    sources: Sequence[RowSource],
    net: Figures,
    gross: Figures | None,
    path: Path,
) -> str:
    """Write the file at `path`, using its folder for scratch, and return the digest of its rows."""
    segments = block.segments
    requests = {NET: await to_daemon_thread(_request, segments, NET, net, block)}
    if gross:
        ceding = gross_segments(segments, block.totals_by_basis)
        requests[GROSS] = await to_daemon_thread(_request, ceding, GROSS, gross, block)
    wanted = (each.figures for each in requests.values())
    estimate = ResourceEstimate.of(block.model, segments).by_policy(*wanted)
    job = Pass("weigh", partial(_weigh_chunk, block.model, requests), sources, estimate, 2 * len(requests))

    sums: dict[str, Totals] = {}
    files: list[Path] = []
    async with run_pass(executor, job, block.chunks) as results:
        async for result in results:
            add_bases_into(sums, result.totals())
            files.append(path.with_name(f"{len(files)}.arrow"))
            await to_daemon_thread(files[-1].write_bytes, result.arrow)
    figures = {NET: net, GROSS: gross} if gross else {NET: net}
    rates = {basis: _allocation_rates(each.to_allocate(net), sums[basis]) for basis, each in figures.items()}
    return await to_daemon_thread(_write, files, rates, path)


def _request(segments: Segments, basis: str, figures: Figures, block: ProjectedBlock) -> Request:
    """Ask for cash values where there are any, and for shares of the tail where the allocation reads them."""
    totals, tails, weighers = totals_on(basis, block.totals_by_basis), {}, dict[str, Weigher]()
    for standard, method in METHODS.items():
        own = {name: segment for name, segment in segments.items() if segment.standard == standard}
        weighers |= method.weighers(own, figures.segments, basis, block)
    for name, segment in segments.items():
        base, weight = METHODS[segment.standard].base_and_weight(segment)
        if name not in weighers and SHARE_OF_TAIL in (base + weight).meta.root_names():
            reserves = reserves_of(name, segment, totals, block.scenarios)
            tails[name], _ = share_of_tail(segment, reserves, segment.facts.level)
    funded = [name for name in segments if floats_of(totals, name, CASH_VALUE, 1).any()]
    wanted = {SHARE_OF_TAIL: tails, CASH_VALUE: dict.fromkeys(funded, CASH_VALUE_TODAY)}
    return Request(dict(segments), wanted, weighers)


def _weigh_chunk(model: Model, requests: Mapping[str, Request], frame: pl.DataFrame) -> Result:
    """Return each row's base and weights on each basis, and their sums by segment."""
    filed = [name for name, segment in requests[NET].segments.items() if segment.reserving_category]
    net_premiums, by_basis, parts = net_premium_reserves_by_basis(model, frame, filed), {}, {}
    # The gross basis asks only for the segments that reinsurance changes. The others keep their net parts.
    for basis, (segments, figures, weighers) in requests.items():
        own = net_premiums[basis].with_row_index().filter(pl.col("segment").is_in(list(segments)))
        rows = rows_on(basis, model, frame[own["index"]])
        found = model.policy_figures(rows, figures).hstack(own.drop("segment")).with_row_index("position")
        found = found.with_columns(**dict.fromkeys((*RELIEFS, "second_weight"), 0.0), row=1.0)
        for (name,), part in found.group_by("segment"):
            base, weight = METHODS[segments[name].standard].base_and_weight(segments[name])
            parts[name] = part.with_columns(base=base, weight=weight)
            if name in weighers:
                parts[name] = parts[name].with_columns(weighers[name](rows[part["position"]]))
        by_basis[basis] = pl.concat(parts.values()).sort("index").with_columns(basis=pl.lit(basis))
    totals = {basis: sum_policies(rows, ("base", *SHARED_BY)) for basis, rows in by_basis.items()}
    return Result(totals, pl.concat(by_basis.values()))


def _allocation_rates(reserves: Mapping[str, tuple[str, float | None]], sums: Totals) -> pl.DataFrame:
    """Return, by segment, the figure that is allocated, and how much each unit of each weight receives."""
    rates = []
    for name, (figure, reserve) in reserves.items():
        total = {key: floats_of(sums, name, key, 1).item() for key in ("base", *SHARED_BY)}
        rest = np.nan if reserve is None else reserve - total["base"]
        reliefs = [key for key in RELIEFS if 0 < -rest <= total[key]]
        used = next(key for key in (*reliefs, *WEIGHTS) if total[key] > 0)
        per_unit = {f"per_{key}": rest / total[used] * (key == used) for key in SHARED_BY}
        rates.append({"segment": name, "part_of": figure, **per_unit})
    return pl.DataFrame(rates).fill_nan(None)


def _write(files: Sequence[Path], rates: Mapping[str, pl.DataFrame], path: Path) -> str:
    """Apply the rates to the rows in each chunk's file, write them all at `path`, and return their digest."""
    reserve = sum((pl.col(key) * pl.col(f"per_{key}") for key in SHARED_BY), pl.col("base"))
    digest, parts = 0, [file.with_suffix(".parquet") for file in files]
    for file, part in zip(files, parts, strict=True):
        weighed, columns = pl.read_ipc(file.read_bytes()), []
        for basis, rate in rates.items():
            own = weighed.filter(basis=basis).join(rate, on="segment", maintain_order="left")
            columns += own.with_columns(reserve=reserve).select(COLUMNS[basis]).get_columns()
        rows = pl.DataFrame(columns)
        # A sum of the rows' hashes is the same in any order.
        lines = rows.write_csv(include_header=False).encode().splitlines()
        digest += sum(int.from_bytes(hashlib.sha256(line).digest()) for line in lines)
        rows.write_parquet(part, compression="lz4")
    pl.scan_parquet(parts, glob=False).sink_parquet(path, row_group_size=ROW_GROUP_SIZE)
    return f"{digest % 2**256:064x}"
