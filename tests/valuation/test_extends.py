"""A valuation file that extends another, as the demo's statutory.toml does."""

import pytest

import seriatim
from seriatim import InputError, Valuation
from seriatim.examples.demo import file_to_value
from support import small_demo


@pytest.fixture
def extended(tmp_path):
    small_demo(tmp_path, scale=0)

    def read(text):
        (tmp_path / "heir.toml").write_text(text)
        return Valuation.read(tmp_path / "heir.toml")

    return read


def test_a_file_changes_only_the_keys_that_it_writes(extended, tmp_path):
    heir = extended("""
        extends = "statutory.toml"
        scenarios.seed = 7
        plans.term.npr.interest = 0.04
    """)
    assert (heir.scenarios.seed, heir.scenarios.count, heir.statutory) == (7, 20, True)
    assert heir.plans["term"]["npr"] == {"mortality_table": "cso_{sex}_{smoker}", "interest": 0.04}
    term = extended('extends = "valuation.toml"\nsegments.term.bonds.default_cost = 0.003').segments["term"]
    assert (term.spread, term.bonds.default_cost, term.bonds.investment_expense) == (0.011, 0.003, 0.001)
    assert heir.files == tuple(str(tmp_path / f"{name}.toml") for name in ("heir", "statutory", "valuation"))


def test_a_scenario_file_replaces_the_generator(extended):
    heir = extended('extends = "valuation.toml"\nscenarios.path = "goes.csv"')
    assert heir.scenarios.generator is None and heir.scenarios.path.endswith("goes.csv")


@pytest.mark.parametrize(
    ("name", "message"),
    [("heir.toml", "circle"), ("../valuation.toml", "same folder"), ("lost.toml", "lost.toml")],
)
def test_a_file_that_cannot_be_extended_is_named(extended, name, message):
    with pytest.raises(InputError, match=message):
        extended(f'extends = "{name}"')


def test_a_fault_names_each_file_that_may_hold_it(extended):
    with pytest.raises(InputError, match=r"heir\.toml or valuation\.toml: .*statutry"):
        extended('extends = "valuation.toml"\nstatutry = true')
    with pytest.raises(InputError, match=r"heir\.toml or valuation\.toml: plans\.term"):
        seriatim.check(extended('extends = "valuation.toml"\nplans.term.lapse_rat = 0.1'))


def test_the_demo_is_statutory_unless_that_file_was_deleted(tmp_path):
    valuation = small_demo(tmp_path, scale=0.01)
    statutory = file_to_value(tmp_path)
    assert Valuation.read(statutory).statutory
    assert seriatim.check(statutory).control_totals.height == 11
    statutory.unlink()
    assert seriatim.write_demo(tmp_path) == file_to_value(tmp_path) == valuation
