"""The `where` condition chooses the rows of the in-force that are valued."""

from collections.abc import Mapping
from datetime import date

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.io.cells import Kind, Reader, infer_format
from seriatim.io.faults import Faults, faulty_cells
from seriatim.io.format import FileFormat
from seriatim.io.parts import ROW, Part
from seriatim.io.sql import BLANK_AS, Expression


class Condition:
    """A `where` condition, which refuses the rows that it would keep or drop only by accident."""

    def __init__(self, sql: str, headers: Mapping[str, str], kinds: Mapping[str, Kind], on: date) -> None:
        self._expression = Expression.parse("where", sql, headers, Kind.FLAG, kinds, on)
        self._operands, self._literals = self._expression.operands, self._expression.literals

    def rows_kept(self, part: Part, format: FileFormat, faults: Faults) -> pl.Series:
        """Return whether each row meets the condition. A row that cannot be decided is added to `faults`."""
        readers = {}
        for kind in BLANK_AS:
            kinds = {operand.column: kind for operand in self._operands.values() if operand.kind == kind}
            [readers[kind]] = infer_format([part], kinds, format)
        batches = part.batches({operand.column for operand in self._operands.values()}, BATCH_ROWS)
        kept = [self._decide(raw, readers, part.name, faults) for raw in batches]
        return pl.concat([pl.Series(dtype=pl.Boolean), *kept])

    def _decide(self, raw: pl.DataFrame, readers: dict[Kind, Reader], file: str, faults: Faults) -> pl.Series:
        cells = self._expression.read(raw, readers.__getitem__)
        is_kept = self._evaluate(cells)
        for column, spelt in self._expression.respelt(cells, is_kept).items():
            problem = f"is spelt otherwise in where; name this spelling too, or compare lower({column})"
            rows = cells.select(ROW, spelt.alias(column)).drop_nulls()
            faults.add(faulty_cells(rows, column, problem, file=file))

        # An unreadable cell is no fault if its row is left out anyway, or if the condition names it as a
        # placeholder, as end = 'N/A' OR end > '2026-12-31' does.
        aliases = {(operand.kind, operand.column): alias for alias, operand in self._operands.items()}
        unreadable = pl.concat(
            reader.unreadable(raw, cells.select(**{name: aliases[kind, name] for name in reader.kinds}))
            for kind, reader in readers.items()
        )
        row = pl.col("row")
        is_placeholder = row.is_in(raw[ROW].filter(is_kept).implode()) & pl.col("value").is_in(self._literals)
        may_be_kept = row.is_in(raw[ROW].filter(is_kept.fill_null(True)).implode())
        faults.add(unreadable.filter(may_be_kept & ~is_placeholder.fill_null(False)))

        if is_kept.has_nulls():
            is_readable = ~raw[ROW].is_in(unreadable["row"].implode())
            self._report_blanks(cells.filter(is_kept.is_null() & is_readable), file, faults)
        return is_kept.fill_null(False)

    def _evaluate(self, cells: pl.DataFrame) -> pl.Series:
        is_kept = self._expression.evaluate(cells)
        if is_kept.dtype != pl.Boolean:
            raise InputError("where: it must be true or false for each row, as status = 'A' is.")
        return is_kept

    def _report_blanks(self, undecided: pl.DataFrame, file: str, faults: Faults) -> None:
        """Report the rows that SQL drops only for a blank, as status <> 'D' does. Few users intend that."""
        filled = (pl.col(alias).fill_null(BLANK_AS[each.kind]) for alias, each in self._operands.items())
        undecided = undecided.filter(self._evaluate(undecided.with_columns(filled)).fill_null(True))
        for column, alias in {operand.column: alias for alias, operand in self._operands.items()}.items():
            problem = (
                "is blank, so where cannot tell whether to keep the row; "
                f"add OR {column} IS NULL to keep such rows, or AND {column} IS NOT NULL to leave them out"
            )
            rows = undecided.filter(pl.col(alias).is_null())
            faults.add(faulty_cells(rows, column, problem, value=pl.col(alias), file=file))
