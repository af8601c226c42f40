"""The control totals of the rows that `where` leaves out."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from seriatim.inputs.basis import Basis
from seriatim.io.cells import Reader, as_text
from seriatim.io.files import reading
from seriatim.io.parts import ROW, Part
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT

BATCH_ROWS = 100_000


@dataclass(frozen=True)
class Extract:
    part: Part
    reader: Reader
    names: dict[str, str]
    """The columns that the model reads: our name, and the file's."""
    codes: dict[str, dict[str, str | bool | float]]
    percents: tuple[str, ...]
    left_out: dict[str, float] = field(default_factory=dict)
    """The control totals of the file's rows that `where` left out, which `part` does not hold."""

    @property
    def name(self) -> str:
        return self.part.name

    @property
    def rows(self) -> int:
        return self.part.rows

    @property
    def shared_location(self) -> str | None:
        """Where workers read the file, or None if Seriatim converted it on the client."""
        return None if self.part.converted else self.part.path

    def read(self, offset: int, length: int) -> pl.DataFrame:
        """Typed cells under our names. A blank or unreadable one is null."""
        return self.typed(self.raw(offset, length))

    def batches(self) -> Iterator[pl.DataFrame]:
        """Raw cells, a batch at a time."""
        return (self.raw(offset, BATCH_ROWS) for offset in range(0, self.part.rows, BATCH_ROWS))

    def raw(self, offset: int, length: int) -> pl.DataFrame:
        present = [name for name in self.reader.kinds if name in self.part.columns]
        return self.part.scan(offset, length).select(ROW, *present).collect(engine="in-memory").rechunk()

    def typed(self, raw: pl.DataFrame) -> pl.DataFrame:
        cells = self._decoded(raw)
        return pl.DataFrame([cells[ROW], *(cells[theirs].alias(ours) for ours, theirs in self.names.items())])

    def unreadable(self, raw: pl.DataFrame, typed: pl.DataFrame) -> pl.DataFrame:
        """Faults for the cells that hold something unreadable, with the columns under our names."""
        ours = {theirs: ours for ours, theirs in self.names.items()}
        cells = pl.DataFrame([typed[ROW], *(typed[name].alias(theirs) for theirs, name in ours.items())])
        faults = self.reader.unreadable(raw, cells, self.names["policy_id"])
        return faults.with_columns(pl.col("column").replace(ours)) if len(faults) else faults

    def _decoded(self, raw: pl.DataFrame) -> pl.DataFrame:
        cells = self.reader.typed(raw)
        for column in set(self.percents) & set(raw.columns):
            marked = raw.select(as_text(column, raw.schema[column]).str.contains("%")).to_series()
            cells = cells.with_columns(pl.when(marked).then(column).otherwise(_hundredths(pl.col(column))))
        for column, codes in self.codes.items():
            if column in raw.columns:
                code = raw.select(as_text(column, raw.schema[column]).str.to_lowercase()).to_series()
                meaning = code.replace_strict(codes, default=None, return_dtype=cells.schema[column])
                cells = cells.with_columns(meaning.fill_null(cells[column]).alias(column))
        return cells


def batches_of(extracts: Sequence[Extract]) -> Iterator[pl.DataFrame]:
    """Yield the in-force a batch at a time, with the columns that the model reads under its own names."""
    for extract in extracts:
        with reading(extract.name):
            yield from map(extract.typed, extract.batches())


def _hundredths(number: pl.Expr) -> pl.Expr:
    """By its digits, so that 5.1 gives the very float that 0.051 does."""
    return (number.cast(pl.String) + "e-2").cast(pl.Float64, strict=False).fill_null(number / 100)


def content_hash(typed: pl.DataFrame) -> str:
    """SHA-256 of the cells as read, which does not depend on the file's format or a library's version."""
    digest = hashlib.sha256()
    for name in sorted(set(typed.columns) - {ROW}):
        column = typed[name]
        digest.update(f"{name}\0{len(column)}\0".encode())
        if column.dtype == pl.String:
            words = column.fill_null("") if column.has_nulls() else column
            digest.update(words.str.join("\0").cast(pl.Binary).item())
        else:
            # Blanks become a number that no cell can hold, as readable cells are finite.
            numbers = column.cast(pl.Float64)
            numbers = numbers.fill_null(math.inf) if numbers.has_nulls() else numbers
            digest.update(np.ascontiguousarray(numbers.to_numpy(), "<f8").data)
    return digest.hexdigest()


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
