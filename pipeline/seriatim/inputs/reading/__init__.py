"""The one way in for tables: files and frames become Parquet parts, and their cells become typed values."""

from seriatim.inputs.reading.encoding import read_text
from seriatim.inputs.reading.failures import reading
from seriatim.inputs.reading.format import FileFormat
from seriatim.inputs.reading.names import column_name, near_miss
from seriatim.inputs.reading.part import Part
from seriatim.inputs.reading.reader import Kind, Reader
from seriatim.inputs.reading.settling import settle
from seriatim.inputs.reading.sources import Source, is_source, open_parts, read_header, subset
from seriatim.inputs.reading.table import read_table

__all__ = [
    "FileFormat",
    "Kind",
    "Part",
    "Reader",
    "Source",
    "column_name",
    "is_source",
    "near_miss",
    "open_parts",
    "read_header",
    "read_table",
    "read_text",
    "reading",
    "settle",
    "subset",
]
