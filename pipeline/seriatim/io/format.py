"""The `[format]` settings say how to read an ambiguous file. The limits here apply to every file."""

import io
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

CELL_CHARACTERS, COLUMNS = 32_767, 16_384  # These are Excel's limits.
LINE_CHARACTERS = 4_000_000
TITLE_ROWS = 100
WORKBOOK_BYTES = 1_000_000_000  # The limit applies unzipped, since a sheet is held in memory whole.
SHEET_CELLS = 50_000_000
SMALL_TEXT_BYTES = 50_000_000

DateOrder = Literal["day-first", "month-first"]
DecimalMark = Literal[".", ","]


class FileFormat(BaseModel, frozen=True, extra="forbid"):
    """The `[format]` table of a valuation file, which says how to read files that are ambiguous.

    A setting that is left out is inferred from each file. If a file does not settle it, the file is refused
    with a message that names the setting.

    Attributes:
        date_order: Whether 01/02/2015 is "day-first" or "month-first".
        decimal: The decimal mark, which is "." or ",".
        two_digit_years_from: The first year that two digits can mean. With 1950, they mean 1950 to 2049.
        encoding: The encoding of text that is not UTF-8, UTF-16 or Windows-1252.
        separator: The character between the cells of a text file. A space stands for any run of spaces.
        sheet: The sheet of a workbook that holds the table.
        range: The table's cells with their header, such as "B4:F60", or a name that the workbook defines.
        header_row: The header's row, counted from 1. All the rows above it are skipped.
        columns: One file's header for each column that it does not call by Seriatim's name.
        derived: A Polars SQL expression for each column that is worked out from one file's others.
        files: Settings for the files whose paths end with each name, which override the others.

    Examples:
        >>> from seriatim.inputs.reading import FileFormat
        >>> format = FileFormat(decimal=".", files={"germany.csv": FileFormat(decimal=",")})
        >>> format.for_file("extracts/germany.csv").decimal
        ','
    """

    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    two_digit_years_from: int | None = Field(default=None, ge=1800, le=2100)
    encoding: str | None = None
    separator: str | None = Field(default=None, pattern=r"^[\t !#-~]$")
    sheet: str | None = None
    range: str | None = Field(default=None, min_length=1, max_length=500)
    header_row: int | None = Field(default=None, ge=1, le=10_000)
    columns: dict[str, str] | None = None
    derived: dict[str, str] | None = None
    files: dict[str, "FileFormat"] = {}

    def for_file(self, name: str) -> Self:
        """Return the settings that apply to one file."""
        path = "/" + name.replace("\\", "/").casefold()
        changes: dict[str, Any] = {"files": {}}
        for key in sorted(self.files, key=len):
            if path.endswith("/" + key.replace("\\", "/").removeprefix("./").lstrip("/").casefold()):
                changes |= self.files[key].model_dump(exclude_none=True, exclude={"files"})
        return self.model_copy(update=changes)

    def at(self, sheet: str | None = None, range: str | None = None) -> Self:
        """Return the settings for one table of a file, whose sheet or range replaces any that is set here."""
        if sheet is None and range is None:
            return self

        def place(format: FileFormat) -> dict[str, Any]:
            header_row = None if range else format.header_row
            return {"sheet": sheet or format.sheet, "range": range, "header_row": header_row}

        files = {name: format.model_copy(update=place(format)) for name, format in self.files.items()}
        return self.model_copy(update=place(self) | {"files": files})

    @model_validator(mode="before")
    @classmethod
    def _gather_files(cls, given: Any) -> Any:
        """Move each table that is written as `[format."name.csv"]` under `files`."""
        if not isinstance(given, dict):
            return given
        others = {key: value for key, value in given.items() if key not in cls.model_fields}
        files = {key: value for key, value in others.items() if isinstance(value, dict | FileFormat)}
        rest = {key: value for key, value in given.items() if key not in files}
        return rest | {"files": given.get("files", {}) | files} if files else given

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding} is not an encoding; try utf-8, utf-16 or cp1252") from None
        return encoding


DETECT = FileFormat()
