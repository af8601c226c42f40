"""Turn the CSV and Excel exports of mort.soa.org into the XTbML that they were made from.

An export has rows of "Label:, value" about the table, and then for each part more such rows and a grid.
"""

import os
from contextlib import suppress
from xml.etree.ElementTree import Element, SubElement

from seriatim.errors import InputError
from seriatim.io.format import FileFormat
from seriatim.io.headers import FirstRows
from seriatim.io.tables import Source, read_rows

MOST_ROWS = 2_000  # A part has at most 201 ages, and only one or two parts can be used.
GRID_CORNER = "Row\\Column"
_CLASSIFICATION = {
    "Table Name:": "TableName",
    "Table Identity:": "TableIdentity",
    "Content Type:": "ContentType",
}


def read_export(source: Source, format: FileFormat) -> Element | None:
    """Return the root of a file's XTbML, or None if the file is no such export."""
    rows: FirstRows = {}
    if isinstance(source, str | os.PathLike):
        with suppress(InputError):  # The reader of plain tables meets the same problem, and reports it.
            rows = read_rows(source, format, MOST_ROWS)
    labels = {cells[0].strip() for cells in rows.values()}
    if not {GRID_CORNER, "Table #"} <= labels:
        return None

    root = Element("XTbML")
    about = SubElement(root, "ContentClassification")
    part, columns = Element("Table"), list[str]()
    for row in rows.values():
        label, *cells = (cell.strip() for cell in row)
        filled = list(filter(None, cells))
        if label == "Table #":
            part, columns = SubElement(root, "Table"), []
            part.extend([Element("MetaData"), Element("Values")])
        elif columns:
            _add_rates(part[1], label, columns, cells, is_two_way=len(part[0].findall("AxisDef")) > 1)
        elif label in _CLASSIFICATION:
            SubElement(about, _CLASSIFICATION[label]).text = "".join(filled)
        elif len(part) and label == GRID_CORNER:
            columns = filled
        elif len(part) and label == "Scaling Factor:":
            SubElement(part[0], "ScalingFactor").text = "".join(filled)
        elif len(part) and label.endswith("->id:"):
            for axis in filled:
                SubElement(SubElement(part[0], "AxisDef"), "AxisName").text = axis
    return root


def _add_rates(values: Element, age: str, columns: list[str], cells: list[str], is_two_way: bool) -> None:
    # Some ultimate parts declare a second axis, with the one duration at which they start.
    is_row = is_two_way and (len(columns) > 1 or columns[0] in ("0", "1"))
    axis = SubElement(values, "Axis", t=age) if is_row else values
    for position, cell in enumerate(cells):
        # A cell that has no column is given none, and so is refused.
        column = (columns[position] if is_row else age) if position < len(columns) else ""
        SubElement(axis, "Y", t=column).text = cell.replace(",", ".")
