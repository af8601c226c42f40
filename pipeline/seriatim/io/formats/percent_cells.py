"""Find the cells of a workbook that show as percents. Such a cell shows 5% but holds 0.05."""

import re
import zipfile
from collections.abc import Collection
from xml.etree import ElementTree

import polars as pl

from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.parts import ROW, Part

_BUILT_IN_FORMATS = {"9", "10"}  # These are 0% and 0.00%.
_NUMBER_CELL = re.compile(
    rb"<(?:\w+:)?c (?=[^>]*\br=.[A-Z]+(\d+))(?=[^>]*\bs=.(\d+))(?![^>]*\bt=.[^n])[^>]*[^/]>"
    rb"(?:<[^>]*f\b[^>]*>[^<]*){0,2}<(?:\w+:)?v>([^<]+)"
)


def require_plain_numbers(part: Part, header: str, setting: str) -> None:
    """Refuse a setting that divides a workbook's column by 100, if its first cells show as percents."""
    if part.origin and part.origin.lower().endswith((".xlsx", ".xlsm")) and header in part.columns:
        cells = part.read([header], 0, 1000).select(ROW, pl.col(header).cast(pl.Float64, strict=False))
        fractions = cells.filter(pl.col(header).abs().is_between(0, 1, "none"))
        if has_percent_cells(part.origin, set(fractions.rows())):
            raise InputError(
                f"{setting}: column {header} of {part.name} seems to be formatted as percents, so the "
                "workbook holds 5% as 0.05 already; do not divide it by 100"
            )


def has_percent_cells(location: str, cells: Collection[tuple[int, float]]) -> bool:
    """Return whether a file is a workbook that formats any of these rows' values as a percent.

    Only the formats of .xlsx are read. In another workbook, values that are all 1 or less are the sign.
    """
    with storage.open_binary(location) as stream:
        if not cells or (magic := stream.read(4)) not in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            return False
        if magic.startswith(b"PK"):
            with zipfile.ZipFile(stream) as archive:
                if "xl/styles.xml" in archive.namelist():
                    styles = _percent_styles(ElementTree.fromstring(archive.read("xl/styles.xml")))
                    sheets = filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, archive.namelist())
                    found = (
                        cell.groups()
                        for sheet in sheets
                        for cell in _NUMBER_CELL.finditer(archive.read(sheet))
                    )
                    return bool(styles) and any(
                        int(style) in styles and (int(row), float(value)) in cells
                        for row, style, value in found
                    )
    return all(abs(value) <= 1 for _, value in cells)


def _percent_styles(styles: ElementTree.Element) -> set[int]:
    # A percent sign that is quoted or escaped is only text, and scales nothing.
    own = {
        each.get("numFmtId")
        for each in styles.iterfind("{*}numFmts/*")
        if "%" in re.sub(r'"[^"]*"|[\\_].', "", each.get("formatCode", ""))
    }
    formats = enumerate(styles.iterfind("{*}cellXfs/*"))
    return {style for style, each in formats if each.get("numFmtId") in own | _BUILT_IN_FORMATS}
