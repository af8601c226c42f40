"""Derived columns give what a converted extract would, or refuse the rows that they cannot work out."""

from datetime import date

import polars as pl
import pytest

import seriatim
from seriatim.inputs.block import check_block
from seriatim.inputs.inforce.extract import typed_batches
from support import flat_table, one_plan

SAVED = """Company,Pol No,Units,Year,Month,Day,Birth Date,Months,Rider,Pays,Plan Code
01,007,"1,000",2024,2,29,8/31/1980,25,,M,T10
02,007,$12.50,2023,07,15,1/15/1990,1,5,A,T20
"""
TYPED = pl.DataFrame(
    {
        "company": ["01", "02"],
        "pol_no": "007",
        "units": [1000, 12.5],
        "year": [2024, 2023],
        "month": [2, 7],
        "day": [29, 15],
        "birth_date": [date(1980, 8, 31), date(1990, 1, 15)],
        "months": [25, 1],
        "rider": [None, 5],
        "pays": ["M", "A"],
        "plan_code": ["T10", "T20"],
    },
    strict=False,
)
BASE = {
    "policy_id": "company || '-' || \"Pol No\"",
    "issue_date": "make_date(year, month, day)",
    "issue_age": "40",
    "face_amount": "units * 1000",
}


def deriving(inforce, plan=None, **derived):
    plan = {"premium_mode": "annual"} | (plan or {})
    return one_plan(inforce=inforce, plan=plan, derived=BASE | derived, projection_years=5)


def cells_of(valuation, folder):
    return pl.concat(typed_batches(check_block(valuation, folder).extracts))


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    (folder / "block.csv").write_text(SAVED)
    TYPED.write_parquet(folder / "block.parquet")
    return [folder / "block.csv", folder / "block.parquet"]


@pytest.mark.parametrize(
    ("name", "sql", "expected"),
    [
        ("policy_id", "concat(company, pol_no)", ["01007", "02007"]),
        ("policy_id", "file_name() || lpad(company, 3, '0')", ["block001", "block002"]),
        ("face_amount", "units * 1000", [1e6, 12_500]),
        ("face_amount", "months / 2 + 7 / 2", [16, 4]),
        ("face_amount", "1.0 / 3 * 3000000000", [1e9, 1e9]),
        ("face_amount", "cast(months as int) * 100000000", [25e8, 1e8]),
        ("face_amount", "round(months / 2)", [13, 1]),
        ("face_amount", "units + coalesce(rider, 0)", [1000, 17.5]),
        ("face_amount", "CASE WHEN rider IS NULL THEN 1 ELSE rider END", [1, 5]),
        ("face_amount", "CASE WHEN pays = 'A' THEN rider ELSE units END", [1000, 5]),
        ("face_amount", "units * CASE pays WHEN 'M' THEN 12 ELSE 1 END", [12_000, 12.5]),
        ("face_amount", "if(company = '01', units, months)", [1000, 1]),
        ("face_amount", "extract(year from birth_date) - year + 100", [56, 67]),
        ("term_years", "right(plan_code, 2)", [10, 20]),
        ("issue_date", "make_date(year, month, day)", [date(2024, 2, 29), date(2023, 7, 15)]),
        ("issue_date", "year || '-' || month || '-01'", [date(2024, 2, 1), date(2023, 7, 1)]),
        ("issue_date", "issue_date_from_duration(months)", [date(2024, 12, 1), date(2026, 12, 1)]),
        # The first is 43 and six months at the end of February. The second is 33 and six months to the day.
        ("issue_age", "age_last_birthday(birth_date, issue_date)", [43, 33]),
        ("issue_age", "age_nearest_birthday(birth_date, issue_date)", [44, 34]),
        ("issue_age", "age_nearest_birthday(birth_date, issue_date - interval '1 day')", [43, 33]),
        ("issue_age", "age_next_birthday(birth_date, issue_date)", [44, 34]),
    ],
)
def test_text_and_typed_cells_give_the_same_values(forms, tmp_path, name, sql, expected):
    for inforce in forms:
        assert cells_of(deriving(inforce, **{name: sql}), tmp_path)[name].to_list() == expected


@pytest.mark.parametrize(
    ("name", "sql", "message"),
    [
        (
            "premium",
            "units + rider",
            r"column premium: cannot be derived, since rider is blank.*row 1 \(id 01-007",
        ),
        ("premium", "least(units, rider)", "rider is blank"),
        ("premium", "CASE WHEN rider > 1 THEN 5 ELSE 0 END", "rider is blank"),
        ("premium", "CASE pays WHEN 'M' THEN 5 END", "gives no value.*row 2"),
        ("premium", "units / (months - 1)", "is not a number.*row 2"),
        ("premium", "plan_code * 2", 'plan_code is not a number.*"T10"'),
        ("issue_date", "make_date(year + 1, month, day)", "gives no value.*row 1"),
        ("issue_date", "make_date(year - 2000, month, day)", "gives no value"),
        ("issue_date", "issue_date_from_duration(months / 2)", "gives no value"),
        ("issue_date", "concat(day, '/', month, '/', year)", "use make_date"),
        ("premium", "concat(months, ',000')", "ambiguous mark"),
        ("issue_age", "age_last_birthday(birth_date)", "too few arguments"),
        ("premium", "(SELECT 1 FROM read_csv('codes.csv'))", "no subquery or other file"),
        ("premium", "round((/**/ select 1))", "no subquery or other file"),
        ("premium", "units / sum(units)", "each row's own cells"),
        ("premium", "count(*)", "each row's own cells"),
        pytest.param("premium", " + ".join(["units"] * 3000), "limit of 300 operators", id="long"),
        ("premium", "unitz * 2", "no column unitz; did you mean units"),
        ("premium", "(units", "not a SQL expression"),
        ("premum", "units", "derived.premum is not a name that is read; did you mean premium"),
        ("issue_date", "make_date(year - issue_age + face_amount + premium, 1, 1)", "no column premium"),
    ],
)
def test_what_could_give_a_wrong_figure_is_refused(name, sql, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(deriving(TYPED, **{name: sql}))


def test_a_missing_column_that_could_be_derived_is_told_how():
    inforce = pl.DataFrame({"policy_id": ["1"], "duration_mth": 25, "dob": "1980-01-01", "face_amount": 1})
    with pytest.raises(seriatim.InputError, match=r"(?s)_from_duration\(duration_mth\).*age_last_birthday"):
        seriatim.check(one_plan(inforce=inforce))


def test_a_status_that_an_expression_reads_must_still_be_filtered():
    rows = [{"status": "Paid up"}, {"status": "Lapsed"}]
    with pytest.raises(seriatim.InputError, match="column status seems to hold"):
        seriatim.check(one_plan(rows=rows, derived={"premium": "if(status = 'Paid up', 0, 5)"}))


def test_columns_may_use_each_other_in_any_order_but_not_in_a_circle(tmp_path):
    valuation = deriving(
        TYPED, premium="face_amount / size", size="CASE WHEN pays = 'M' THEN units ELSE 5 END"
    )
    assert cells_of(valuation, tmp_path)["premium"].to_list() == [1000, 2500]
    with pytest.raises(seriatim.InputError, match="depend on each other"):
        seriatim.check(deriving(TYPED, premium="face_amount", face_amount="premium"))


@pytest.mark.parametrize("sql", ["rider * 2", "CASE WHEN pays = 'A' THEN 10 ELSE NULL END"])
def test_a_derived_blank_takes_the_plans_value(sql):
    assert seriatim.check(deriving(TYPED, {"premium": 7}, premium=sql)).control_totals["premium"].item() == 17


def test_a_parquet_file_is_derived_where_it_lies_for_every_use_of_the_run(tmp_path):
    rows = {"policy_id": ["a", "b"], "issue_date": date(2026, 12, 1), "issue_age": 40, "face_amount": [1, 3]}
    pl.DataFrame(rows).write_parquet(file := tmp_path / "block.parquet")
    settings = {"mortality_tables": {"table": flat_table(0.01)}, "segments": {"term": {"standard": "pv"}}}
    valuation = one_plan(inforce=file, derived={"face_amount": "face_amount * 1000"}, **settings)
    run, dying = seriatim.value(valuation, tmp_path / "run", chunk_rows=1), 1 - 0.99 ** (59 / 12)
    assert run.stochastic_reserve == pytest.approx(4000 * dying)
    assert not list((tmp_path / "run" / "inputs").glob("inforce*"))
    assert seriatim.verify(tmp_path / "run", recompute=True).recomputed == 2
    by_face = seriatim.contributions(seriatim.open_run(tmp_path / "run"), "face_amount")
    assert sorted(by_face["face_amount"]) == [1000, 3000]
    with pytest.raises(seriatim.InputError, match="derived"):
        seriatim.value(valuation.replace({"derived.face_amount": "face_amount * 100"}), tmp_path / "run")


@pytest.fixture
def two_systems(tmp_path):
    (tmp_path / "east.csv").write_text("POL,FACE,issue_date,issue_age,status\n1,100,2026-12-01,40,A\n")
    west = "Key,Units,Issued,issue_age,St,Status\n2,2,2026-12-01,40,A,wed\n3,4,2026-12-01,40,D,single\n"
    (tmp_path / "west.csv").write_text(west)
    columns = {"policy_id": "Key", "issue_date": "Issued", "status": "St"}
    format = {"west.csv": {"columns": columns, "derived": {"face_amount": "units * 1000"}}}
    shared = {"policy_id": "POL", "face_amount": "FACE"}
    return one_plan(inforce=tmp_path, where="status = 'A'", columns=shared, format=format)


def test_each_file_may_have_its_own_map(two_systems):
    checked = seriatim.check(two_systems)
    assert (checked.control_totals["face_amount"].item(), checked.left_out["face_amount"]) == (2100, 4000)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({'format.files."west.csv".columns.issue_age': "Age"}, "west.csv has no column Age"),
        ({'format.files."west.csv".columns.isue_age': "Units"}, "did you mean issue_age"),
        ({'format.files."wets.csv".derived.premium': "units"}, "no file of the in-force"),
        (
            {"columns.issue_age": "Issued", "keep_columns": []},
            r"has a column issue_age, but \[columns\] reads",
        ),
        ({"derived.face_amount": "1"}, "under both"),
        ({'columns."west.csv".premium': "Units"}, r'under \[format."west.csv".columns\]'),
    ],
)
def test_a_map_that_would_not_apply_is_refused(two_systems, changes, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(two_systems.replace(changes))


def test_a_bond_list_takes_the_same_map(tmp_path):
    (tmp_path / "held.csv").write_text('Units,Carrying,Cpn,Matures\n100,"120,000",6,2036-12-15\n')
    clean = {
        "book_value": 120_000,
        "par_value": 100_000,
        "coupon_rate": 0.06,
        "maturity_date": ["2036-12-15"],
    }
    own = {
        "columns": {"book_value": "Carrying", "maturity_date": "Matures"},
        "derived": {"par_value": "units * 1000", "coupon_rate": "cpn / 100"},
    }
    bonds = {"ladder": [{"years": 1, "share": 1}], "default_cost": 0, "investment_expense": 0}
    both = [
        check_block(
            one_plan(segments={"term": {"bonds": bonds | {"portfolio": held}}}, format=format), tmp_path
        )
        for held, format in [(tmp_path / "held.csv", {"held.csv": own}), (pl.DataFrame(clean), None)]
    ]
    assert both[0].segments["term"].bonds == both[1].segments["term"].bonds
