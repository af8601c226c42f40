import polars as pl
import pytest
import xlsxwriter

from seriatim.errors import InputError
from seriatim.io.cells import Kind
from seriatim.io.format import FileFormat
from seriatim.io.tables import read_header

KINDS = {"policy_id": Kind.TEXT, "face_amount": Kind.NUMBER}
# Three tables, side by side and one above another, which start at C3.
CELLS = [
    ["policy_id", "face_amount", None, "policy_id", "face_amount"],
    ["A", 1.234567890123, None, "X", 7],
    ["B", 2, None, "Y", 8],
    [None] * 5,
    ["policy_id", "face_amount", None, None, None],
    ["C", 3, None, None, None],
]
RANGES = {
    "C3:D5": [("A", 1.234567890123, 4), ("B", 2, 5)],
    "$f$3:$g$4": [("X", 7, 4)],
    "F:G": [("X", 7, 4), ("Y", 8, 5)],
    "A7:D": [("C", 3, 8)],
    "C3:C5,G3:G5": [("A", 7, 4), ("B", 8, 5)],
}


@pytest.fixture
def book(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        sheet, other = book.add_worksheet("Our rates"), book.add_worksheet("Other")
        for row, cells in enumerate(CELLS, 2):
            sheet.write_row(row, 2, cells)
        other.write("B2", "Title")
        book.define_name("Lower", "='Our rates'!$C$7:$D$8")
        book.define_name("Moving", "=OFFSET(Other!$B$2,1,1)")
    return tmp_path / "book.xlsx"


@pytest.mark.parametrize("cells", RANGES)
def test_a_range_holds_one_of_many_tables(read, save, book, cells):
    text = "\n\n" + "".join(",," + ",".join(str(cell or "") for cell in row) + "\n" for row in CELLS)
    for file in (book, save(text)):
        assert read(file, KINDS, sheet="our rates", range=cells).drop("_file").rows() == RANGES[cells]


@pytest.mark.parametrize("name", ["lower", "'Our rates'!C7:D8"])
def test_a_range_may_be_named(read, book, name):
    table = read(book, KINDS, range=name)
    assert (table.drop("_file").rows(), table["_file"][0]) == ([("C", 3, 8)], f"book.xlsx ({name})")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"range": "Upper"}, "no range Upper.*Lower, Moving"),
        ({"range": "D5:C3"}, "no range D5:C3"),
        ({"range": "Moving"}, "OFFSET.*not one block"),
        ({"range": "Lower", "sheet": "Other"}, 'on sheet "Our rates", not "Other"'),
        ({"range": "K1:L9", "sheet": "Other"}, "empty in K1:L9"),
    ],
)
def test_a_range_that_is_not_there_is_refused(read, book, settings, message):
    with pytest.raises(InputError, match=message):
        read(book, KINDS, **settings)


def test_a_range_is_never_ignored(read, save):
    for source in (pl.DataFrame({"policy_id": ["A"]}), save("policy_id\nA\n")):
        with pytest.raises(InputError, match="no range Lower"):
            read(source, range="Lower")


def test_a_tables_own_place_wins_over_its_files(book):
    format = FileFormat(**{"book.xlsx": {"sheet": "Other", "header_row": 4, "decimal": "."}})
    placed = format.at(sheet="Our rates", range="C3:D5").for_file(str(book))
    assert placed == FileFormat(sheet="Our rates", range="C3:D5", decimal=".")


def test_labels_are_kept_as_they_are_written(save):
    labels = read_header(save(",1,25+,lx,Lx\n40,1,2,3,4\n"), verbatim=True)
    assert labels == ["column_1", "1", "25+", "lx", "Lx"]


def test_columns_may_be_aligned_with_spaces(read, save):
    text = "Block, 2026\tRevised; 2\n\n  Policy ID   Face amount\n    007   250,000.5  \n      8   1\n"
    assert read(save(text), KINDS).drop("_file").rows() == [("007", 250000.5, 4), ("8", 1, 5)]
    with pytest.raises(InputError, match="row 7 has 1 cell for 2 columns"):
        read(save(text + "  9   2\n          10\n"), KINDS)
