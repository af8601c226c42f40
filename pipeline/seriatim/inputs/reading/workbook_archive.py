"""What a workbook's own bytes say, and the library that reads its cells does not."""

import io
import re
import zipfile
from functools import partial

from seriatim.errors import InputError
from seriatim.inputs.reading import limits

UNCALCULATED = "#UNCALCULATED "
"""Starts the text that stands in for a formula with no result. The cell's address follows."""

# Some programs put a namespace before each tag, as in <x:c>.
_FORMULA_CELL = re.compile(
    rb"<(?P<space>(?:\w+:)?)c(?P<attributes>\s[^>]*)?>\s*<(?P=space)f\b[^>]*?(?:/>|>[^<]*</(?P=space)f>)\s*"
    rb"(?:<(?P=space)v\s*/>|<(?P=space)v>(?P<value>[^<]*)</(?P=space)v>)?\s*</(?P=space)c>"
)
_FROM_1904 = {
    "xl/workbook.xml": rb"""\bdate1904=["'](1|true)""",
    "content.xml": rb'null-date[^>]*"1904-01-01',
}


def prepared(name: str, content: bytes) -> bytes:
    """Refuse a workbook that is too large, and return it with error cells and uncalculated ones as text."""
    too_large = f"{name}: is over the limit for a workbook, {{}}; save the sheet as CSV"
    if len(content) > limits.WORKBOOK_BYTES:
        raise InputError(too_large.format(f"{limits.WORKBOOK_BYTES // 10**6:,} MB"))
    if not content.startswith(b"PK"):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.namelist()
        if "content.xml" not in members and not any(member.startswith("xl/") for member in members):
            raise InputError(f"{name}: is a zip archive and not a workbook; unzip it first")
        if sum(member.file_size for member in archive.infolist()) > limits.WORKBOOK_BYTES:
            raise InputError(too_large.format(f"{limits.WORKBOOK_BYTES // 10**6:,} MB unzipped"))
        # A program that cannot calculate stores 0 for each formula, and asks Excel to calculate on opening.
        zero_is_unknown = _holds(archive, "xl/workbook.xml", rb"""\bfullCalcOnLoad=["'](1|true)""")
        changed = {}
        for member in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, members):
            xml = archive.read(member)
            if extent := re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', xml[:4096]):
                width = sum((letter - 64) * 26**i for i, letter in enumerate(reversed(extent[1])))
                if width * int(extent[2]) > limits.SHEET_CELLS:
                    corner = (extent[1] + extent[2]).decode()
                    raise InputError(too_large.format(f"{limits.SHEET_CELLS:,} cells (it reaches {corner})"))
            marked = xml.replace(b' t="e"', b' t="str"')  # the library fails on newer errors, such as #SPILL!
            if re.search(rb"[<:]f[\s/>]", xml):
                marked = _FORMULA_CELL.sub(partial(_marked, zero_is_unknown), marked)
            if marked != xml:
                changed[member] = marked
        if not changed:
            return content
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as copy:
            for member in dict.fromkeys(members):
                copy.writestr(member, changed.get(member) or archive.read(member))
        return stream.getvalue()


def counts_from_1904(content: bytes) -> bool:
    """Return whether a workbook's day numbers start in 1904, as those of early Macs did."""
    if not content.startswith(b"PK"):
        return b"\x22\x00\x02\x00\x01\x00\x0e\x00\x02\x00" in content  # .xls: Date1904, then CalcPrecision
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.bin" in archive.namelist():  # .xlsb: the first flag of BrtWbProp
            flags = re.search(rb"(?s)\x99\x01[\x0c-\x7f](.)", archive.read("xl/workbook.bin"))
            return bool(flags and flags[1][0] & 1)
        return any(_holds(archive, member, pattern) for member, pattern in _FROM_1904.items())


def _holds(archive: zipfile.ZipFile, member: str, pattern: bytes) -> bool:
    return member in archive.namelist() and re.search(pattern, archive.read(member)) is not None


def _marked(zero_is_unknown: bool, cell: re.Match[bytes]) -> bytes:
    attributes, value, space = cell["attributes"] or b"", cell["value"], cell["space"]
    is_empty_text = b'"str"' in attributes and re.search(rb"[<:]v\s*/?>", cell[0])
    if (value or is_empty_text) and not (zero_is_unknown and value in (b"0", b"0.0")):
        return cell[0]
    address = re.search(rb"""\sr=["'](\w+)["']""", attributes)
    text = UNCALCULATED.encode() + (b"cell " + address[1] if address else b"one of its cells")
    position = address[0] if address else b""
    return b'<%bc%b t="str"><%bv>%b</%bv></%bc>' % (space, position, space, text, space, space)
