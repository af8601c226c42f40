from datetime import date

import openpyxl
import pytest

from seriatim.errors import InputError
from seriatim.inputs.reading import limits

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
