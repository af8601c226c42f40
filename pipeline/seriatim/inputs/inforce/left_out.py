"""The control totals of the rows that `where` leaves out."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import polars as pl

from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.reading import reading
from seriatim_kernels.interface.inputs import LARGEST_AMOUNT


def unchecked_totals(extract: Extract, basis: Basis) -> dict[str, float]:
    """Return an extract's control totals. A missing count is taken as 1, and a missing amount as 0."""
    sums: dict[str, list[float]] = defaultdict(list)
    with reading(extract.part.name):
        for cells in map(extract.typed, extract.batches()):
            count = _values(cells, basis, "policy_count", 1)
            amounts = {key: count * _values(cells, basis, key, 0) for key in ("face_amount", "account_value")}
            for column in cells.with_columns(policies=count, **amounts).select("policies", *amounts):
                sums[column.name].append(math.fsum(column.to_numpy()))
    totals = {name: math.fsum(sums[name]) for name in ("policies", "face_amount", "account_value")}
    return {"rows": extract.part.rows, **totals}


def left_out_totals(extracts: Sequence[Extract]) -> dict[str, float]:
    """Return the totals over all files. There are none without `where`."""
    return {key: sum(extract.left_out[key] for extract in extracts) for key in extracts[0].left_out}


def left_out_note(where: str, totals: Mapping[str, float]) -> str:
    return (
        f"Left out by where ({' '.join(where.split())}): {totals['rows']:,.0f} rows, "
        f"{totals['policies']:,.2f} policies, face amount {totals['face_amount']:,.2f}, "
        f"account value {totals['account_value']:,.2f}"
    )


def _values(cells: pl.DataFrame, basis: Basis, key: str, otherwise: float) -> pl.Expr:
    """The cell, or else the value that the row's plan writes."""
    plans = pl.col("plan") if "plan" in cells.columns else pl.lit(basis.plans[0].name)
    written = {plan.name.strip().lower(): plan.values.get(key) for plan in basis.plans}
    of_plan = plans.str.to_lowercase().replace_strict(written, default=None, return_dtype=pl.Float64)
    cell = pl.col(key) if key in cells.columns else pl.lit(None, pl.Float64)
    return pl.coalesce(pl.when(cell.abs() <= LARGEST_AMOUNT).then(cell), of_plan, float(otherwise))
