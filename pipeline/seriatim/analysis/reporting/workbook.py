"""The report's tables as a workbook: a sheet for each section, with numbers in full."""

import io
import math
import zipfile
from collections.abc import Sequence

from seriatim.analysis.extra import needs_report_extra
from seriatim.analysis.reporting.contents import Section
from seriatim.writing import MARK

with needs_report_extra():
    import xlsxwriter

NUMBER_FORMATS = {",.0f": "#,##0", ",.2f": "#,##0.00", ".2%": "0.00%"}
WIDEST_COLUMN = 70


def workbook_of(sections: Sequence[Section]) -> bytes:
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream, {"in_memory": True}) as book:
        title, header = book.add_format({"bold": True, "font_size": 13}), {"bold": True, "bottom": 1}
        numbers = {spec: book.add_format({"num_format": code}) for spec, code in NUMBER_FORMATS.items()}
        headers = [book.add_format(header | {"align": side}) for side in ("left", "right")]
        for section in sections:
            sheet, row, widths = book.add_worksheet(section.title), 0, dict[int, int]()
            for exhibit in (*section.exhibits, *section.folded):
                sheet.write_string(row, 0, exhibit.title, title)
                for column, (name, cells) in enumerate(zip(exhibit.header(), exhibit.table, strict=True)):
                    sheet.write_string(row + 1, column, name, headers[cells.dtype.is_numeric()])
                    for place, cell in enumerate(cells, row + 2):
                        if type(cell) in (int, float) and math.isfinite(cell):
                            sheet.write_number(
                                place, column, cell, numbers.get(exhibit.format_of(cells.name))
                            )
                        elif cell not in (None, ""):  # never `write`, which makes formulas and links of text
                            sheet.write_string(place, column, str(cell))
                for shown in (exhibit.header(), *exhibit.rows()):
                    widths |= {i: max(widths.get(i, 0), len(text)) for i, text in enumerate(shown)}
                row += len(exhibit.table) + 2
                for note in exhibit.notes:
                    sheet.write_string(row, 0, note)
                    row += 1
                row += 1
            for place, note in enumerate(section.notes, row):
                sheet.write_string(place, 0, note)
            for column, width in widths.items():
                sheet.set_column(column, column, min(width + 3, WIDEST_COLUMN))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.comment = MARK
    return stream.getvalue()
