import re
import zipfile
from datetime import date

import openpyxl
import pytest
import xlsxwriter

from seriatim.errors import InputError
from seriatim.io.formats import workbook as limits

HEADER = ["Policy ID", "Issue Date", "Face Amount", "Lapse Rate"]
ROW = [7, date(2015, 3, 31), 250000, 0.05]


@pytest.fixture
def workbook(tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "block.xlsx")
        return tmp_path / "block.xlsx"

    return workbook


def test_cells_of_every_type_keep_their_values_and_rows(read, workbook):
    rows = [[], ["In-force"], HEADER, [7, date(2015, 3, 31), 1.234, 1.23456789012e-7], []]
    rows += [["007", 42094, "$250,000.00", 0.051], [8, "31MAR2015", 0.123456789012345, None]]
    table = read(workbook(Notes=[["Read me"]], Data=[[None, *row] for row in rows]))
    assert table.drop("_file").rows() == [
        ("7", date(2015, 3, 31), 1.234, 1.23456789012e-7, 4),
        ("007", date(2015, 3, 31), 250000.0, 0.051, 6),
        ("8", date(2015, 3, 31), 0.123456789012345, None, 7),
    ]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("#REF!", 'not a number.*row 3 .id 8, "#REF!"'),
        ("#N/A", "not a number.*#N/A"),
        (True, "not a number"),
        (date(2015, 1, 5), "not a number"),
        ("=D2*2", "D3 has never been calculated"),
    ],
)
def test_a_cell_that_is_no_number_is_never_blank(read, workbook, cell, message):
    with pytest.raises(InputError, match=message):
        read(workbook(Data=[HEADER, ROW, [8, date(2015, 3, 31), 1, cell]]))


def test_a_number_cell_is_not_reread_with_a_decimal_comma(read, workbook):
    with pytest.raises(InputError, match=r"row 2.*1\.234"):
        read(workbook(Data=[HEADER, [1, None, 1.234], [2, None, "2,5"]]), decimal=",")


def test_two_likely_sheets_need_a_choice(read, workbook):
    path = workbook(Term=[HEADER, ROW], Annuity=[HEADER, ["A1"]])
    with pytest.raises(InputError, match='Term, Annuity; set sheet = "Term"'):
        read(path)
    assert read(path, sheet="annuity")["policy_id"].to_list() == ["A1"]
    with pytest.raises(InputError, match='no sheet "Life"'):
        read(path, sheet="Life")


def test_empty_and_truncated_workbooks(read, workbook, save):
    with pytest.raises(InputError, match="is empty"):
        read(workbook())
    with pytest.raises(InputError, match="truncated or corrupt"):
        read(save(workbook(Data=[HEADER, ROW]).read_bytes()[:900], "cut.xlsx"))


def test_limits(read, workbook, monkeypatch):
    with pytest.raises(InputError, match="reaches XFD5003"):
        read(workbook(Data=[HEADER, ROW, *[[]] * 5000, {"XFD": 1}]))
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 10_000)
    with pytest.raises(InputError, match="unzipped; save the sheet as CSV"):
        read(workbook(Data=[HEADER, ROW]))


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if "worksheets/" in name else content)
    return path


def prefixed(xml):
    return re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x=")


@pytest.fixture
def with_formula(tmp_path):
    def with_formula(cell, value=0):
        with xlsxwriter.Workbook(tmp_path / "block.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row("A1", ["policy_id", "face_amount", "note"])
            sheet.write_row("A2", ["A", 5])
            sheet.write_formula(cell, "=250*1000", None, value)
            book.add_worksheet().write_formula("A1", "=1+1")
        return tmp_path / "block.xlsx"

    return with_formula


@pytest.mark.parametrize(
    "change", [bytes, prefixed, lambda xml: prefixed(xml.replace(b"<v>0</v></c></row>", b"</c></row>"))]
)
def test_a_formula_that_was_never_calculated_is_refused(read, with_formula, change):
    with pytest.raises(InputError, match="cell B2 has never been calculated"):
        read(rewritten(with_formula("B2"), change))


def test_formulas_that_have_results_or_are_not_read_do_no_harm(read, with_formula):
    assert read(with_formula("B2", 250_000))["face_amount"].to_list() == [250_000]
    assert read(with_formula("C2"))["face_amount"].to_list() == [5]


def test_a_newer_error_is_a_fault_of_its_cell(read, with_formula):
    def spilt(cell):
        return rewritten(with_formula(cell, "#N/A"), lambda xml: xml.replace(b"#N/A", b"#SPILL!"))

    with pytest.raises(InputError, match=r"is not a number.*row 2.*#SPILL!"):
        read(spilt("B2"))
    assert read(spilt("C2"))["face_amount"].to_list() == [5]


def test_days_counted_from_1904(read, tmp_path):
    day = date(2015, 3, 31)
    with xlsxwriter.Workbook(
        tmp_path / "mac.xlsx", {"date_1904": True, "default_date_format": "d/m/yyyy"}
    ) as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([HEADER[:2], [1, day], [2, (day - date(1904, 1, 1)).days]]):
            sheet.write_row(row, 0, cells)
    assert read(tmp_path / "mac.xlsx")["issue_date"].to_list() == [day, day]
