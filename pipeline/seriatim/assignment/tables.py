"""The checks that the claims and the roster's tables share, on top of the common table reader."""

import re
import unicodedata
from collections.abc import Collection, Mapping

import polars as pl

from seriatim.errors import InputError
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults, faulty_cells
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source, read_header, read_table

MAX_TEXT_LENGTH = 1000
CATASTROPHE_HEADERS = r"catastroph|disaster|hurricane|^cat(_|$)|^(event|storm)(_(id|code|name|no|number))?$"
_DTYPES = {Kind.TEXT: pl.String, Kind.NUMBER: pl.Float64, Kind.DATE: pl.Date}


class InputTable:
    """An input table adds each cell that fails a check to `faults`.

    Args:
        source: The file or frame to read.
        label: What messages call the table.
        columns: The kind of each column. The first identifies a row, and one that the file lacks is blank.
        required: The columns that must be there and filled in.
        other_names: For an optional column, a pattern for headers that probably mean it. The table is refused
            if it has such a header instead, because passing over that column would switch a rule off.
    """

    def __init__(
        self,
        source: Source,
        label: str,
        columns: Mapping[str, Kind],
        required: Collection[str],
        format: FileFormat,
        faults: Faults,
        other_names: Mapping[str, str] | None = None,
    ) -> None:
        self._faults, self._id = faults, next(iter(columns))
        try:
            frame = read_table(
                source,
                columns,
                label=label,
                required=required,
                faults=faults,
                format=format,
                id_column=self._id,
                other_names=other_names,
            )
        except InputError as error:
            where = "under [format] in the roster's settings.toml (or give --date-order or --decimal)"
            hint = f". If it has no rows, it still needs its header: {','.join(required)}"
            problems = [problem.replace("under [format]", where) for problem in error.problems]
            raise InputError(*(p + hint if p.endswith("is empty") else p for p in problems)) from None
        self.absent = [name for name in columns if name not in frame.columns]
        self.frame = frame.with_columns(
            pl.lit(None, _DTYPES[columns[name]]).alias(name) for name in self.absent
        )
        self._unreadable = faults.rejects()

        unread = [name for name in read_header(source, expect=columns, format=format) if name not in columns]
        self.name = frame["_file"][0] if frame.height else label
        self.warnings = [f"{self.name}: columns not read: {', '.join(unread)}"] if unread else []

        self.require_filled(*required)
        for name in (name for name, kind in columns.items() if kind == Kind.TEXT):
            text = pl.col(name).str
            self.refuse(name, text.contains(r"\p{Cc}|^\s+$"), "holds a line break or an unseen character")
            self.refuse(name, text.len_chars() > MAX_TEXT_LENGTH, f"is over {MAX_TEXT_LENGTH:,} characters")

    def refuse(self, column: str, where: pl.Expr, problem: str) -> None:
        """Add a fault for each row in which the condition holds."""
        cells = faulty_cells(self.frame.filter(where), column, problem, id_column=self._id)
        # A cell that could not be read is null, but has been reported already.
        self._faults.add(
            cells.join(self._unreadable, ["file", "row", "column"], "anti", maintain_order="left")
        )

    def require_filled(self, *columns: str) -> None:
        for column in columns:
            self.refuse(column, pl.col(column).is_null(), "is blank; fill it in")

    def require_whole(self, column: str, low: int, high: int) -> None:
        number = pl.col(column)
        is_wrong = (number != number.floor()) | ~number.is_between(low, high)
        self.refuse(column, is_wrong, f"must be a whole number from {low:,} to {high:,}")

    def require_not_negative(self, column: str) -> None:
        self.refuse(column, pl.col(column) < 0, "cannot be negative")

    def require_list(self, column: str) -> None:
        self.refuse(column, pl.col(column).str.contains("[,;]"), "separate the items of a list with |")

    def require_period(self, first: str, last: str) -> None:
        self.refuse(last, pl.col(last) < pl.col(first), f"is before {first}")

    def drop_faulty_rows(self) -> None:
        faulty = self._faults.rejects().select(_file="file", _row="row")
        self.frame = self.frame.join(faulty, ["_file", "_row"], "anti", maintain_order="left")


def split_list(cell: str | None) -> list[str]:
    return [item.strip() for item in (cell or "").split("|") if item.strip()]


def lookalike_ids(written: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Map each unknown id to a known one from which it differs only in case, leading zeros or punctuation.

    Spreadsheets and typists make such changes, and the altered id must not pass for a new one.
    """
    unknown = sorted(id for id in written if id not in known)
    by_key = {_loose_key(id): id for id in sorted(known)} if unknown else {}
    return {id: by_key[key] for id in unknown if (key := _loose_key(id)) in by_key} if by_key else {}


def _loose_key(id: str) -> str:
    text = unicodedata.normalize("NFKC", id).casefold()
    text = re.sub(r"^(\d+)\.0$", r"\1", text)  # a column of whole numbers may have become floats
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):  # a number may have gained thousands separators
        text = text.replace(",", "")
    return " ".join(word.lstrip("0") or "0" for word in re.findall(r"[^\W\d_]+|\d+", text)) or text
