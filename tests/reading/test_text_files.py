import gzip
from datetime import date

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seriatim.errors import InputError
from seriatim.io.files import read_text
from seriatim.io.formats import delimited
from seriatim.io.tables import open_parts, read_header

CLEAN = """policy_id,issue_date,face_amount,lapse_rate
007,2015-03-31,250000,0.051
Peña,2016-01-02,1234.5,0.05
"""
POLICIES = [("007", date(2015, 3, 31), 250000.0, 0.051), ("Peña", date(2016, 1, 2), 1234.5, 0.05)]


def dated(first, second):
    return CLEAN.replace("2015-03-31", first).replace("2016-01-02", second)


FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("250000", "250.000"),
    "a comma in a header between semicolons": CLEAN.replace(",", ";").replace("face_", "Face, "),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "Ctrl-Z": CLEAN + "\x1a",
    "no last line end": CLEAN.strip(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzipped UTF-16": gzip.compress(CLEAN.encode("utf-16")),
    "headers": CLEAN.replace(CLEAN.split()[0], "Policy ID,ISSUEDATE,Face Amount ($), lapse-rate "),
    "title rows": "In-force extract\nIssue date,to 2026\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n") + "  \n",
    "margins": "".join(f",{line},\n" for line in CLEAN.split()),
    "trailing commas under the header": CLEAN.replace("0.051", "0.051,").replace("0.05\n", "0.05,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": CLEAN.replace("250000", ' "250,000"'),
    "currency": CLEAN.replace("250000", '"$250,000.00"'),
    "percents": CLEAN.replace("0.051", "5.1%").replace("0.05", "5%"),
    "quotes after spaces at the start of a line": CLEAN.replace("007", '  "007"'),
    "guarded id": CLEAN.replace("007", '="007"'),
    "compact dates": dated("20150331", "20160102"),
    "SAS dates": dated("31MAR2015", "02JAN2016:00:00:00"),
    "US dates": dated("3/31/2015", "1/2/2016"),
    "European dates": dated("31.03.2015", "02.01.2016"),
    "Excel dates": dated("42094", "42371"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, save, form):
    assert read(save(FORMS[form])).drop("_file", "_row").rows() == POLICIES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        (CLEAN + "9,2015-03-31\n", "row 4 has 2 cells for 4 columns"),
        (CLEAN + "9,2015-03-31,250,000,0.1\n", "row 4 has 5 cells for 4 columns"),
        (CLEAN.replace("250000", "250,000"), "row 2 has 5 cells"),
        (CLEAN.replace("0.051", '"0.051'), "row 2: a quotation mark"),
        (CLEAN.replace("250000", '"250"000'), "row 2: a quotation mark"),
        (CLEAN.replace("007", '"').replace("Peña", '"'), "joins 2 rows"),
        (CLEAN + "Total,,251234.5,\n", "row of totals"),
        ("1,2014-01-01,5,0.1\n" + CLEAN, "row 1 looks like data.*header_row = 2"),
        (CLEAN.replace("lapse_rate", "Policy ID"), "both mean policy_id"),
        (CLEAN.replace("lapse_rate", "lapse_rte"), "did you mean lapse_rate"),
        (CLEAN.replace("lapse_rate", "Lapse rate (%)"), "did you mean lapse_rate"),
        (CLEAN.replace("policy_id", "contract"), "has no column policy_id; its columns are contract"),
        (CLEAN.replace("007", "1.23457E+11"), "lost digits"),
        (CLEAN + "x" * 40_000 + ",,,\n", "row 4, column policy_id.*32,767"),
        ("x" * 5_000_000, "a line is over the limit"),
        (gzip.compress(CLEAN.encode())[:-12], "truncated or corrupt"),
        (bytes(range(256)) * 9, "is not text"),
        (dated("1/2/2015", "3/4/2016"), 'fits both.*date_order = "day-first"'),
        (dated("31/3/2015", "1/22/2016"), "is day-first, but .* is month-first"),
        (dated("31-Mar-15", "2-Jan-16"), "two_digit_years_from"),
        ("policy_id;face_amount\n1;250.000\n", '"250.000" .row 2.*decimal = '),
        ('policy_id,face_amount\n1,"1,025"\n', "decimals or thousands"),
        ('policy_id,face_amount\n1,1.025\n2,"1,5"\n', "decimal point, but .* decimal comma"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_faulty_or_ambiguous_file_is_refused_with_its_cause(read, save, content, message):
    with pytest.raises(InputError, match=f"block.csv.*{message}"):
        read(save(content))


def test_settings_settle_doubts_and_one_file_can_differ(read, save):
    content = "policy_id;issue_date;face_amount\n1;1/2/55;250.000\n"
    save(content, "all/us.csv")
    folder = save(content, "all/de.csv").parent
    german = {"de.csv": {"date_order": "day-first", "decimal": ","}}
    table = read(folder, date_order="month-first", decimal=".", two_digit_years_from=1950, **german)
    assert table.select("_file", "issue_date", "face_amount").rows() == [
        ("all/de.csv", date(1955, 2, 1), 250000.0),
        ("all/us.csv", date(1955, 1, 2), 250.0),
    ]


def test_a_named_encoding_and_header_row_are_obeyed(read, save):
    path = save("policy_id,old\npolicy_id,face_amount\nЩит,1\n".encode("cp1251"))
    assert read(path, encoding="cp1251", header_row=2)["policy_id"].to_list() == ["Щит"]
    with pytest.raises(InputError, match="encoding"):
        read(path, encoding="utf-8")


@pytest.mark.parametrize("block", [1, 20, 1000])
def test_rows_are_numbered_by_line_wherever_blocks_end(read, save, monkeypatch, block):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", block)
    monkeypatch.setattr(delimited, "BATCH_CELLS", block // 4)
    path = save('Title\n\npolicy_id,note\na,x\n\nb,"two\nlines"\nc,5" pipe\n,\nd,y\n')
    assert read(path).select("policy_id", "_row").rows() == [("a", 4), ("b", 6), ("c", 8), ("d", 10)]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_last_row_of_a_long_file_can_settle_it(read, save, encoding):
    content = "policy_id;issue_date;face_amount\n" + "1;01/02/2015;1.500\n" * 30_000 + "é;13/02/2015;0,5\n"
    table = read(save(content.encode(encoding)))
    assert table.row(0)[1:3] == (date(2015, 2, 1), 1500.0)
    assert table["policy_id"][-1] == "é"


def test_keep_limits_the_columns_but_loses_no_row(save, tmp_path):
    path = save("Scenario,Month,UST 1Y,Other\n1,0,0.04,9\n,,,9\n")
    assert read_header(path) == ["scenario", "month", "ust_1y", "other"]
    [part] = open_parts(path, label="s", staging=tmp_path / "s", expect=["month"], keep=["month", "ust_1y"])
    assert part.scan().collect().to_dict(as_series=False) == {
        "_row": [2, 3],
        "month": ["0", ""],
        "ust_1y": ["0.04", ""],
    }


def test_a_file_without_a_header_can_have_decimal_commas(save):
    path = save("1;1,02;1,03\n1;0,99;0,98\n")
    assert read_header(path, header=False) == ["column_1", "column_2", "column_3"]


def test_a_file_without_a_header(save, tmp_path):
    path = save("1,1.02,\n1,0.99,\n".encode("utf-8-sig"))
    [part] = open_parts(path, label="s", staging=tmp_path / "s", expect=[], header=False)
    expected = pl.DataFrame({"_row": [1, 2], "column_1": ["1", "1"], "column_2": ["1.02", "0.99"]})
    assert part.scan().collect().equals(expected)


def test_a_header_alone_is_a_table_without_rows(read, save):
    assert read(save("policy_id,face_amount")).shape == (0, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_small_text_files_in_any_usual_encoding(save, encoding):
    assert read_text(save('plan = "Décès"\r\n'.encode(encoding))) == 'plan = "Décès"\n'


@pytest.mark.parametrize("separator", ",;\t")
def test_marks_within_cells_are_not_taken_for_the_separator(save, separator):
    rows = [["adjuster_id", "skills", "states"], *[["a1", "wind|flood|fire", "TX|FL|LA|GA"]] * 9]
    path = save("Acme Life, Inc.\n\n" + "".join(separator.join(row) + "\n" for row in rows))
    assert read_header(path, expect=rows[0]) == rows[0]


CELLS = {"x": "x", '"x"': "x", ' "x,y"': "x,y", '"x""y"': 'x"y', '"x\ny"': "x\ny", '5"': '5"'}


@settings(deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(*[st.sampled_from(list(CELLS))] * 2, st.sampled_from(["", ",", ", ,"])), max_size=3)
)
def test_cells_mean_the_same_however_they_are_quoted_or_padded(save, tmp_path, rows):
    path = save("a,b\n" + "".join(f"{a},{b}{margin}\n" for a, b, margin in rows))
    [part] = open_parts(path, label="", staging=tmp_path / "s", expect=["a", "b"])
    assert part.scan().select("a", "b").collect().rows() == [(CELLS[a], CELLS[b]) for a, b, _ in rows]
