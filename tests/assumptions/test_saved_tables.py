"""Tables as companies save them give the rates that they show, or are refused with the cause."""

import polars as pl
import pytest
import xlsxwriter

import seriatim
from support import flat_table, one_plan

BY_YEAR = ["risk", "policy_year"]
BY_AGE = {"by": ["attained_age"], "column": "q"}


def block(key, value, **settings):
    return one_plan(
        "term", [{"risk": "A"}], {key: value}, mortality_tables={"table": flat_table(0.01)}, **settings
    )


def saved(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    return tmp_path / "table.csv"


def reserve(valuation):
    return seriatim.value(valuation, progress=False).stochastic_reserve


def by_age(header, rate):
    return f"attained_age,{header}\n" + "".join(f"{age},{rate(age):.4f}\n" for age in range(25, 50))


@pytest.fixture(scope="module")
def from_a_list():
    return reserve(block("lapse_rate", [0.1, 0.08, 0.08, 0.05]))


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("risk,1,2-3,Ult\nA,.1,.08,.05\n", {"by": BY_YEAR}),
        ("At 100% of the 2024 study\n\npolicy_year,lapse_rate\n1,.1\n2,.08\n3,.08\nThereafter,.05\n", {}),
        ("Duration,lapse_rate\n0,.1\n1-2,.08\n3+,.05\n",
         {"by": ["completed_years"], "columns": {"completed_years": "Duration"}}),
    ],
)  # fmt: skip
def test_other_ways_to_label_the_years(tmp_path, from_a_list, text, settings):
    assert reserve(block("lapse_rate", {"file": saved(tmp_path, text)} | settings)) == from_a_list


def test_an_excel_table_is_a_range_without_its_totals(tmp_path, from_a_list):
    with xlsxwriter.Workbook(file := tmp_path / "basis.xlsx") as book:
        book.add_worksheet("Notes").write("A1", "policy_year")
        columns = [{"header": "policy_year", "total_string": "Total"}, {"header": "lapse_rate"}]
        rows = [[1, 0.1], [2, 0.08], [3, 0.08], [4, 0.05]]
        sheet = book.add_worksheet("Rates")
        sheet.add_table("C3:D8", {"name": "Lapses", "columns": columns, "data": rows, "total_row": True})
        sheet.write("F4", 99)
    assert reserve(block("lapse_rate", {"file": file, "range": "lapses"})) == from_a_list


@pytest.mark.parametrize(
    ("key", "text", "settings", "message"),
    [
        ("lapse_rate", "Lapses (%)\n\nrisk,lapse_rate\nA,0.3\n", {"by": ["risk"]}, "title .* names a unit"),
        ("lapse_rate", "duration,lapse_rate\n1,.1\n", {"by": ["duration"]}, "never advances.*policy_year"),
        ("lapse_rate", "policy_year,lapse_rate\n0,.1\n1+,.1\n", {"by": ["policy_year"]}, "completed_years"),
        ("lapse_rate", "risk,Monthly\nA,.01\n", {"by": ["risk"], "column": "Monthly"}, "for a month"),
        ("lapse_rate", "Month,lapse_rate\n1-12,.1\n13+,.05\n",
         {"by": ["policy_year"], "columns": {"policy_year": "Month"}}, "count months"),
        ("lapse_rate", "Face (000s),lapse_rate\n0-99,.1\n100+,.05\n",
         {"by": ["face_amount"], "columns": {"face_amount": "Face (000s)"}}, "in thousands"),
        ("lapse_rate", "face_amount;lapse_rate\n<250.000;10\n250.000+;5\n",
         {"by": ["face_amount"], "unit": "percent"}, "decimals or thousands"),
        ("maintenance_expense", "risk,1,2\nB,10,20\n\nRisk,3,4\nA,40,50\n", {"by": BY_YEAR}, "second table"),
        ("premium", "risk,premium\nA,1.25\n", {"by": ["risk"], "unit": "per 1000"}, "amount for each policy"),
        ("maintenance_expense", "risk,maintenance_expense\nA,2%\n", {"by": ["risk"]}, "amount for each"),
        ("mortality_table", by_age("q", lambda age: 0.2 * 1.05 ** (age - 25)), BY_AGE, "too high.*per 1000"),
        ("mortality_table", by_age("q", lambda age: 1 - age / 5000), BY_AGE, "survival"),
        ("mortality_table", by_age("mx", lambda age: age / 5000), BY_AGE | {"column": "mx"}, "central"),
        ("mortality_table", "issue_age,1,2,3+\n40,.001,.002,.003\n", {"by": ["issue_age", "policy_year"]},
         "would hold for life"),
    ],
)  # fmt: skip
def test_a_table_that_could_be_misread_is_refused(tmp_path, key, text, settings, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(block(key, {"file": saved(tmp_path, text)} | settings))


def test_a_derived_column_may_be_kept_only_for_grouping():
    valuation = block("lapse_rate", 0, derived={"cohort": "year(issue_date)"}, keep_columns=["cohort"])
    run = seriatim.value(valuation, progress=False)
    assert seriatim.contributions(run, by="cohort")["cohort"].to_list() == ["2026"]


@pytest.mark.parametrize("sql", ["CAST(left(code, 2) AS int)", "80 // (length(code) - 1)"])
def test_an_expression_that_fails_names_its_row(sql):
    valuation = one_plan("term", [{"code": code} for code in ("40a", "41b", "x", "43d")])
    valuation = valuation.replace(
        inforce=valuation.inforce.drop(pl.col("issue_age")), derived={"issue_age": sql}
    )
    with pytest.raises(seriatim.InputError, match=r"issue_age.* row 3"):
        seriatim.check(valuation)


@pytest.mark.parametrize(
    ("sql", "cells", "message"),
    [
        ("CASE WHEN code = 'm' THEN 0.1 ELSE 0.2 END", ["m", "F", "M"], "spelt otherwise.* 1 row: row 3"),
        ("CASE code WHEN 'Non smoker' THEN 0.1 ELSE 0.2 END", ["Non-Smoker"], "spelt otherwise"),
        ("code / 100", ["5", "5%"], "percent sign.* 1 row: row 2"),
    ],
)
def test_a_cell_that_an_expression_would_misread_is_refused(sql, cells, message):
    valuation = one_plan("term", [{"code": cell} for cell in cells], derived={"lapse_rate": sql})
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(valuation)
    seriatim.check(valuation.replace(derived={"lapse_rate": "IF(lower(code) = 'm', 0.1, 0.2)"}))


@pytest.mark.parametrize(
    "settings", [{"percent_columns": ["lapse_rate"]}, {"derived": {"lapse_rate": "lapse_rate / 100"}}]
)
def test_a_workbooks_percents_are_not_divided_again(tmp_path, settings):
    valuation = one_plan("term", [{"lapse_rate": 0.5}], **settings)
    for name, shown in ("plain", "0.0"), ("percent", "0.0%"):
        valuation.inforce.write_excel(tmp_path / f"{name}.xlsx", column_formats={"lapse_rate": shown})
    seriatim.check(valuation.replace(inforce=tmp_path / "plain.xlsx"))
    with pytest.raises(seriatim.InputError, match="formatted as percents"):
        seriatim.check(valuation.replace(inforce=tmp_path / "percent.xlsx"))
