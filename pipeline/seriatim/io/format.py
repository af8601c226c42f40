"""The settings that settle what a file leaves in doubt: the `[format]` table of a valuation file."""

import io
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

CELL_CHARACTERS = 32_767  # as in Excel

LINE_CHARACTERS = 4_000_000

COLUMNS = 16_384  # as in Excel

TITLE_ROWS = 100

WORKBOOK_BYTES = 1_000_000_000  # unzipped; a sheet is held in memory whole

SHEET_CELLS = 50_000_000

SMALL_TEXT_BYTES = 50_000_000


DateOrder = Literal["day-first", "month-first"]

DecimalMark = Literal[".", ","]


class FileFormat(BaseModel):
    """Whatever is left out is worked out from the file, or else asked for."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    two_digit_years_from: int | None = Field(default=None, ge=1800, le=2100)
    encoding: str | None = None
    separator: str | None = Field(default=None, pattern=r"^[\t !#-~]$")
    sheet: str | None = None
    header_row: int | None = Field(default=None, ge=1, le=10_000)
    files: dict[str, "FileFormat"] = {}
    """Settings for single files, written `[format."name.csv"]`."""

    def for_file(self, name: str) -> Self:
        """These settings, overridden by those of each table that names the end of this file's path."""
        path = "/" + name.replace("\\", "/").casefold()
        changes: dict[str, Any] = {"files": {}}
        for key in sorted(self.files, key=len):
            if path.endswith("/" + key.replace("\\", "/").removeprefix("./").lstrip("/").casefold()):
                changes |= self.files[key].model_dump(exclude_none=True, exclude={"files"})
        return self.model_copy(update=changes)

    @model_validator(mode="before")
    @classmethod
    def _gather_files(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        files = {
            key: value
            for key, value in given.items()
            if key not in cls.model_fields and isinstance(value, dict | FileFormat)
        }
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
