"""Labels, bands, grids, filters and units, as the reader of assumption tables sees them."""

import math

import polars as pl
import pytest
import xlsxwriter

from seriatim import InputError
from seriatim.inputs.assumptions.labels import parse_band
from seriatim.inputs.assumptions.reader import TableReference, read_keyed

INF = math.inf


def read(tmp_path, text, **settings):
    (file := tmp_path / "table.csv").write_text(text, encoding="utf-8")
    reference = TableReference.parse({"file": file, "by": ["age", "year"]} | settings)
    return read_keyed(reference, "rate")


@pytest.mark.parametrize(
    ("labels", "inside", "outside"),
    [
        (["5", "05", "5.0", "Year 5", "PY5"], [5], [4, 5.5]),
        (["0-39", "0 \u2013 39", "0 to 39", "Ages 0-39"], [0, 39], [-1, 39.5]),
        (["40+", "40 +", "40 and over", ">=40", "\u2265 40"], [40, 1e9], [39.9]),
        ([">40", "over 40"], [40.1], [40]),
        (["<40", "Under 40"], [-1, 39.9], [40]),
        (["<=40", "up to 40", "40 and under"], [40], [40.1]),
        (["$100,000 - $249,999", "100k-249999"], [1e5, 249_999], [99_999, 250_000]),
        (["100k to under 1M", "100000-<1000000"], [1e5, 999_999.99], [1e6]),
        (["3%-4.1%", "3-4.1%"], [0.03, 0.041], [0.042]),
    ],
)
def test_a_band_holds_what_its_label_says(labels, inside, outside):
    for band in map(parse_band, labels):
        assert [band.low <= x < band.high for x in inside + outside] == [
            x in inside for x in inside + outside
        ]


@pytest.mark.parametrize("label", ["Ult", "5-Jan", "2026-01-05", "39-0", "100-250k", "1,5", "Total"])
def test_a_doubtful_label_is_no_band(label):
    assert parse_band(label) is None


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("age,year,rate\n0-39,1,0.051\n0-39,2+,0.04\n40+,1,0.03\n40+,2+,0\n", {}),
        ("Age;Year;Rate\n0-39;1;5,1%\n0-39;2+;4%\n40+;1;3%\n40+;2+;0\n", {}),
        ("age,1,2+\n0-39,0.051,0.04\n40+,0.03,0\n", {}),
        ("Lapses\n\n,1,2+\n0-39,51,40\n40+,30,0\n", {"across": "year", "unit": "per 1,000"}),
        ("Age \\ Year,1,2+\n0-39,5.1,4%\n40+,3,0\n", {"across": "year", "unit": "%"}),
        ("Age from,Age to,1,2+\n0,39,0.051,0.04\n40,,0.03,0\n", {}),
        (
            "x,basis,1,2+\n0-39,Best,0.051,0.04\n0-39,other,n/a,1\n40+,best ,0.03,0\n",
            {"where": {"basis": "BEST"}, "columns": {"age": "x"}},
        ),
    ],
)
def test_each_layout_gives_the_same_rows(tmp_path, text, settings):
    rows = read(tmp_path, text, **settings).select("age", "age_low", "year_low", "value")
    assert rows.rows() == [
        ("0-39", 0, 1, 0.051),
        ("0-39", 0, 2, 0.04),
        ("40+", 40, 1, 0.03),
        ("40+", 40, 2, 0),
    ]


@pytest.mark.parametrize(
    ("text", "settings", "problem"),
    [
        ("0-39,30,40\n40+,20,10\n", {"across": "year"}, "Check that the first row is the header"),
        (",1,2\n1,0.1,0.2\n", {}, 'write across = "year"'),
        ("age,year,q\n1,1,0.1\n", {}, 'name the values\' header with column = "..."'),
        ("age,year,Rate (%)\n1,1,0.5\n", {"column": "Rate (%)"}, "names a unit"),
        ("age,1,2\n1,5%,0.5\n", {}, "has no percent sign, though other cells do"),
        ("age,1,2\n1,5%,4%\n", {"unit": "per 1000"}, "has a percent sign"),
        ("age,1,2\n1,0.1,#REF!\n", {}, "is not a number"),
        ("set,age,1,2\na,1,0,0\n,2,0,0\n", {"where": {"set": "a"}}, "unmerge"),
        ("set,age,1,2\na,1,0,0\n", {"where": {"set": "b"}}, "no row has b in column set; it has a"),
        ("age,1,2\n1,0,0\n", {"where": "set = 'a'"}, "write where = {"),
        ("age,1,2\n1,0,0\n", {"units": "percent"}, "did you mean unit"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, text, settings, problem):
    with pytest.raises(InputError) as raised:
        read(tmp_path, text, **settings)
    assert problem in str(raised.value)


@pytest.mark.parametrize("code", ["0%", "0.0%"])
def test_cells_formatted_as_percents_are_not_divided_again(tmp_path, code):
    with xlsxwriter.Workbook(file := tmp_path / "book.xlsx") as book:
        for name, values, shown in [("Shown", [1.1, 0.05], code), ("Typed", [110, 5], '0.0"%"')]:
            sheet = book.add_worksheet(name)
            sheet.write_row("B2", ["age", "rate"])
            sheet.write_column("B3", [1, 2])
            sheet.write_column("C3", values, book.add_format({"num_format": shown}))

    def values(**settings):
        reference = TableReference.parse({"file": file, "by": "age", "range": "B2:C4"} | settings)
        return read_keyed(reference, "rate")["value"].to_list()

    assert values(sheet="Shown") == values(sheet="Typed", unit="percent") == [1.1, 0.05]
    with pytest.raises(InputError, match="formatted as percents"):
        values(sheet="Shown", unit="percent")


def test_a_frame_is_a_table():
    frame = pl.DataFrame({"age": [1], "1": [0.1], "2+": [0.2]})
    rows = read_keyed(TableReference.parse({"file": frame, "by": ["age", "year"]}), "rate")
    assert rows.select("year", "year_high", "value").row(1) == ("2+", INF, 0.2)
