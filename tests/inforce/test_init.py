"""`init` drafts a valuation file that states the extract's facts and leaves every assumption to the user."""

import tomllib

import polars as pl
import pytest

import seriatim
from support import one_plan, run_command

EXTRACT = """POL_NO,Plan Code,Pol Status,Issue Dt,DOB,SUM_ASSD,Annual Premium,Lapse Pct,Agent
007,T10,A,2026-12-01,1986-03-01,1000,12,5,x
008,t10,D,2026-12-01,1986-03-01,2000,24,5,y
009,WL 65,A,2026-12-01,1986-03-01,4000,48,5,z
"""


def test_the_draft_maps_what_is_certain_and_marks_the_rest(tmp_path):
    (tmp_path / "extract.csv").write_text(EXTRACT)
    text = seriatim.init(tmp_path / "extract.csv", tmp_path / "model" / "valuation.toml").read_text()
    columns = {
        "policy_id": "POL_NO",
        "plan": "Plan Code",
        "issue_date": "Issue Dt",
        "face_amount": "SUM_ASSD",
    }
    assert tomllib.loads(text) == {
        "inforce": "../extract.csv",
        "columns": columns,
        "derived": {},
        "scenarios": {},
        "mortality_tables": {},
        "plans": {"T10": {}, "WL 65": {}},
    }
    for line in ['premium = "Annual Premium"', 'lapse_rate = "Lapse Pct"', "where =", "valuation_date ="]:
        assert f"\n# DECIDE {line}" in text
    assert 'pol_status holds "A", "D"' in text

    settled = tomllib.loads(text.replace('# DECIDE issue_age = "age_last', 'issue_age = "age_last'))
    keys = {"columns": settled["columns"], "derived": settled["derived"], "where": "pol_status = 'A'"}
    valuation = one_plan(
        inforce=tmp_path / "extract.csv", keep_columns=["annual_premium", "lapse_pct"], **keys
    )
    plans = dict.fromkeys(settled["plans"], valuation.plans["plan"])
    assert seriatim.check(valuation.replace(plans=plans)).control_totals["face_amount"].to_list() == [
        1000,
        4000,
    ]


def test_headers_and_codes_stay_text(tmp_path):
    code, header = 'a"]\n[plans.b]\x7f\\', 'x\nnew_business = true\n"'
    pl.DataFrame({"plan": [code], header: 1, 'Face\n"Amt"\\': 1}).write_parquet(tmp_path / "in.parquet")
    draft = tomllib.loads(seriatim.init(tmp_path / "in.parquet", tmp_path / "draft.toml").read_text())
    assert draft["plans"] == {'a"] [plans.b] \\': {}}
    assert draft["columns"] == {"face_amount": 'Face "Amt"\\'}
    assert "new_business" not in draft | draft["columns"]


def test_the_command_never_replaces_a_file(tmp_path):
    (tmp_path / "extract.csv").write_text(EXTRACT)
    assert run_command("init", "extract.csv", cwd=tmp_path).stdout == "Wrote valuation.toml\n"
    (draft := tmp_path / "valuation.toml").write_text("edited")
    with pytest.raises(seriatim.InputError, match="exists already"):
        seriatim.init(tmp_path / "extract.csv", draft)
    assert draft.read_text() == "edited"
