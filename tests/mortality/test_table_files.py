import pandas as pd
import polars as pl
import pytest

from seriatim.errors import InputError
from seriatim.inputs.mortality import load_mortality_table
from seriatim.io.faults import RejectedRows

SELECT = "age,policy_year,q\n60,1,0.004\n61,2,0.007\n60,,0.01\n61,,0.02\n62,,0.03\n63,,0.5\n"
XTBML = """<?xml version="1.0" encoding="utf-8"?>
<XTbML><ContentClassification><TableName>Société table</TableName></ContentClassification>
<Table><MetaData><ScalingFactor>0</ScalingFactor><AxisDef><AxisName>Age</AxisName></AxisDef></MetaData>
<Values><Axis><Y t="60">0.01</Y><Y t="61">2E-2</Y><Y t="62">0.5</Y></Axis></Values></Table></XTbML>"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return load_mortality_table(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "text",
    [
        SELECT,
        SELECT.replace(",", ";").replace(".", ","),
        "Our table\n\n" + SELECT.replace("age,policy_year,q", "Age,Policy Year,Q").replace("0.02", "2%"),
        "\n".join([SELECT.split()[0], *reversed(SELECT.split()[1:])]),
    ],
)
def test_age_is_attained_age_and_a_blank_year_is_ultimate(load, text):
    table = load(text)
    assert [table.q(60, year) for year in (1, 2, 3, 4)] == [0.004, 0.007, 0.03, 0.5]
    assert table.q(61, 1) == 0.02
    assert (table.source, table.first_age, table.last_age) == ("table.csv", 60, 63)


@pytest.mark.parametrize("frame", [pl.DataFrame, pl.LazyFrame, pd.DataFrame])
def test_a_frame_without_policy_years_is_ultimate(frame):
    table = load_mortality_table(frame({"age": [0, 1, 2], "q": [0.0, 0.25, 0.5]}))
    assert table.rates.tolist() == [[0], [0.25], [0.5]]


def test_a_table_without_ultimate_rates_has_none_after_its_select_years(load):
    table = load("age,policy_year,q\n60,1,0.1\n61,1,0.2\n62,1,0.3\n")
    with pytest.raises(InputError, match="no rate for issue age 60 in policy year 2"):
        table.q(60, 2)


def test_two_rows_for_one_age_are_both_listed(load):
    with pytest.raises(
        RejectedRows, match=r"table.csv, column age: has more than one rate.*2 rows"
    ) as refusal:
        load("age,q\n59,0.01\n60,0.02\n60,0.03\n61,0.04\n")
    assert refusal.value.rejects.select("row", "value").rows() == [(3, "60"), (4, "60")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age,q\n60,0.1\n65,0.2\n", "no rate for ages 61, 62, 63, 64"),
        (SELECT.replace("61,,0.02\n", ""), "no ultimate rate for ages 61"),
        ("age,q\n60,0.9\n61,10.2\n", "per 1,000.*row 3"),
        ("age,q\n60,-0.1\n61,0.2\n", "negative.*row 2"),
        ("age,q\n60,\n61,0.2\n", "column q: is blank.*row 2"),
        ("age,q\n60,NaN\n61,0.2\n", "column q: is not a number"),
        ("age,q\n60.5,0.1\n", "whole age"),
        ("age,q\n1e9,0.1\n", "whole age"),
        ("age,q\n,0.1\n", "column age: is blank"),
        (SELECT.replace("60,1,", "60,0,"), "counted from 1"),
        (SELECT.replace("60,1,", "60,one,"), "column policy_year: is not a policy year"),
        (SELECT.replace("policy_year", "polcy_year"), "did you mean policy_year"),
        ("age,years since issue,q\n60,1,0.1\n61,2,0.2\n", "did you mean policy_year"),
        ("age,q\n60,0.4%\n61,0.5\n62,0.6%\n", "no percent sign.*row 3"),
        ("issue_age,q\n60,0.1\n", "no column age"),
        ("age,q\n", "no values"),
    ],
)
def test_a_faulty_table_is_refused(load, text, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_xtbml_file(load, encoding):
    table = load(XTBML, "ours.XML", encoding)
    assert (table.source, table.title) == ("ours.XML", "Société table")
    assert table.rates[60:, 0].tolist() == [0.01, 0.02, 0.5]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</XTbML>", "", "not well-formed"),
        ("XTbML", "html", "not an XTbML table"),
        ("Factor>0", "Factor>3", "ScalingFactor is 3"),
        ("2E-2", "", "skips 61"),
        ("2E-2", "0,02", "not a number"),
        ("2E-2", "nan", "not probabilities"),
        ('t="61"', 't="60"', "two rates"),
        ('t="61"', "", "not a number"),
        (">Age<", ">Duration<", "by duration"),
    ],
)
def test_a_faulty_xtbml_file_is_refused(load, old, new, message):
    with pytest.raises(InputError, match=f"ours.xml.*{message}"):
        load(XTBML.replace(old, new), "ours.xml")


@pytest.mark.parametrize("name", ["absent.csv", "absent.xml"])
def test_a_missing_file_is_named(tmp_path, name):
    with pytest.raises(InputError, match=f"{name}: no such file"):
        load_mortality_table(tmp_path / name)


def select_rate(attained_age, policy_year):
    return 1e-4 * 1.07**attained_age * (0.4 + 0.02 * policy_year)


def select_frame(cells, ultimate_ages=()):
    rows = [*cells, *((age, None, 1e-4 * 1.07**age) for age in ultimate_ages)]
    return pl.DataFrame(rows, schema=["age", "policy_year", "q"], orient="row", infer_schema_length=None)


@pytest.mark.parametrize(
    ("issue_ages", "years", "ultimate_ages"),
    [
        (range(20, 81), 25, range(45, 121)),
        (range(40, 71), 15, range(40, 121)),
        (range(40, 71), 10, ()),
        (range(40, 51), 20, range(60, 121)),
        ([45], 20, ()),
        (range(40, 71), 2, range(40, 121)),
    ],
)
def test_select_rates_listed_by_issue_age_are_refused(issue_ages, years, ultimate_ages):
    grid = [(age, year) for age in issue_ages for year in range(1, years + 1)]
    by_issue_age = [(age, year, select_rate(age + year - 1, year)) for age, year in grid]
    with pytest.raises(InputError, match="age must be the attained age"):
        load_mortality_table(select_frame(by_issue_age, ultimate_ages))

    by_attained_age = [(age + year - 1, year, q) for age, year, q in by_issue_age]
    table = load_mortality_table(select_frame(by_attained_age, ultimate_ages))
    assert table.q(45, 2) == select_rate(46, 2)


@pytest.mark.parametrize(
    ("ages", "header"), [(range(18, 121), "age"), (range(121), "age"), (range(71), "attained_age")]
)
def test_a_full_grid_by_attained_age_is_read(ages, header):
    cells = [(age, year, select_rate(age, year)) for age in ages for year in range(1, 6)]
    assert load_mortality_table(select_frame(cells, ages).rename({"age": header})).q(45, 3) == select_rate(
        47, 3
    )
