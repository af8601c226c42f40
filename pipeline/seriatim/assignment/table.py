"""A claims or roster table from the shared reader, with the checks that they have in common."""

from collections.abc import Collection, Mapping
from typing import Any

import polars as pl

from seriatim.errors import InputError
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source, read_header, read_table

LONGEST_TEXT = 1000

CATASTROPHE = r"catastroph|disaster|hurricane|^cat(_|$)|^(event|storm)(_(id|code|name|no|number))?$"


class Table:
    """Every column of `kinds` is there, blank if the file lacks it. The first column names the row."""

    def __init__(
        self,
        source: Source,
        label: str,
        kinds: Mapping[str, Kind],
        required: Collection[str],
        format: FileFormat,
        faults: Faults,
        other_names: Mapping[str, str],
    ) -> None:
        self._faults, self._id = faults, next(iter(kinds))
        try:
            read = read_table(
                source,
                kinds,
                label=label,
                required=required,
                faults=faults,
                format=format,
                id_column=self._id,
                other_names=other_names,
            )
        except InputError as error:
            where = "under [format] in the roster's settings.toml (or give --date-order or --decimal)"
            problems = [problem.replace("under [format]", where) for problem in error.problems]
            header = f". If it has no rows, it still needs its header: {','.join(required)}"
            raise InputError(
                *(problem + header * problem.endswith("is empty") for problem in problems)
            ) from None
        self.present = set(read.columns)
        absent = [name for name in kinds if name not in self.present]
        self.frame = read.with_columns(pl.lit(None, _BLANK[kinds[name]]).alias(name) for name in absent)
        self._unreadable = faults.rejects()

        unread = [name for name in read_header(source, expect=kinds, format=format) if name not in kinds]
        file = read["_file"][0] if read.height else label
        self.warnings = [f"{file}: columns not read: {', '.join(unread)}"] if unread else []

        self.require(*required)
        for name, kind in kinds.items():
            if kind == Kind.TEXT:
                text = pl.col(name)
                self.refuse(
                    name, text.str.contains(r"\p{Cc}|^\s+$"), "holds a line break or an unseen character"
                )
                self.refuse(name, text.str.len_chars() > LONGEST_TEXT, f"is over {LONGEST_TEXT:,} characters")

    def refuse(self, column: str, where: pl.Expr, problem: str) -> None:
        cells = self.frame.filter(where).select(
            file="_file",
            row="_row",
            id=self._id,
            column=pl.lit(column),
            value=pl.col(column).cast(pl.String),
            problem=pl.lit(problem),
        )
        # A cell that could not be read is null, but has been reported already.
        self._faults.add(
            cells.join(self._unreadable, ["file", "row", "column"], "anti", maintain_order="left")
        )

    def require(self, *columns: str) -> None:
        for column in columns:
            self.refuse(column, pl.col(column).is_null(), "is blank; fill it in")

    def whole(self, column: str, least: int, most: int) -> None:
        number = pl.col(column)
        wrong = (number != number.floor()) | ~number.is_between(least, most)
        self.refuse(column, wrong, f"must be a whole number from {least:,} to {most:,}")

    def amount(self, column: str) -> None:
        self.refuse(column, pl.col(column) < 0, "cannot be negative")

    def listing(self, column: str) -> None:
        self.refuse(column, pl.col(column).str.contains("[,;]"), "separate the items of a list with |")

    def period(self, first: str, last: str) -> None:
        self.refuse(last, pl.col(last) < pl.col(first), f"is before {first}")

    def drop_faulty(self) -> None:
        faulty = self._faults.rejects().select(_file="file", _row="row")
        self.frame = self.frame.join(faulty, ["_file", "_row"], "anti", maintain_order="left")

    def rows(self, *columns: str) -> list[tuple[Any, ...]]:
        return self.frame.select(columns).rows()


_BLANK = {Kind.TEXT: pl.String, Kind.NUMBER: pl.Float64, Kind.DATE: pl.Date}


def items(cell: str | None) -> list[str]:
    return [item.strip() for item in (cell or "").split("|") if item.strip()]
