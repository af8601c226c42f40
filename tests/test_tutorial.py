"""The tutorial runs as it is written, and gives the reserve of the same block converted by plain Python."""

import csv
import re
import shutil
from datetime import datetime
from pathlib import Path

import polars as pl
import pytest

import seriatim
from support import run_command

DOCS = Path(__file__).parents[1] / "docs"
LAPSES = {"PREF": [0.07, 0.06, 0.045, 0.045, 0.045, 0.035], "STD": [0.1, 0.08, 0.06, 0.06, 0.06, 0.045]}
MULTIPLES = {("M", "PREF"): 0.8, ("M", "STD"): 1.1, ("F", "PREF"): 0.85, ("F", "STD"): 1.05}


def blocks(language):
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def converted(row):
    issued, born = (datetime.strptime(row[name], "%m/%d/%Y").date() for name in ("ISSUE_DT", "DOB"))
    months = 12 * (issued.year - born.year) + issued.month - born.month - (issued.day < born.day)
    face = 1000 * int(row["UNITS"].replace(",", ""))
    return {
        "policy_id": row["CO"] + row["POL_NO"],
        "plan": row["RISK"],
        "issue_date": issued,
        "issue_age": (months + 6) // 12,
        "term_years": int(row["PLAN_CD"][1:]),
        "face_amount": face,
        "premium": float(re.sub("[$,]", "", row["MODAL_PREM"])),
        "premium_mode": "annual" if row["BILL_MODE"] == "1" else "monthly",
        "mortality_table": f"vbt_{row['SEX']}",
        "mortality_multiplier": MULTIPLES[row["SEX"], row["RISK"]],
        "maintenance_expense": 55 if face < 500_000 else 80,
    }


def test_the_tutorial_prints_what_it_shows(tmp_path):
    folder = shutil.copytree(DOCS / "tutorial", tmp_path / "tutorial")
    printed = ""
    for command in blocks("sh"):
        done = run_command(*command.split()[1:], cwd=folder)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
        (folder / "valuation.toml").write_text("\n".join(blocks("toml")))
    assert [shown for shown in blocks("text") if shown not in printed] == []

    rows = csv.DictReader((folder / "extract.csv").read_text().splitlines())
    inforce = pl.DataFrame([converted(row) for row in rows if row["POL_STATUS"] == "A"])
    shared = {"product": "term", "commission_rate": [0.8, 0.03]}
    plans = {risk: shared | {"lapse_rate": rates} for risk, rates in LAPSES.items()}
    unmapped = dict.fromkeys(["where", "columns", "codes", "derived"])
    twin = seriatim.Valuation.read(folder / "valuation.toml").replace(unmapped, inforce=inforce, plans=plans)
    reserve = seriatim.open_run(folder / "run").stochastic_reserve
    assert reserve == pytest.approx(seriatim.value(twin).stochastic_reserve, rel=1e-12)
