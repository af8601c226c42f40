"""Bad input is refused before any projection, with every problem at once."""

from datetime import date

import polars as pl
import pytest

import seriatim
from support import flat_table, one_plan, run_command, scenario_frame, small_demo


def refusal(valuation):
    with pytest.raises(seriatim.InputError) as raised:
        seriatim.check(valuation)
    return raised.value


ANNUITY = "variable_annuity"


@pytest.mark.parametrize(
    ("product", "row", "column", "problem"),
    [
        ("term", {"face_amount": None}, "face_amount", "is blank, and plan plan has no value"),
        ("term", {"face_amount": -1.0}, "face_amount", "must be a number from 0"),
        ("term", {"face_amount": float("nan")}, "face_amount", "is not a number"),
        ("term", {"face_amount": float("inf")}, "face_amount", "is not a number"),
        ("term", {"face_amount": 1e300}, "face_amount", "must be a number from 0"),
        ("term", {"policy_count": 1e12}, "face_amount", "times policy_count is over the limit"),
        ("term", {"policy_id": None}, "policy_id", "is blank"),
        ("term", {"lapse_rate": 5}, "lapse_rate", "write 5% as 0.05"),
        ("term", {"mortality_multiplier": 110}, "mortality_multiplier", "110% as 1.1"),
        ("term", {"issue_age": 40.5}, "issue_age", "must be a whole number"),
        ("term", {"issue_age": 1e30}, "issue_age", "must be a whole number"),
        ("term", {"issue_age": 121}, "issue_age", "table table has no rate"),
        ("term", {"term_years": 0}, "term_years", "must be a whole number from 1"),
        ("term", {"issue_date": None}, "issue_date", "is blank"),
        ("term", {"issue_date": date(2027, 1, 1)}, "issue_date", "new_business = true"),
        ("term", {"issue_date": date(2021, 12, 31)}, "issue_date", "the term ended before"),
        ("term", {"premium": 10}, "premium_mode", "is required"),
        ("term", {"plan": "other"}, "plan", "is not one of the plans"),
        ("term", {"plan": None}, "plan", "is not one of the plans"),
        ("term", {"valuation_date": date(2026, 9, 30)}, "valuation_date", "is not the valuation's date"),
        ("term", {"product": "Super Term"}, "product", "keep_columns"),
        (ANNUITY, {"fund": "bonds"}, "fund", "is not a known fund; choose from us"),
        (ANNUITY, {"fund": "ust_1y"}, "fund", "is not a known fund"),
        (ANNUITY, {"gmdb": None}, "gmdb", "is blank"),
        (ANNUITY, {"policy_count": None}, "policy_count", "is blank"),
    ],
)
def test_a_bad_cell_is_named_once(product, row, column, problem):
    sound = {
        "plan": "plan",
        "valuation_date": date(2026, 12, 31),
        "policy_count": 1,
        "mortality_multiplier": 1,
    }
    sound |= {"gmdb": True} if product == ANNUITY else {}
    [fault] = refusal(one_plan(product, [sound, sound | row])).rejects.to_dicts()
    assert (fault["row"], fault["column"]) == (2, column)
    assert problem in fault["problem"]


@pytest.mark.parametrize("day", [2**31 - 1, -(2**31)])
def test_a_databases_infinite_date_is_refused(day):
    valuation = one_plan(new_business=True)
    inforce = valuation.inforce.with_columns(issue_date=pl.lit(day, pl.Int32).cast(pl.Date))
    [fault] = refusal(valuation.replace(inforce=inforce)).rejects.to_dicts()
    assert (fault["column"], fault["value"]) == ("issue_date", str(day))
    assert "is not a date" in fault["problem"]


def test_an_age_below_the_table_names_the_policy_the_table_and_the_age():
    valuation = one_plan(
        rows=[{}, {"issue_age": 17}], plan={"mortality_table": "vbt"}, mortality_tables={"vbt": "soa:3265"}
    )
    assert 'table vbt has no rate; it runs from age 18 to 120. 1 row: row 2 (id P2, "age 17")' in str(
        refusal(valuation)
    )


def test_a_policy_that_has_aged_into_the_table_is_sound():
    valuation = one_plan(
        rows=[{"issue_age": 16, "issue_date": date(2024, 6, 1)}], mortality_tables={"table": "soa:3265"}
    )
    assert seriatim.check(valuation).cells == 29


def test_unknown_and_blank_tables_are_refused_with_counts_and_ids():
    rows = [{"mortality_table": name} for name in ["F", "G", "M", None, "G"]]
    tables = {"F": flat_table(0), "M": flat_table(0)}
    message = str(refusal(one_plan(rows=rows, plan={"mortality_table": None}, mortality_tables=tables)))
    assert 'is not a known table; choose from F, M. 2 rows: row 2 (id P2, "G"), row 5 (id P5, "G")' in message
    assert "is blank, and plan plan has no value to fall back on. 1 row: row 4 (id P4)" in message


def test_a_blank_account_value_is_refused_but_only_where_it_is_read():
    annuity = one_plan(ANNUITY, plan={"account_value": None}).plans["plan"]
    rows = [{"plan": "term", "account_value": "n/a"}, {"plan": "annuity", "account_value": None}]
    valuation = one_plan(ANNUITY, rows, plans={"annuity": annuity, "term": one_plan().plans["plan"]})
    assert refusal(valuation).rejects["id", "column"].rows() == [("P2", "account_value")]


def test_a_future_issue_has_no_account():
    valuation = one_plan(ANNUITY, [{"issue_date": date(2027, 2, 1)}], new_business=True)
    assert "must be 0 for a policy that has not been issued" in str(refusal(valuation))


def test_duplicate_ids_are_found_across_files_and_piles(tmp_path, monkeypatch):
    monkeypatch.setattr("seriatim.inputs.inforce.duplicates.HASHES_AT_ONCE", 3)
    row = one_plan().inforce.drop("policy_id")
    for name, ids in {"a": ["007", *"ABCDEFGH"], "b": ["7", *"HIJKBCDE"]}.items():
        pl.DataFrame({"policy_id": ids}).join(row, how="cross").write_parquet(tmp_path / f"{name}.parquet")
    rejects = refusal(one_plan(inforce=tmp_path)).rejects
    assert sorted(rejects["id"]) == sorted(2 * "BCDEH")
    assert rejects["file"].n_unique() == 2


def test_a_scenario_file_one_month_short_is_refused():
    valuation = one_plan(
        ANNUITY,
        [
            {"issue_date": date(2026, 1, 1), "term_years": 11},
            {"issue_date": date(2026, 2, 1), "term_years": 11},
        ],
        scenarios=scenario_frame(120, ust_1y=0, us=0),
        segments={ANNUITY: {"standard": "pv"}},
    )
    assert "ends at month 120, but the valuation needs 121 months" in str(refusal(valuation))
    assert seriatim.check(valuation.replace(inforce=valuation.inforce.head(1))).cells == 121


def test_rows_without_policies_need_no_scenario_months():
    valuation = one_plan(rows=[{"policy_count": 1, "term_years": 5}, {"policy_count": 0, "term_years": 50}])
    assert seriatim.value(valuation).summary()["policies"] == 2


@pytest.mark.parametrize(
    ("plan", "problem"),
    [
        ({"lapse_rte": 0.1}, "plans.plan.lapse_rte is not a key of this product; did you mean lapse_rate?"),
        ({"coi_multiplier": 1}, "coi_multiplier is not a key of this product"),
        ({"lapse_rate": [0.1, 5]}, "policy year 2 must be a number from 0 to 1"),
        ({"lapse_rate": []}, "the list is empty"),
        ({"lapse_rate": float("nan")}, "must be a number"),
        ({"lapse_rate": True}, "must be a number"),
        ({"lapse_rate": None}, "is required; add the column, or write it in plan plan"),
        ({"account_value": [1000]}, "must be one number"),
        ({"gmdb": "yes"}, "must be true or false"),
        ({"premium_mode": "weekly"}, "weekly is not a choice"),
        ({"fund": "uss"}, "there is no fund uss; did you mean us?"),
        ({"mortality_table": "tabel"}, "there is no table tabel"),
        ({"product": "annuity"}, "annuity is not a product"),
        ({"product": None}, "plans.plan.product is required"),
        ({"segment": 5}, "segment: must be a name"),
        ({"dynamic_lapse": {"slope": 1}}, "dynamic_lapse.cap"),
        ({"dynamic_lapse": {"slope": 1, "threshold": 1, "floor": 2, "cap": 1}}, "cannot be below floor"),
    ],
)
def test_a_bad_plan_key_is_named(plan, problem):
    assert problem in str(refusal(one_plan(ANNUITY, plan=plan)))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"new_busines": True}, "new_busines is not a known key; did you mean new_business?"),
        (
            {"segments": {"term": {"sprad": 0.01}}},
            "segments.term.sprad is not a known key; did you mean spread?",
        ),
        ({"segments": {"term": {"spread": 0.8}}}, "0.008 is 80 basis points"),
        ({"segments": {"term": {"starting_assets": float("nan")}}}, "segments.term.starting_assets"),
        ({"segments": {"trem": {}}}, "segments.trem: no plan or row is in it"),
        ({"plans": {str(plan): {} for plan in range(10_001)}}, "at most 10000"),
        ({"projection_years": 151}, "projection_years"),
        ({"inforce": one_plan().inforce.clear()}, "the in-force has no rows"),
        ({"inforce": one_plan().inforce.drop("policy_id")}, "has no column policy_id"),
        ({"inforce": 5}, "inforce must be a file"),
    ],
)
def test_a_bad_setting_is_named(settings, problem):
    with pytest.raises(seriatim.InputError) as raised:
        seriatim.check(one_plan(**settings))
    assert problem in str(raised.value)


def test_a_segment_of_products_with_different_standards_must_choose():
    plans = {name: one_plan(name).plans["plan"] | {"segment": "all"} for name in ("term", ANNUITY)}
    valuation = one_plan(ANNUITY, [{"plan": name} for name in plans], plans=plans)
    assert "segments.all.standard is required" in str(refusal(valuation))


def test_the_command_lists_every_problem_at_once_and_writes_the_rejects(tmp_path):
    valuation = small_demo(tmp_path)
    valuation.write_text(
        valuation.read_text().replace("soa:2582", "soa:2975").replace("years = 85", "years = 9")
    )
    inforce = pl.read_parquet(tmp_path / "inforce.parquet")
    inforce[3, "face_amount"], inforce[4, "policy_id"], inforce[5, "plan"] = -1, "=1+1", "trem"
    inforce[6, "policy_id"] = "=1+1"
    inforce.write_parquet(tmp_path / "inforce.parquet")

    done = run_command("value", valuation, "--out", tmp_path / "run")

    assert (done.returncode, done.stdout) == (2, "")
    for problem in (
        "soa:2975",
        "ends at month 108",
        "column face_amount",
        "column plan",
        "more than one row",
        "rejects.csv",
    ):
        assert problem in done.stderr
    assert "Traceback" not in done.stderr
    rejects = pl.read_csv(tmp_path / "run" / "rejects.csv").sort("row")
    assert rejects["row", "id"].rows() == [(4, "T00000004"), (5, "'=1+1"), (6, "T00000006"), (7, "'=1+1")]
    assert not list((tmp_path / "run").glob("chunks/*"))


@pytest.mark.parametrize(
    "settings",
    [
        {"rows": [{"segment": "east\x1b[2J"}]},
        {"rows": [{"policy_id": "P\x1b[2J"}]},
        {"plan": {"segment": "east\x0b"}},
        {"segments": {"east\x1b": {}}},
        {"plans": {"T\x0020": {"product": "term"}}},
        {"mortality_tables": {"table": flat_table(0), "old\x07": flat_table(0)}},
        {"rows": [{"segment": "E"}], "codes": {"segment": {"E": "east\x1b"}}},
    ],
)
def test_a_name_with_a_control_character_is_refused_and_not_echoed(settings):
    with pytest.raises(seriatim.InputError, match="holds a control character") as raised:
        seriatim.check(one_plan(**settings))
    assert all(problem.isprintable() for problem in raised.value.problems)


def test_the_list_of_rejects_replaces_only_an_earlier_list(tmp_path):
    valuation = one_plan(rows=[{"issue_age": -1}])
    valuation.inforce.write_csv(inforce := tmp_path / "inforce.csv")
    (link := tmp_path / "link.csv").symlink_to(inforce)
    (notes := tmp_path / "notes.csv").write_text("mine")
    before, valuation = inforce.read_text(), valuation.replace(inforce=tmp_path / "in*.csv")
    for file, message in {
        inforce: "another of this command's files",
        link: "another of this command's files",
        notes: "did not write it",
        notes / "rejects.csv": "cannot be written",
    }.items():
        with pytest.raises(seriatim.InputError, match=message):
            seriatim.check(valuation, rejects=file)
    assert (inforce.read_text(), notes.read_text()) == (before, "mine")
    for _ in range(2):
        with pytest.raises(seriatim.RejectedRows):
            seriatim.check(valuation, rejects=tmp_path / "rejects.csv")
    assert pl.read_csv(tmp_path / "rejects.csv")["row", "column"].rows() == [(2, "issue_age")]


def test_a_file_without_ids_is_refused_even_if_it_has_no_rows(tmp_path):
    valuation = one_plan()
    valuation.inforce.write_csv(tmp_path / "policies.csv")
    (tmp_path / "notes.csv").write_text("author,remark\n")
    assert "notes.csv has no column policy_id" in str(refusal(valuation.replace(inforce=tmp_path)))
