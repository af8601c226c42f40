import csv
import pickle

import polars as pl
import pytest
from pydantic import BaseModel, ValidationError

from seriatim.io.faults import Faults, RejectedRows, rejects_file, validation_problems


def faulty(values, file="a.csv"):
    rows = pl.DataFrame({"value": values}).with_row_index("row", 2)
    return rows.with_columns(file=pl.lit(file), id=None, column=pl.lit("q"), problem=pl.lit("is wrong"))


def test_faults_of_one_kind_make_one_line_and_a_full_list():
    faults = Faults()
    faults.add(faulty(["x"]).clear())
    assert not faults
    faults.add(faulty(["x"] * 150_000))
    faults.add(faulty(["y"]))
    faults.note("no plan is defined")
    with pytest.raises(RejectedRows) as caught:
        faults.raise_if_any()
    assert caught.value.problems == [
        "no plan is defined",
        'a.csv, column q: is wrong. 150,001 rows: row 2 ("x"), row 3 ("x"), row 4 ("x"), ...',
    ]
    assert caught.value.rejects["value"].to_list() == ["x"] * 150_000 + ["y"]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_lines_are_capped_but_no_fault_goes_uncounted():
    faults = Faults()
    faults.add(pl.concat(faulty(["x"], f"{number}.csv") for number in range(70)))
    assert len(faults.problems()) == 51
    assert faults.problems()[-1].startswith("and 20 more")
    assert faults.rejects().height == 70


def test_rejects_hold_no_formulas(tmp_path):
    faults = Faults()
    faults.add(faulty(["=1+1", "@A1", "-2+3", "+1", "-5", "a,\nb"]))
    rejects_file(tmp_path / "run" / "rejects.csv").write(faults.write_csv)
    with (tmp_path / "run" / "rejects.csv").open(newline="") as file:
        values = [row["value"] for row in csv.DictReader(file)]
    assert values == ["'=1+1", "'@A1", "'-2+3", "'+1", "-5", "a,\nb"]


def test_refused_settings_are_named_with_the_keys_of_their_own_table():
    class Rung(BaseModel, extra="forbid"):
        years: int

    class Settings(BaseModel, extra="forbid"):
        ladders: dict[str, list[Rung] | None]
        count: int

    with pytest.raises(ValidationError) as raised:
        Settings(ladders={"count": [{"yeras": 5}]}, count="s3://me:hunter2@bucket")
    missing, unknown, wrong = validation_problems(raised.value, Settings, hints={"count": "such as 10"})
    assert missing == "ladders.count.0.years is required"
    assert unknown == "ladders.count.0.yeras is not a known key; did you mean years?"
    assert wrong.startswith("count: ") and wrong.endswith(", not 's3://bucket' (such as 10)")
    assert "bucket" not in validation_problems(raised.value, Settings, show_values=False)[-1]
