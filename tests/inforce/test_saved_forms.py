"""An extract as people save or type it gives the digest of the clean one."""

import gzip
from datetime import date

import polars as pl
import pytest

import seriatim
from support import flat_table, one_plan, random_scenarios

CLEAN = pl.DataFrame(
    {
        "policy_id": ["007", "7", "A-1"],
        "plan": ["T20", "T20", "VA"],
        "issue_date": [date(2015, 3, 31), date(2020, 2, 1), date(2024, 12, 13)],
        "issue_age": [35, 50, 61],
        "face_amount": [250_000.0, 1_000_000.5, 80_000.0],
        "lapse_rate": [0.05, 0.051, None],
        "mortality_table": ["male", "female", "male"],
        "owner": ["José Muñoz", "Zoë", "O'Neil"],
    }
)
PLANS = {
    "T20": {"product": "term", "term_years": 20, "premium": 30, "premium_mode": "monthly"},
    "VA": {
        "product": "variable_annuity",
        "term_years": 9,
        "fund": "us",
        "account_value": 7e4,
        "gmdb": True,
        "lapse_rate": [0.02, 0.1],
    },
}
TABLES = {"male": flat_table(0.004), "female": flat_table(0.003)}


def valuing(inforce, **settings):
    defaults = {"plans": PLANS, "mortality_tables": TABLES, "scenarios": random_scenarios(4, 180)}
    return one_plan(inforce=inforce, **(defaults | settings))


def digest(inforce, **settings):
    return seriatim.value(valuing(inforce, **settings)).digest


@pytest.fixture(scope="module")
def clean():
    return digest(CLEAN)


def text(**columns):
    return CLEAN.with_columns(
        **{
            name: pl.Series(values) if isinstance(values, list) else values
            for name, values in columns.items()
        }
    ).write_csv()


def dates(form):
    return text(issue_date=pl.col("issue_date").dt.strftime(form).str.to_uppercase())


HEADER, _, BODY = text().partition("\n")
SAVED = {
    "plain": text().encode(),
    "semicolons and decimal commas": CLEAN.write_csv(separator=";", decimal_comma=True).encode(),
    "tabs": CLEAN.write_csv(separator="\t").encode(),
    "gzipped": gzip.compress(text().encode()),
    "byte order mark": text().encode("utf-8-sig"),
    "Windows": text().replace("\n", "\r\n").encode("cp1252"),
    "UTF-16": text().encode("utf-16"),
    "header case and spaces": f"{HEADER.replace('_', ' ').title().replace(' Id', ' ID')}\n{BODY}".encode(),
    "title rows": f"In-force extract\nRun on 5 January\n\n{text()}".encode(),
    "empty rows": text().replace("\n", "\n,,,,,,,\n\n").encode(),
    "dollars": text(face_amount=["$250,000.00", "$1,000,000.50", "$80,000.00"]).encode(),
    "percents": text(lapse_rate=["5%", "5.1%", None]).encode(),
    "20150331": dates("%Y%m%d").encode(),
    "31MAR2015": dates("%d%b%Y").encode(),
    "US dates": dates("%-m/%-d/%Y").encode(),
    "Excel day numbers": text(issue_date=[42094, 43862, 45639]).encode(),
    "names in another case": text(
        plan=["t20", "T20 ", "va"], mortality_table=["MALE", "Female", "male"]
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_text_file(form, clean, tmp_path):
    path = tmp_path / ("extract.csv.gz" if form == "gzipped" else "extract.csv")
    path.write_bytes(SAVED[form])
    assert digest(path) == clean


def test_a_workbook(clean, tmp_path):
    CLEAN.write_excel(tmp_path / "extract.xlsx", position="B3")
    assert digest(tmp_path / "extract.xlsx") == clean


def test_hive_partitions_and_globs(clean, tmp_path):
    for (plan,), rows in CLEAN.group_by("plan"):
        (tmp_path / f"plan={plan}").mkdir()
        rows.drop("plan").write_parquet(tmp_path / f"plan={plan}" / "part.parquet")
    assert digest(tmp_path) == digest(f"{tmp_path}/*/*.parquet") == clean


def test_a_column_that_one_file_lacks_is_blank_there(clean, tmp_path):
    CLEAN.head(2).write_parquet(tmp_path / "term.parquet")
    CLEAN.tail(1).drop("lapse_rate").write_csv(tmp_path / "annuity.csv")
    assert digest(tmp_path) == clean


def test_pandas_and_lazy_frames(clean):
    assert digest(CLEAN.to_pandas()) == digest(CLEAN.lazy()) == clean


def test_dates_that_fit_both_orders_ask_for_the_setting():
    typed = CLEAN.with_columns(issue_date=pl.Series(["03/04/2015", "02/01/2020", "12/11/2024"]))
    with pytest.raises(seriatim.InputError, match="date_order"):
        digest(typed)
    meant = CLEAN.with_columns(issue_date=pl.Series([date(2015, 4, 3), date(2020, 1, 2), date(2024, 11, 12)]))
    assert digest(typed, format={"date_order": "day-first"}) == digest(meant)


def test_a_systems_own_names_and_codes(clean):
    theirs = pl.DataFrame(
        {
            "POL_NO": CLEAN["policy_id"],
            "PLAN_CD": [120, 120, 900],
            "Issue Dt": CLEAN["issue_date"],
            "issue_age": CLEAN["issue_age"],
            "SUM_ASSD": CLEAN["face_amount"],
            "face_amount": 0,
            "LAPSE_PCT": [5.0, 5.1, None],
            "GENDER": ["1", "2", "1"],
            "TERM": ["20", "XX", "9"],
        }
    )
    columns = {"policy_id": "POL_NO", "plan": "PLAN_CD", "issue_date": "Issue Dt", "face_amount": "SUM_ASSD"}
    settings = {
        "columns": columns | {"lapse_rate": "LAPSE_PCT", "mortality_table": "GENDER", "term_years": "TERM"},
        "percent_columns": ["lapse_rate"],
        "codes": {
            "plan": {"120": "T20", "900": "VA"},
            "mortality_table": {"1": "male", "2": "female"},
            "term_years": {"xx": 20},
        },
    }
    run = seriatim.value(valuing(theirs, **settings))
    assert run.digest == clean
    assert run.manifest.unread_columns == ["face_amount"]


def test_a_lapse_rate_of_five_names_the_setting_that_settles_it():
    with pytest.raises(seriatim.InputError, match=r'percent_columns = \["lapse_rate"\]'):
        digest(CLEAN.with_columns(lapse_rate=5))


def test_percents_that_are_already_marked_are_not_divided_twice(clean):
    assert (
        digest(CLEAN.with_columns(lapse_rate=pl.Series(["5%", "5.1", None])), percent_columns=["lapse_rate"])
        == clean
    )


def test_a_table_is_chosen_by_sex_and_smoker_status(clean):
    inforce = CLEAN.drop("mortality_table").with_columns(
        Sex=pl.Series(["M", "F", "m"]), smoker=pl.Series(["N", "Y", "N"])
    )
    settings = {
        "plans": {name: plan | {"mortality_table": "{sex}_{smoker}"} for name, plan in PLANS.items()},
        "mortality_tables": {"m_ns": TABLES["male"], "f_sm": TABLES["female"], "f_": flat_table(1)},
        "codes": {"smoker": {"N": "ns", "Y": "sm"}},
    }
    assert digest(inforce, **settings) == clean
    with pytest.raises(seriatim.InputError, match="F_<blank smoker>"):
        digest(inforce.with_columns(smoker=pl.Series(["N", None, "N"])), **settings)


def test_a_near_miss_is_an_error_until_it_is_mapped_or_kept(clean):
    with pytest.raises(seriatim.InputError, match="column lapse_rte is not known; did you mean lapse_rate"):
        digest(CLEAN.rename({"lapse_rate": "lapse_rte"}))
    assert digest(CLEAN.rename({"lapse_rate": "lapse_rte"}), columns={"lapse_rate": "lapse_rte"}) == clean
    assert digest(CLEAN.with_columns(lapse_rte=0.9), keep_columns=["lapse_rte"]) == clean


def test_an_assumption_list_may_be_a_table_in_a_file(clean, tmp_path):
    def with_file(content):
        (tmp_path / "lapse.csv").write_text(content)
        return PLANS | {"VA": PLANS["VA"] | {"lapse_rate": {"file": tmp_path / "lapse.csv", "column": "VA"}}}

    assert digest(CLEAN, plans=with_file("Policy Year,T20,VA\n2,1%,10%\n1,1%,2%\n")) == clean
    with pytest.raises(seriatim.InputError, match="row 3: policy year 2 was expected"):
        digest(CLEAN, plans=with_file("policy_year,va\n1,0.02\n3,0.1\n"))


def test_a_column_wins_over_the_plan_even_for_its_product_and_segment():
    plan = {"term_years": 20, "premium": 0, "segment": "life", "lapse_rate": [0.5]}
    inforce = CLEAN.drop("plan").with_columns(
        product=pl.Series(["term", "TERM", "factor"]), segment=pl.Series([None, "Other", "paid"])
    )
    scenarios = random_scenarios(2, 180).with_columns(factor=2.0)
    run = seriatim.value(valuing(inforce, plans={"all": plan}, scenarios=scenarios), detail=True)
    assert {name: segment.standard for name, segment in run.segments.items()} == {
        "Other": "vm20",
        "life": "vm20",
        "paid": "pv",
    }
    assert run.segments["paid"].stochastic_reserve == 80_000
    assert run.cashflows.filter(segment="life", month=12)["policies"][0] == pytest.approx(0.996 * 0.95)


def test_an_extracts_other_columns_change_nothing(clean):
    others = {"maturity_date": date(2030, 1, 1), "status": pl.lit("A"), "cash_value": 5.0, "issue_year": 1999}
    run = seriatim.value(valuing(CLEAN.with_columns(**others)))
    assert (run.digest, run.manifest.unread_columns) == (clean, ["owner", *others])
