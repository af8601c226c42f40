"""`where` chooses the rows that are valued, in any kind of file and for every later use of the run."""

from datetime import date

import polars as pl
import pytest

import seriatim
from support import flat_table, one_plan

BLOCK = pl.DataFrame(
    {
        "Policy ID": ["1", "2", "3", "4"],
        "Issue Date": date(2026, 12, 1),
        "Issue Age": 40,
        "Face": [900.0, 2000.0, 30_000.0, 400_000.0],
        "Pol Status": ["A", "A", "D", None],
        "Review Date": [None, date(2027, 3, 15), date(2025, 10, 20), None],
        "Code": ["01", "1", "02", "01"],
        "Premium Paid": [1000.0, 999.0, 4.0, 5.0],
        "Reinstated": [True, False, False, True],
    }
)
TEXT = """Policy ID,Issue Date,Issue Age,Face,Pol Status,Review Date,Code,Premium Paid,Reinstated
1,2026-12-01,40,900, A ,,01,1000,Y
2,2026-12-01,40,"$2,000.00",A,3/15/2027,1,999,N
3,2026-12-01,40,30000,D,10/20/2025,02,4,N
4,2026-12-01,40,400000,,,01,5,Y
"""


def valuing(inforce, where, **settings):
    keys = {"columns": {"face_amount": "Face"}, "keep_columns": ["pol_status"]} | settings
    return one_plan(inforce=inforce, where=where, **keys)


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    (folder / "block.csv").write_text(TEXT)
    BLOCK.write_parquet(folder / "block.parquet")
    BLOCK.write_excel(folder / "block.xlsx")
    return [BLOCK, *(folder / f"block.{kind}" for kind in ("csv", "parquet", "xlsx"))]


@pytest.mark.parametrize(
    ("where", "face"),
    [
        ("pol_status = 'A'", 2900),
        ("\"Pol Status\" IN ('D', '')  -- the rest", 430_000),
        ("POL_STATUS <> 'D' OR pol_status IS NULL", 402_900),
        ("face > 1000", 432_000),
        ("Face BETWEEN 1000 AND 50000 AND lower(pol_status) LIKE 'a%'", 2000),
        ("review_date IS NULL OR review_date > '2026-12-31'", 402_900),
        ("review_date = '' OR review_date > 2026-12-31", 402_900),
        ("COALESCE(review_date, DATE '2099-01-01') > issue_date", 402_900),
        ("review_date IN ('2027-03-15')", 2000),
        ("extract(year from review_date) = 2025", 30_000),
        ("review_date < issue_date", 30_000),
        ("2000 BETWEEN 1 AND face AND code <> '02'", 402_000),
        ("'2027-01-01' BETWEEN issue_date AND coalesce(review_date, '2099-01-01')", 402_900),
        ("code = '01'", 400_900),
        ("code = 1", 402_900),
        ("premium_paid > face", 900),
        ("NOT reinstated", 32_000),
        ("pol_status IN ('a', 'D') AND pol_status <> 'A'", 30_000),
        ("CASE WHEN code = '01' THEN face ELSE issue_age END > 100", 400_900),
        ("issue_age = '40'", 432_900),
    ],
)
def test_every_form_of_file_gives_the_same_rows(forms, where, face):
    for inforce in forms:
        checked = seriatim.check(valuing(inforce, where))
        assert checked.control_totals["face_amount"].sum() == face
        assert checked.left_out["face_amount"] == 432_900 - face


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("code IN (SELECT code FROM read_csv('codes.csv'))", "no subquery or other file"),
        ("code IN (/* all */ select 1)", "no subquery"),
        ("face > avg(face)", "each row's own cells"),
        ("code IN ('01') AND face = max(face)", "each row's own cells"),
        ("review_date > current_date", "on any day"),
        ("face > '1000'", "ordered as text"),
        ("review_date > 12/31/2026", "write a date as"),
        ("pol_status = A", "has no column A.*single quotes"),
        ("face_amount > 1000", "the file's own name, face"),
        ("pol status = 'A'", "double quotes"),
        ("pol_status = 'A' code", "left over"),
        ("", "not a SQL condition"),
        ("face + 1", "true or false"),
        ("pol_status = 'Z'", "none of the in-force's 4 rows"),
        ("pol_status <> 'D'", "is blank, so where cannot tell.*row 4"),
        ("review_date > '2026-12-31'", "OR review_date IS NULL.*2 rows"),
        ("pol_status IN ('a', 'D')", 'is spelt otherwise in where.*2 rows: row 1 ."A"'),
        ("pol_status > 1", 'is not a number.*"A"'),
    ],
)
def test_a_condition_that_could_mislead_is_refused(where, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(valuing(BLOCK, where))


def test_a_flag_may_be_compared_with_a_number():
    assert seriatim.check(valuing(BLOCK, "reinstated = 1")).left_out["face_amount"] == 32_000


def test_rows_left_out_are_not_checked_and_the_rest_keep_their_numbers(tmp_path):
    rows = ["1,D,13/01/2020,old,N/A", "1,D,01/13/2020,,7", "1,A,2026-12-01,40,900"]
    header = "policy_id,pol_status,issue_date,issue_age,face"
    (file := tmp_path / "block.csv").write_text("\n".join([header, *rows]))
    text = repr(seriatim.check(valuing(file, "pol_status = 'A' AND face > 0")))
    assert ["left", "out", "2", "2.00", "7.00", "0.00"] in map(str.split, text.splitlines())
    assert ["in", "the", "files", "3", "3.00", "907.00", "0.00"] in map(str.split, text.splitlines())
    with pytest.raises(seriatim.RejectedRows, match="row 4"):
        file.write_text("\n".join([header, *rows]).replace(",40,", ",forty,"))
        seriatim.check(valuing(file, "pol_status = 'A'"))


def test_every_use_of_a_run_sees_only_the_rows_kept(tmp_path):
    (folder := tmp_path / "block").mkdir()
    BLOCK[:2].write_parquet(folder / "1.parquet")
    BLOCK[2].write_parquet(folder / "2.parquet")
    BLOCK[3].write_parquet(folder / "3.parquet")
    settings = {"mortality_tables": {"table": flat_table(0.01)}, "segments": {"term": {"standard": "pv"}}}
    valuation = valuing(folder, "code = '01'", **settings)
    run = seriatim.value(valuation, tmp_path / "run")
    dying = 1 - 0.99 ** (59 / 12)
    assert run.stochastic_reserve == pytest.approx(400_900 * dying)
    assert "Left out by where (code = '01'): 2 rows, 2.00 policies, face amount 32,000.00" in repr(run)
    assert seriatim.value(valuation, tmp_path / "run").chunks["computed"] == 0
    assert run.manifest.left_out.items() >= {"rows": 2, "policies": 2, "face_amount": 32_000}.items()
    with pytest.raises(seriatim.InputError, match="where"):
        seriatim.value(valuation.replace(where="code = '02'"), tmp_path / "run")
    assert seriatim.verify(tmp_path / "run", recompute=True).recomputed == 1
    assert seriatim.contributions(run, "premium_paid").rows() == [
        (5, 1, pytest.approx(400_000 * dying)),
        (1000, 1, pytest.approx(900 * dying)),
    ]
    with pytest.raises(seriatim.InputError, match="3"):
        seriatim.trace(run, "3", 1)


@pytest.mark.parametrize(
    ("placeholder", "written"), [("N/A", "'N/A'"), ("00000000", "'00000000'"), ("0", "0")]
)
def test_a_placeholder_for_no_date_may_be_named(placeholder, written):
    rows = [{"term_date": cell} for cell in (placeholder, "20240105", "20300105")]
    where = f"term_date = {written} OR term_date > '2026-12-31'"
    assert seriatim.check(one_plan(rows=rows, where=where)).control_totals["rows"].sum() == 2
    with pytest.raises(seriatim.InputError, match="row 1"):
        seriatim.check(one_plan(rows=rows, where="coalesce(term_date, '2099-01-01') > '2026-12-31'"))
