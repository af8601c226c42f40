"""Proving the filed figures: `verify` rebuilds the summary's from the totals, and these check the rest."""

import io
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from seriatim.execution.coordinator import abandonable
from seriatim.inputs.inforce.extract import Extract
from seriatim.scratch import scratch_folder
from seriatim.valuation.filing.allocating import allocate
from seriatim.valuation.filing.reinsurance import GROSS
from seriatim.valuation.filing.totalling import total_for_filing
from seriatim.valuation.folder import FILED_TOTALS, POLICY_RESERVES
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.record import Record
from seriatim.valuation.reserving import floats_of
from seriatim.valuation.run import Run
from seriatim_kernels.assets import Floats

Comparison = tuple[str, Floats, Floats]
"""What is compared, as it is stored and as it comes out again."""


def allocation_problems(run: Run) -> Iterator[str]:
    if POLICY_RESERVES not in run.manifest.files:
        return
    rows = pl.scan_parquet(io.BytesIO(run.record.read(POLICY_RESERVES)))
    for column, figures in {"reserve": run.filed, f"{GROSS}reserve": run.gross}.items():
        if figures:
            reserves = figures.to_allocate(run.filed)
            sums = rows.group_by("segment").agg(total=pl.sum(column), size=pl.col(column).abs().sum())
            for name, total, size in sums.collect(engine="streaming").iter_rows():
                if not math.isclose(total, reserves[name][1] or 0, abs_tol=1e-9 * size + 1e-9):
                    yield f"{POLICY_RESERVES} ({column}) does not add up to the reserve of segment {name}."


async def filed_again(
    record: Record, extracts: Sequence[Extract], options: ClusterOptions
) -> list[Comparison]:
    """Work out from the in-force, once more, all that the filing took from it."""
    comparisons: list[Comparison] = []
    if FILED_TOTALS in record.manifest.files:
        stored, again = record.filed_totals, await total_for_filing(record, extracts, options)
        for key in sorted(stored | again):
            periods = max(len(totals[key].coarse) for totals in (stored, again) if key in totals)
            one, other = (floats_of(totals, *key, periods) for totals in (stored, again))
            comparisons.append((f"{FILED_TOTALS} ({', '.join(key)})", one, other))
    if POLICY_RESERVES in record.manifest.files:
        run = await abandonable(partial(Run.reserved, record.manifest, record, {}))
        with scratch_folder() as scratch:
            await allocate(run, extracts, path := scratch / POLICY_RESERVES, options)
            comparisons += await abandonable(partial(_worst_rows, record.read(POLICY_RESERVES), path))
    return comparisons


def _worst_rows(stored: bytes, path: Path) -> list[Comparison]:
    """For each amount, the row that differs most, beside the largest as a scale. One column at a time."""
    comparisons = []
    for column in pl.scan_parquet(path).select(pl.col(pl.Float64)).collect_schema():
        one, other = (
            pl.read_parquet(file, columns=[column]).to_series().fill_null(0).to_numpy()
            for file in (io.BytesIO(stored), path)
        )
        rows = [abs(one - other).argmax(), abs(other).argmax()]
        comparisons.append((f"{POLICY_RESERVES} ({column})", one[rows], other[rows]))
    return comparisons
