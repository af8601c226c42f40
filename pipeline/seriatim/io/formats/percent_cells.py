"""Find the cells of a workbook that show as percents. Such a cell shows 5% but holds 0.05."""

import re
import zipfile
from collections.abc import Collection
from xml.etree import ElementTree

from seriatim.io import storage

_BUILT_IN_FORMATS = {"9", "10"}  # These are 0% and 0.00%.
_NUMBER_CELL = re.compile(
    rb"<(?:\w+:)?c (?=[^>]*\br=.[A-Z]+(\d+))(?=[^>]*\bs=.(\d+))(?![^>]*\bt=.[^n])[^>]*[^/]>"
    rb"(?:<[^>]*f\b[^>]*>[^<]*){0,2}<(?:\w+:)?v>([^<]+)"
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
                    return any(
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
