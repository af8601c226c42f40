"""Exact totals by segment and measure, and the Parquet that holds them."""

import hashlib
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from seriatim_kernels.exact import FINE_BITS, ExactSums

Totals = dict[tuple[str, str], ExactSums]
"""By segment and measure."""


_SEAL = b"seriatim-sha256:"

_BLANK = b"0" * 64

_SCHEMA: dict[str, Any] = {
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


def exact_totals(rows: pl.DataFrame, columns: Sequence[str]) -> Totals:
    """Of figures by policy, for each `segment` that has any."""
    totals = {}
    for column in columns:
        units = (pl.col(column) * 2.0**FINE_BITS).round().cast(pl.Int128).sum()
        for segment, total in rows.drop_nulls(column).group_by("segment").agg(units).iter_rows():
            totals[segment, column] = ExactSums.of(total)
    return totals


def totals_hash(totals: Totals) -> str:
    """SHA-256 of the numbers themselves, whatever library wrote them."""
    digest = hashlib.sha256()
    for key in sorted(totals):
        digest.update(repr((key, totals[key].coarse.shape)).encode())
        for limb in (totals[key].coarse, totals[key].fine):
            digest.update(np.ascontiguousarray(limb, "<i8").data)
    return digest.hexdigest()


def to_parquet(totals: Totals, labels: dict[str, str]) -> bytes:
    """A file that holds its own SHA-256, so that any damage shows before it is parsed."""
    rows = [
        pl.select(
            segment=pl.lit(segment),
            measure=pl.lit(measure),
            periods=pl.lit(sums.coarse.shape[0], pl.Int64),
            scenarios=pl.lit(sums.coarse.shape[1], pl.Int64),
            coarse=pl.Series(sums.coarse.ravel()).implode(),
            fine=pl.Series(sums.fine.ravel()).implode(),
        )
        for (segment, measure), sums in sorted(totals.items())
    ]
    stream = io.BytesIO()
    table = pl.concat([pl.DataFrame(schema=_SCHEMA), *rows])
    table.write_parquet(
        stream, compression="lz4", statistics=False, metadata=labels | {"seal": (_SEAL + _BLANK).decode()}
    )
    put_seal(stream.getbuffer())
    return stream.getvalue()


def put_seal(content: memoryview) -> None:
    seal = len(content) - len(footer := bytes(content[-65536:])) + footer.rindex(_SEAL) + len(_SEAL)
    content[seal : seal + len(_BLANK)] = _BLANK
    content[seal : seal + len(_BLANK)] = hashlib.sha256(content).hexdigest().encode()


def labels_of(content: bytes) -> dict[str, str] | None:
    """With the whole file's hash as `sha256`, since checking the seal all but gives it. None if damaged."""
    seal = content.rfind(_SEAL) + len(_SEAL)
    recorded = content[seal : seal + len(_BLANK)]
    digest = hashlib.sha256(memoryview(content)[:seal])
    whole = digest.copy()
    whole.update(memoryview(content)[seal:])
    digest.update(_BLANK)
    digest.update(memoryview(content)[seal + len(_BLANK) :])
    if not re.fullmatch(rb"[0-9a-f]{64}", recorded) or digest.hexdigest().encode() != recorded:
        return None
    return pl.read_parquet_metadata(io.BytesIO(content)) | {"sha256": whole.hexdigest()}


def from_parquet(content: bytes) -> Totals:
    table = pl.read_parquet(io.BytesIO(content))
    keys = zip(*(table[name] for name in ("segment", "measure", "periods", "scenarios")), strict=True)
    return {
        (segment, measure): ExactSums(
            *(table[limb][row].to_numpy().reshape(periods, scenarios) for limb in ("coarse", "fine"))
        )
        for row, (segment, measure, periods, scenarios) in enumerate(keys)
    }
