"""Proving the filed figures: `verify` rebuilds the summary's from the totals, and these check the rest."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from seriatim.execution.coordinator import abandonable
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.net_premium_rules import NPR_INTEREST
from seriatim.scratch import scratch_folder
from seriatim.valuation.filing.allocating import allocate
from seriatim.valuation.filing.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE
from seriatim.valuation.filing.reinsurance import GROSS
from seriatim.valuation.filing.totalling import total_for_filing
from seriatim.valuation.folder import FILED_TOTALS, POLICY_RESERVES
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.record import Record
from seriatim.valuation.reserving import floats_of
from seriatim.valuation.run import Run
from seriatim_kernels.assets import Floats
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.formulas.record import record as record_formulas
from seriatim_kernels.gross_premiums import not_fixed_at_issue, premium_formulas
from seriatim_kernels.products.term import term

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
    record: Record,
    extracts: Sequence[Extract],
    options: ClusterOptions,
    report_change: Callable[[str], None] = lambda _: None,
    same_reserves: bool = True,
) -> list[Comparison]:
    """Work out from the in-force, once more, all that the filing took from it.

    A figure that a later method moves goes to `report_change`, and is not compared. The reserves by policy
    are compared only if the segments still have the `same_reserves`.
    """
    comparisons: list[Comparison] = []
    changed = _premiums_once_assumed(record)
    for premiums in changed:
        if source := not_fixed_at_issue(premiums):
            report_change(
                f"The premiums of product {premiums.name} depend on {source}, so npr now refuses it. "
                f"The run's {FILED_TOTALS} matches its hash, but was not worked out again."
            )
            return comparisons
    if FILED_TOTALS in record.manifest.files:
        stored, again = record.filed_totals, await total_for_filing(record, extracts, options)
        for key in sorted(stored | again):
            periods = max(len(totals[key].coarse) for totals in (stored, again) if key in totals)
            one, other = (floats_of(totals, *key, periods) for totals in (stored, again))
            is_net_premium = key[1].removeprefix(GROSS) in (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM)
            if changed and is_net_premium and not np.allclose(one, other, rtol=1e-9):
                same_reserves = False
                report_change(
                    f"Segment {key[0]}: net premiums now follow the product's own premiums. Its {key[1]} was "
                    f"recorded as {one.item():,.2f}, and is now {other.item():,.2f}."
                )
            else:
                comparisons.append((f"{FILED_TOTALS} ({', '.join(key)})", one, other))
    if POLICY_RESERVES in record.manifest.files and same_reserves:
        run = await abandonable(partial(Run.reserved, record.manifest, record, {}))
        with scratch_folder() as scratch:
            await allocate(run, extracts, path := scratch / POLICY_RESERVES, options)
            comparisons += await abandonable(partial(_worst_rows, record.read(POLICY_RESERVES), path))
    return comparisons


def _premiums_once_assumed(record: Record) -> list[Formulas]:
    """Return the premium formulas that differ from term's, which the first method took to be term's."""
    products = record.projection.basis.products if record.manifest.method_version == 1 else ()
    return [
        premiums
        for product in products
        if NPR_INTEREST in product.inputs
        and (premiums := premium_formulas(product)).steps
        != premium_formulas(record_formulas(term, product.features)[0]).steps
    ]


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
