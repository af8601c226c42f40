"""A valuation's settings are named parameters, and its files are found relative to the valuation file."""

import inspect
import pickle

import polars as pl
import pytest

import seriatim
from seriatim import Valuation
from seriatim.inputs.valuation import file_settings
from support import flat_table, one_plan

EVERY_KIND_OF_FILE = """
valuation_date = 2026-12-31
inforce = "inforce/*.csv"
scenarios = "scenarios.csv"
deterministic_scenarios = { generator = "academy", years = 30, curve = "curve.csv" }
mortality_tables = { own = "own.xml", vbt = "soa:3265" }
age_tables = { scale = "scale.csv", bands = { 60 = 0.04 } }
plans.A = { product = "mine.py:term", mortality_table = "own", lapse_rate = { file = "lapse.csv" } }
plans.B = { product = "mine.py:other" }

[segments.life.bonds]
portfolio = "bonds.csv"
ladder = [{ years = 5, share = 1 }]
default_cost = 0.001
investment_expense = 0.001
"""


@pytest.mark.parametrize("function", [Valuation.__init__, Valuation.replace])
def test_every_setting_is_a_typed_and_documented_parameter(function):
    parameters = inspect.signature(function).parameters.values()
    named = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert named.keys() == Valuation.model_fields.keys()
    assert inspect.Parameter.empty not in named.values()
    assert all(f"    {name}: " in Valuation.__doc__ for name in named)


def test_replace_changes_only_what_it_is_given_and_none_removes_a_setting():
    valuation = one_plan(where="issue_age > 30", projection_years=3, keep_columns=["agent"])
    changed = valuation.replace(where=None, new_business=True)
    assert (changed.where, changed.new_business) == (None, True)
    assert (changed.projection_years, changed.keep_columns) == (3, ["agent"])
    with pytest.raises(seriatim.InputError, match="projection_years"):
        valuation.replace(projection_years=0)


def test_a_file_reports_its_missing_and_unknown_keys_together(tmp_path):
    (file := tmp_path / "valuation.toml").write_text('valuation_date = 2026-12-31\ninforse = "a"\nself = 1')
    with pytest.raises(seriatim.InputError) as raised:
        Valuation.read(file)
    for problem in (
        "inforce is required",
        "plans is required",
        "did you mean inforce?",
        "self is not a known",
    ):
        assert problem in str(raised.value)


def test_every_path_is_relative_to_the_valuation_file(tmp_path):
    (file := tmp_path / "valuation.toml").write_text(EVERY_KIND_OF_FILE)
    valuation = Valuation.read(file)
    expected = {
        "inforce": "inforce/*.csv",
        "scenarios": "scenarios.csv",
        "deterministic_scenarios": "curve.csv",
        "mortality_tables.own": "own.xml",
        "age_tables.scale": "scale.csv",
        "segments.life.bonds.portfolio": "bonds.csv",
        "product file": "mine.py",
        "plans.A.lapse_rate": "lapse.csv",
    }
    assert sorted(file_settings(valuation)) == sorted(
        (role, str(tmp_path / to)) for role, to in expected.items()
    )
    assert valuation.plans["B"]["product"] == f"{tmp_path / 'mine.py'}:other"
    assert valuation.mortality_tables["vbt"] == "soa:3265"
    assert pickle.loads(pickle.dumps(valuation)).file == str(file)


def test_a_valuation_prints_briefly_without_rows_or_secrets():
    valuation = one_plan(
        inforce=pl.DataFrame({"policy_id": [f"private{row}" for row in range(5_000)]}),
        scenarios="s3://key:secret@bucket/scenarios.parquet",
        mortality_tables={f"table{number}": flat_table(0) for number in range(100)},
        where="note <> '<b>'",
    )
    for text in (repr(valuation), str(valuation), valuation._repr_html_()):
        assert "a frame of 5,000 rows" in text and "table5 and 94 more" in text
        assert "private" not in text and "secret" not in text
    assert len(repr(valuation).splitlines()) == 8
    assert "<b>" not in valuation._repr_html_()


def test_one_call_changes_one_nested_setting_and_leaves_the_original():
    valuation = one_plan(plan={"npr": {"mortality_table": "table", "interest": 0.04}})
    changes = {"plans.PLAN.npr.interest": 0.03, "plans.plan.premium": None, "segments.term.spread": 0.01}
    changed = valuation.replace(changes | {"scenarios.extend": "flat"})
    assert changed.plans["plan"]["npr"] == {"mortality_table": "table", "interest": 0.03}
    assert (changed.segments["term"].spread, changed.scenarios.extend) == (0.01, "flat")
    assert changed.scenarios.path.equals(valuation.scenarios.path)
    assert ("premium" in changed.plans["plan"], valuation.plans["plan"]["npr"]["interest"]) == (False, 0.04)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("plans.plam.lapse_rate", 0.1, "no plans.plam; did you mean plan"),
        ("mortality_tables.tabel", "soa:3265", "did you mean table"),
        ("plans.plan.lapse_rte", None, "did you mean lapse_rate"),
        ("plans.plan.lapse_rate.file", "rates.csv", "not a table of keys"),
        ("segments.term.sprad", 0.01, "did you mean spread"),
        ("new_busines", True, "did you mean new_business"),
    ],
)
def test_a_nested_change_that_would_change_nothing_is_refused(key, value, message):
    with pytest.raises(seriatim.InputError, match=message):
        one_plan().replace({key: value})
