"""The rates are made up, in the layouts of published tables."""

import numpy as np
import openpyxl
import pytest

import seriatim
from seriatim.errors import InputError
from seriatim.inputs.mortality import load_age_table, load_mortality_table

GRID = "Iss. Age,1,2,Ult.,Att. Age\n60,4,7,30,62\n61,5,8,40,63\n,,,500,64\n"
NO_ATTAINED_AGE = "Issue age,1,2,Ult\n60,0.004,0.007,0.03\n61,0.005,0.008,0.04\n"
LONG = "age,policy_year,q\n60,1,0.004\n60,2,0.007\n61,1,0.005\n61,2,0.008\n62,,0.03\n63,,0.04\n"
AFTER_SELECT = {"ultimate_age": "after select"}
BY_ISSUE_AGE = {"by": ["issue_age", "policy_year"]}
EXPORT = """Table Name:,"Made up, ANB",
Table Identity:,99999,
Content Type:,CSO / CET,

Table # ,1,
Scaling Factor:,0,
"Row, Column (if applicable)->id:",Age,Duration

Row\\Column,1,2
60,0.004,0.007
61,0.005,0.008

Table # ,2
Scaling Factor:,0
"Row, Column (if applicable)->id:",Age

Row\\Column,1
62,0.03
63,0.04
"""
LIFE_TABLE = """Made-up land, Life tables (period 1x1), Males\tLast modified: 2026;  v6

  Year   Age       mx       qx      lx      Lx
  2020     0  0.20000  0.18182  100000   90909
  2020     1  0.20000  0.18182   81818   74380
  2020    2+  0.90000  1.00000   66942   74380
  2021     0  0.01005  0.01000  100000   99500
  2021     1  0.02020  0.02000   99000   98010
  2021    2+  0.90000  1.00000   97020  107800
"""
CDC = [
    ["Table 2. Life table for males"],
    ["Age (years)", "Probability of dying between ages x and x + 1", "Number surviving to age x"],
    [None, "qx", "lx"],
    ["0\u20131", 0.01, 100000],
    ["1\u20132", 0.02, 99000],
    ["2 and over", 1, 97020],
    ["SOURCE: made up."],
]
SCALE = "Scale, Males\n,2025,2026,2027+\n≤ 20,0.01,0.02,0.03\n21,-0.01,0,0.005\n"


@pytest.fixture
def save(tmp_path):
    def save(content):
        if isinstance(content, str):
            (tmp_path / "table.csv").write_text(content, encoding="utf-8")
            return tmp_path / "table.csv"
        book = openpyxl.Workbook()
        for row in content:
            book.active.append(row)
        book.save(tmp_path / "table.xlsx")
        return tmp_path / "table.xlsx"

    return save


def by_age(header, rate, ages):
    return header + "\n" + "".join(f"{age},{rate(age):.6g}\n" for age in ages)


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (GRID, {"unit": "per 1000"}),
        (GRID.replace("Iss. Age", "Age"), {"unit": "per 1000"}),
        (NO_ATTAINED_AGE, AFTER_SELECT),
        ("Issue age,1,2,Ult\n60,.004,.007,.008\n61,.005,.008,.009\n62,.01,.02,.03\n63,.02,.03,.04\n",
         {"ultimate_age": "own"}),
        (NO_ATTAINED_AGE.replace("1,2,Ult", "0,1,2+"), {}),
        (NO_ATTAINED_AGE.replace("1,2,Ult", "Dur 1,Dur 2,Ultimate"), AFTER_SELECT),
        (NO_ATTAINED_AGE.replace("Issue age", ""), BY_ISSUE_AGE | AFTER_SELECT),
        ("x,1,2,Ult\n60,.004,,\n61,.005,.007,\n62,,.008,.03\n63,,,.04\n", {"by": ["attained_age"]}),
        (LONG, BY_ISSUE_AGE),
        (LONG.replace("age,policy_year", "issue_age,duration").replace(",1,", ",0,").replace(",2,", ",1,"),
         {}),
        (EXPORT, {}),
        ([["Table Name:", "Made up"], *(line.rsplit(",", 2) for line in EXPORT.split("\n")[2:6]),
          ["Row, Column (if applicable)->id:", "Age", "Duration"], ["Row\\Column", 1, 2], [60, 0.004, 0.007],
          [61, 0.005, 0.008], ["Table # ", 2], ["Row, Column (if applicable)->id:", "Age"],
          ["Row\\Column", 1], [62, 0.03], [63, 0.04]], {}),
    ],
)  # fmt: skip
def test_select_layouts(save, content, settings):
    table = load_mortality_table({"file": save(content), **settings})
    rates = [[table.q(age, year) for year in (1, 2, 3)] for age in (60, 61)]
    assert rates == [[0.004, 0.007, 0.03], [0.005, 0.008, 0.04]]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (LIFE_TABLE, {"where": {"Year": 2021}}),
        (CDC, {}),
        ("x,l(x),q(x),L(x)\n0,100,0.01,99\n1,99,0.02,98\n2,97,1,50\n", {}),
        ("Age,1000qx\n0,10\n1,20\n2,1000\n", {}),
        ("Age,Mortality rate (%)\n0,1\n1,2\n2,100\n", {}),
        ("Age,Female,Male\n0,0.5,0.01\n1,0.5,0.02\n2,0.5,1\n3,1,\n", {}),
        ("Age,qx_female,qx_male\n0,0.5,0.01\n1,0.5,0.02\n2,0.5,1\n", {}),
        ("Age,Women,Men\n0,0.5,0.01\n1,0.5,0.02\n2,0.5,1\n", {"column": "men"}),
        (",age,male,qx\n7,0,1,0.01\n8,1,1,0.02\n9,2,1,1\n", {}),
        ("Age,2020,2021\n0,0.5,0.01\n1,0.5,0.02\n2,0.5,1\n", {"column": "2021"}),
        ("Alter,qx\n0,0.01\n1,0.02\n2,1\n", {"by": ["attained_age"], "columns": {"attained_age": "Alter"}}),
    ],
)
def test_ultimate_layouts(save, content, settings):
    table = load_mortality_table({"file": save(content), **settings}, name="male")
    assert table.rates.tolist() == [[0.01], [0.02], [1]]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (GRID, {}, 'above 1.*unit = "per 1000"'),
        (by_age("age,qx", lambda age: 1.07 ** (age - 46), range(20, 46)), {}, "too high.*per 1000"),
        (
            by_age("age,qx", lambda age: 1.1 ** (age - 111), range(20, 111)),
            {"unit": "per 1000"},
            "not in per",
        ),
        (by_age("age,qx", lambda age: 1 - 1.1 ** (age - 111), range(20, 111)), {}, "of survival"),
        (NO_ATTAINED_AGE.replace("Issue age", "Age"), {}, "by issue age or by attained age"),
        (NO_ATTAINED_AGE.replace("0.03", "0.006").replace("0.04", "0.007"), {}, "the row's own age"),
        (NO_ATTAINED_AGE.replace("61,", "65,"), AFTER_SELECT, "issue ages 61, 62"),
        (NO_ATTAINED_AGE.replace("0.007", ""), AFTER_SELECT, "is blank.*row 2"),
        (NO_ATTAINED_AGE + "62,,0.009,0.05\n", AFTER_SELECT, "issue age 62 in policy year 1"),
        ("age,qx\n99,0.3\n100,0.4\n101,\n", {}, "is blank.*row 4"),
        (NO_ATTAINED_AGE.replace("2,Ult", "3,Ult"), {}, "policy years 2"),
        (LONG, {}, 'by = ."issue_age", "policy_year"'),
        (LONG.replace("62,,", "60,,").replace("63,,", "61,,"), BY_ISSUE_AGE, "the row's own age"),
        (LONG.replace("policy_year", "year").replace(",,", ",3,"), {}, "not calendar years"),
        (
            "age,policy_year,q\n"
            + "".join(f"{age},{year},0.1\n" for age in range(111) for year in (1, 2, 3)),
            {},
            "no ultimate rates, and so nothing for policy year 4",
        ),
        ("x,q[x],q[x]+1,qx+2\n60,0.1,0.2,0.3\n", {}, "select grid"),
        (NO_ATTAINED_AGE, {}, "ultimate_age"),  # With two select years, these rates fit either age.
        (LIFE_TABLE, {}, 'each of 2 years.*where = . "Year" = 2021'),
        (LIFE_TABLE, {"column": "mx"}, "mx is a central death rate"),
        ("Year Age Female Male Total\n2021 0 0.1 0.2 0.3\n", {"column": "Male"}, "central death rates"),
        ("age,lx\n0,1\n1,0.9\n", {}, "lx is a number of lives"),
        ("age,q_monthly\n0,0.001\n", {"column": "q_monthly"}, "monthly rate"),
        ("age,qx\n0,0.01\n1-4,0.02\n5-9,0.03\n", {}, "is a band.*2 rows"),
        ("age,qx,qy\n0,0.1,0.2\n", {}, 'rates in qx, qy.*column = "qx"'),
        (",Alter,qx\n0,20,0.1\n1,21,0.2\n", {}, "no column age"),
        ("ANB,Age,qx\n0,20,0.1\n", {}, "age could be in ANB or age"),
        (SCALE, {}, "a column for each year"),
        (EXPORT.replace("CSO / CET", "Termination Voluntary"), {}, "classed as Termination Voluntary"),
        (EXPORT.replace("Factor:,0", "Factor:,3"), {}, "ScalingFactor is 3"),
        (EXPORT.replace("99999", "2360"), {}, "listed by attained age"),
        (EXPORT, {"unit": "percent"}, "remove unit"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(save, content, settings, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        load_mortality_table({"file": save(content), **settings})


def test_a_scale_by_age_and_calendar_year(save):
    scale = load_age_table(save(SCALE))
    assert np.isnan(scale[:, 0, : 2025 - 1900]).all()
    assert scale[[0, 20, 21, 90], 0, -3:].tolist() == [[0.01, 0.02, 0.03]] * 2 + [[-0.01, 0, 0.005]] * 2
    rows = "20,2025,1\n20,2026,2\n20,2027,3\n21,2025,-1\n21,2026,0\n21,2027,0.5\n"
    long = load_age_table(save("age,year,improvement (%)\n" + rows))
    assert np.array_equal(long[20:], scale[20:], equal_nan=True)
    with pytest.raises(InputError, match="no rate for age 21 in 2027"):
        load_age_table(save(SCALE.replace("0.005", "")))


def test_the_soas_scale_by_calendar_year():
    # Table 3609, MP-2020 for females, starts with these rates.
    assert load_age_table("soa:3609")[20, 0, 51:54].tolist() == [0.0667, 0.0602, 0.0537]


def test_other_rates_may_be_in_bands_of_age(save):
    table = load_age_table({"file": save("Age,Factor\n0-40,250\n41-42,243\n43+,222\n"), "unit": "percent"})
    assert table[[0, 40, 41, 42, 43, 200], 0].tolist() == [2.5, 2.5, 2.43, 2.43, 2.22, 2.22]
    with pytest.raises(InputError, match="could be premium rates"):
        load_age_table(save("age,rate per 1000\n40,1.5\n"))


def test_a_valuation_file_names_its_tables_columns(tmp_path, save):
    save("Age,Female,Male\n40,100,200\n41,1000,1000\n")
    (tmp_path / "inforce.csv").write_text(
        "policy_id,issue_date,sex\nA,2027-01-01,male\nB,2027-01-01,female\n"
    )
    (tmp_path / "valuation.toml").write_text("""
        valuation_date = 2026-12-31
        inforce = "inforce.csv"
        new_business = true
        scenarios = "scenarios.csv"
        mortality_tables.male = { file = "table.csv", unit = "per 1000" }
        mortality_tables.female = { file = "table.csv", unit = "per 1000" }
        segments.term.standard = "pv"
        [plans.one_year]
        product = "term"
        mortality_table = "{sex}"
        issue_age = 40
        term_years = 1
        face_amount = 1000
        premium = 0
        lapse_rate = 0
    """)
    (tmp_path / "scenarios.csv").write_text(
        "scenario,month,ust_1y\n" + "".join(f"1,{t},0\n" for t in range(13))
    )
    assert seriatim.value(tmp_path / "valuation.toml").stochastic_reserve == pytest.approx(300)


def test_a_long_select_period_shows_the_age_of_the_ultimate_rates(save):
    def grid(years_on):
        rows = ([age, *(0.8e-3 * 1.1 ** (age + year - 40) for year in range(10))] for age in range(40, 60))
        rows = [[*row, 1e-3 * 1.1 ** (row[0] + years_on - 40)] for row in rows]
        return save([["Issue age", *range(1, 11), "Ult"], *rows])

    assert load_mortality_table(grid(10)).q(40, 11) == pytest.approx(1e-3 * 1.1**10)
    with pytest.raises(InputError, match="ultimate_age"):
        load_mortality_table(grid(0))
