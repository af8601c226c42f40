"""An unread column stops the run if it would change the result, and is otherwise never copied."""

import ntpath
from datetime import date
from pathlib import Path

import polars as pl
import pytest

import seriatim
from support import flat_table, one_plan


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("PUA Face", "paid_up_additions.face_amount"),
        ("policy_loan", "loan.balance"),
        ("adb_amount", "rider_1"),
    ],
)
def test_a_column_for_a_feature_that_no_plan_writes_is_refused(name, meant):
    valuation = one_plan("whole_life", [{name: 100}], {"cash_value": 0})
    with pytest.raises(seriatim.InputError, match=f"seems to be {meant}.*no plan writes"):
        seriatim.check(valuation)
    seriatim.check(valuation.replace(keep_columns=[name]))


def with_column(name, cells, **settings):
    return one_plan(rows=[{name: cell} for cell in cells], **settings)


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        *(
            (name, [1, 50], "a count of policies .row 2 has '50'")
            for name in ("count", "Lives", "num_policies", "No. of Policies", "POLS_IF", "weight", "PolCnt")
        ),
        ("status", ["Active", "Death"], "status .row 2 has 'Death'.*where = "),
        ("POL_STAT_CD", [22, 44], "status"),
        ("Contract Status", ["A", "T"], "status"),
        ("policy_state", ["In force", "Lapsed"], "status"),
        ("Billing Status", ["Paying", "Surrendered"], "status"),
        ("inforce", [1, 50], "or how many are"),
        ("in_force", [True, False], "is in force"),
        ("is_deceased", ["N", "Y"], "has ended"),
        ("term_date", [None, date(2023, 2, 11)], "IS NULL OR term_date > '2026-12-31'"),
        ("Date of Death", ["", "12/31/2026"], "ended"),
        ("lapse_dt", ["01/02/2020"], "ended"),
        ("termination_reason", [None, "DTH"], "why a policy ended"),
        ("exit_type", ["N/A", "Death"], "why a policy ended .row 2"),
        ("termination_year", [0, 2026], "year in which a policy ended .row 2.*termination_year > 2026"),
        ("policy_end", [date(2020, 1, 1)], "ended"),
        ("term_dt", ["00000000", "20200131"], "ended .row 2"),
        ("status_at_valuation", ["A", "L"], "status"),
        ("disposition", ["Active", "Surrendered"], "status"),
        ("term", [10], "did you mean term_years"),
        ("premium_tax", [0.02], "did you mean premium_expense"),
        ("per_policy_expense", [60], "did you mean maintenance_expense"),
        ("coinsurance_pct", [0.5], "did you mean quota_share"),
        ("table_rating", [2], "did you mean rating"),
        ("annual_premium", [100], "did you mean premium"),
        ("paid_to_date", [date(2028, 1, 1)], "did you mean premiums_paid_to"),
        ("annual_maintenance_expense", [60], "did you mean maintenance_expense"),
    ],
)
def test_a_column_that_would_change_the_result_must_be_accounted_for(name, cells, message):
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(with_column(name, cells))
    checked = seriatim.check(with_column(name, cells, keep_columns=[name]))
    assert checked.control_totals["policies"].sum() == len(cells)


def test_ordinary_columns_stop_nothing():
    row = {
        "smoker_status": "N",
        "marital_status": "Widowed",
        "tax_status": "Q",
        "agent_status": "Terminated",
        "state": "DE",
        "county": "Kent",
        "claim_count": 3,
        "status": "In Force",
        "status_date": date(2020, 1, 1),
        "count": 1,
        "termination_date": None,
        "maturity_date": "9999-12-31",
        "maturity_year": 2027,
        "death_date": "NULL",
        "lapse_date": 0,
        "surrender_date": "0000-00-00",
        "guarantee_status": "No lapse",
        "surrender_charge_end_date": date(2020, 1, 1),
        "birth_date": date(1986, 1, 1),
    }
    assert ", ".join(row) in repr(seriatim.check(one_plan(rows=[row])))


def test_mapping_or_filtering_accounts_for_a_column():
    rows = [
        {"lives": 50, "status": "PAY", "term_date": None},
        {"lives": 7, "status": "DTH", "term_date": date(2024, 1, 1)},
    ]
    checked = seriatim.check(one_plan(rows=rows, columns={"policy_count": "lives"}, where="status = 'PAY'"))
    assert checked.control_totals["policies"].to_list() == [50]
    assert checked.left_out.items() >= {"rows": 1, "policies": 7, "face_amount": 7000}.items()
    with pytest.raises(seriatim.InputError, match="column status"):
        seriatim.check(one_plan(rows=rows, where="lives > 0"))


@pytest.fixture
def personal():
    rows = [
        {"ssn": f"000-00-000{i}", "region": region, "status": "A", "agent": "x"}
        for i, region in enumerate("NSN")
    ]
    return one_plan(rows=rows, keep_columns=["agent"], mortality_tables={"table": flat_table(0.01)})


def test_unread_columns_are_neither_staged_nor_stored(personal, tmp_path, monkeypatch):
    staged = set()
    check_inforce = seriatim.inputs.block.check_inforce

    def noting(extracts, *arguments):
        for file in Path(extracts[0].part.path).parent.glob("*.parquet"):
            staged.update(pl.read_parquet_schema(file))
        return check_inforce(extracts, *arguments)

    monkeypatch.setattr("seriatim.inputs.block.check_inforce", noting)
    personal.inforce.write_csv(file := tmp_path / "block.csv")
    run = seriatim.value(personal.replace(inforce=file), tmp_path / "run")
    assert "agent" in staged and not staged & {"ssn", "region"}
    stored = pl.read_parquet(tmp_path / "run" / "inputs" / "inforce_000000.parquet").columns
    assert stored == ["_row", "policy_id", "issue_date", "face_amount", "issue_age", "agent"]
    assert seriatim.contributions(run, "region")["region", "rows"].rows() == [("N", 2), ("S", 1)]

    moved = file.rename(tmp_path / "moved.csv")
    with pytest.raises(seriatim.InputError, match=r"does not store region.*no longer at"):
        seriatim.contributions(run, "region")
    assert seriatim.contributions(run, "region", inforce=moved)["rows"].to_list() == [2, 1]
    file.write_text(moved.read_text().replace(",S,", ",N,"))
    with pytest.raises(seriatim.InputError, match="differs from the in-force that was valued"):
        seriatim.contributions(run, "region")
    assert seriatim.contributions(run, "agent")["rows"].to_list() == [3]


def test_a_frames_unread_columns_cannot_be_read_again(personal):
    with pytest.raises(seriatim.InputError, match=r"was a frame.*keep_columns=\['region'\]"):
        seriatim.contributions(seriatim.value(personal), "region")


def test_an_inforce_on_another_drive_is_found(personal, tmp_path, monkeypatch):
    personal.inforce.write_parquet(file := tmp_path / "block.parquet")
    run = seriatim.value(personal.replace(inforce=file), tmp_path / "run")
    monkeypatch.setattr("os.path.relpath", lambda *_: ntpath.relpath("D:/data", "C:/runs"))
    assert run.record.extracts()[0].part.path == str(file)
