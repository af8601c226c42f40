"""Exact totals by basis, segment and measure, and the sealed Parquet file that holds them.

The file's columns, its seal and `totals_hash` are part of the stored format of a run.
"""

import hashlib
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim_kernels.exact import FINE_BITS, ExactSums

Totals = dict[tuple[str, str], ExactSums]
"""Sums over policies are keyed by segment and measure. Each is by period and scenario."""
TotalsByBasis = dict[str, Totals]
"""A basis is one way of valuing the rows: net of reinsurance, ceded, gross, or under a shock."""
NET, CEDED, GROSS = "net", "ceded", "gross"
PRESCRIBED, PRESCRIBED_CEDED = "prescribed", "prescribed_ceded"  # These are VM-21's standard projection.

_SEAL = b"seriatim-sha256:"
_BLANK = b"0" * 64
_SCHEMA: dict[str, Any] = {
    "basis": pl.String,
    "segment": pl.String,
    "measure": pl.String,
    "periods": pl.Int64,
    "scenarios": pl.Int64,
    "coarse": pl.List(pl.Int64),
    "fine": pl.List(pl.Int64),
}


def add_into(totals: Totals, more: Totals) -> None:
    for key, sums in more.items():
        totals[key] = totals[key] + sums if key in totals else sums


def add_bases_into(totals: TotalsByBasis, more: TotalsByBasis) -> None:
    for basis, each in more.items():
        add_into(totals.setdefault(basis, {}), each)


def floats_of(totals: Totals, segment: str, measure: str, periods: int) -> NDArray[np.float64]:
    """Return one total by period and scenario. Periods that no policy reaches hold 0."""
    return totals.get((segment, measure), ExactSums.zeros(0)).over(periods).floats()


def sum_policies(policies: pl.DataFrame, columns: Sequence[str]) -> Totals:
    """Return the exact sum of each of these columns, for each `segment` that has a value in it."""
    totals = {}
    for column in columns:
        units = (pl.col(column) * 2.0**FINE_BITS).round().cast(pl.Int128).sum()
        for segment, total in policies.drop_nulls(column).group_by("segment").agg(units).iter_rows():
            totals[segment, column] = ExactSums.of(total)
    return totals


def flattened(totals: TotalsByBasis) -> Totals:
    """Return all bases together, with each but the net one as a prefix of its measures."""
    return {
        (segment, measure if basis == NET else f"{basis}_{measure}"): sums
        for basis, each in totals.items()
        for (segment, measure), sums in each.items()
    }


def totals_hash(totals: TotalsByBasis) -> str:
    """Return the SHA-256 of the numbers themselves, whatever library wrote them."""
    digest = hashlib.sha256()
    for key, sums in sorted(flattened(totals).items()):
        digest.update(repr((key, sums.coarse.shape)).encode())
        for limb in (sums.coarse, sums.fine):
            digest.update(np.ascontiguousarray(limb, "<i8").data)
    return digest.hexdigest()


def to_parquet(totals: TotalsByBasis, labels: dict[str, str]) -> bytes:
    """Return the totals as a file that holds its own SHA-256, so that damage shows before it is parsed."""
    rows = [
        pl.select(
            basis=pl.lit(basis),
            segment=pl.lit(segment),
            measure=pl.lit(measure),
            periods=pl.lit(sums.coarse.shape[0], pl.Int64),
            scenarios=pl.lit(sums.coarse.shape[1], pl.Int64),
            coarse=pl.Series(sums.coarse.ravel()).implode(),
            fine=pl.Series(sums.fine.ravel()).implode(),
        )
        for basis in sorted(totals)
        for (segment, measure), sums in sorted(totals[basis].items())
    ]
    stream = io.BytesIO()
    table = pl.concat([pl.DataFrame(schema=_SCHEMA), *rows])
    metadata = labels | {"seal": (_SEAL + _BLANK).decode()}
    table.write_parquet(stream, compression="lz4", statistics=False, metadata=metadata)
    put_seal(stream.getbuffer())
    return stream.getvalue()


def from_parquet(content: bytes) -> TotalsByBasis:
    """Return the totals in a file that `to_parquet` wrote."""
    table = pl.read_parquet(io.BytesIO(content))
    totals: TotalsByBasis = {NET: {}}
    keys = table.select("basis", "segment", "measure", "periods", "scenarios").iter_rows()
    for row, (basis, segment, name, periods, scenarios) in enumerate(keys):
        limbs = (table[limb][row].to_numpy().reshape(periods, scenarios) for limb in ("coarse", "fine"))
        totals.setdefault(basis, {})[segment, name] = ExactSums(*limbs)
    return totals


def put_seal(content: memoryview) -> None:
    """Write the file's SHA-256 into its metadata. The hash is that of the file with zeros in its place."""
    footer = bytes(content[-65536:])
    seal = len(content) - len(footer) + footer.rindex(_SEAL) + len(_SEAL)
    content[seal : seal + len(_BLANK)] = _BLANK
    content[seal : seal + len(_BLANK)] = hashlib.sha256(content).hexdigest().encode()


def labels_of(content: bytes) -> dict[str, str] | None:
    """Return a sealed file's labels, with its own hash as `sha256`, or None if it is damaged."""
    seal = content.rfind(_SEAL) + len(_SEAL)
    recorded = content[seal : seal + len(_BLANK)]
    digest = hashlib.sha256(memoryview(content)[:seal])
    whole = digest.copy()  # The two hashes share the work on everything before the seal.
    whole.update(memoryview(content)[seal:])
    digest.update(_BLANK)
    digest.update(memoryview(content)[seal + len(_BLANK) :])
    if not re.fullmatch(rb"[0-9a-f]{64}", recorded) or digest.hexdigest().encode() != recorded:
        return None
    return pl.read_parquet_metadata(io.BytesIO(content)) | {"sha256": whole.hexdigest()}
