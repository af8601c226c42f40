"""What the reading layer refuses. docs/files.md states the same figures."""

CELL_CHARACTERS = 32_767  # as in Excel
LINE_CHARACTERS = 4_000_000
COLUMNS = 16_384  # as in Excel
TITLE_ROWS = 100
WORKBOOK_BYTES = 1_000_000_000  # unzipped; a sheet is held in memory whole
SHEET_CELLS = 50_000_000
SMALL_TEXT_BYTES = 50_000_000
