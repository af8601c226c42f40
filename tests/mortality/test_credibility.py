"""VM-20's credibility, margins and grading, against the examples in its section 9.C.7."""

import numpy as np
import pytest

import seriatim
from seriatim import InputError, load_mortality_table, mortality_credibility
from seriatim.inputs.block import files_named
from support import flat_table, one_plan

STUDY = {"method": "buhlmann", "credibility": 0.96, "sufficient_duration": 30}


def graded(company=0.010, industry=0.012, **settings):
    tables = {"company": flat_table(company, range(100)), "industry": flat_table(industry)}
    return load_mortality_table(tables | STUDY | settings)


@pytest.mark.parametrize(
    ("choice", "weight"), [({}, 9 / 16), ({"grade_after": 35}, 9 / 21), ({"grade_through": 48}, 2 / 9)]
)
def test_the_manuals_three_examples(choice, weight):
    # At age 81 and 96%, the margins are 3.1% and 13.6%.
    expected = weight * 0.010 * 1.031 + (1 - weight) * 0.012 * 1.136
    assert graded(**choice).q(35, 47) == pytest.approx(expected)


def test_a_study_gives_its_credibility_and_then_its_table():
    z = mortality_credibility(np.full(100_000, 100_000), 1, 0.002)["buhlmann"]
    table = graded(credibility=z, sufficient_duration=12)
    assert z == pytest.approx(0.782846, abs=5e-7)
    assert table.q(45, 26) == pytest.approx(0.012371)
    assert (table.q(45, 20), table.q(45, 32)) == pytest.approx((0.010 * 1.088, 0.012 * 1.146))


def test_limited_fluctuation_is_the_square_root_rule_for_equal_amounts():
    deaths = np.arange(100_000) < 300
    z = mortality_credibility(50_000, 1, 0.002, deaths)["limited_fluctuation"]
    assert z == pytest.approx(0.05 / 1.96 * (300 / (1 - 0.003)) ** 0.5)


def test_grading_ends_by_age_100_and_the_table_stays_closed():
    table = graded()
    assert (table.q(70, 30), table.q(70, 31), table.q(70, 51)) == pytest.approx((0.01018, 0.012 * 1.074, 1))


@pytest.mark.parametrize(
    ("settings", "q"),
    [
        ({"credibility": 0.194}, 0.012 * 1.204),
        ({"credibility": 0.195}, 0.010 * 1.204),
        ({"method": "limited_fluctuation", "credibility": 0.5}, 0.010 * 1.091),
        ({"method": "limited_underwriting", "credibility": 0.5}, 0.010 * 1.084),
        ({"method": "limited_underwriting", "credibility": 0}, 0.012 * 1.21),
        ({"improvement": {0: 0.01}, "company_year": 2022}, 0.010 * 1.046 / 0.99**7),
    ],
)
def test_margins_and_improvement(settings, q):
    assert graded(**settings).q(40, 1) == pytest.approx(q)


def test_select_rates_are_kept_on_both_sides():
    table = load_mortality_table(
        {"company": "soa:3265", "industry": "soa:3267"} | STUDY | {"sufficient_duration": 0}
    )
    smoker = load_mortality_table("soa:3267").q(45, 26)
    assert (table.first_age, table.q(45, 1), table.q(45, 26)) == pytest.approx(
        (18, 0.00035 * 1.046, smoker * 1.161)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grade_after": 41}, "at most 40"),
        ({"grade_through": 56}, "to 55"),
        ({"credibility": 96}, "0.96 is 96%"),
        ({"company_year": 2022}, "go together"),
    ],
)
def test_choices_outside_the_manual_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        graded(**settings)


def test_a_valuation_file_finds_the_companys_table_beside_it(tmp_path):
    flat_table(0.01).write_csv(tmp_path / "study.csv")
    (file := tmp_path / "valuation.toml").write_text(
        'valuation_date = 2026-12-31\ninforce = "none.csv"\nscenarios = "none.csv"\nplans.a = {}\n'
        '[mortality_tables.table]\ncompany = "study.csv"\nindustry = "soa:3265"\nmethod = "buhlmann"\n'
        "credibility = 0.96\nsufficient_duration = 30\n"
    )
    tables = seriatim.Valuation.read(file).mortality_tables
    assert load_mortality_table(tables["table"]).q(40, 1) == pytest.approx(0.01046)
    assert str(tmp_path / "study.csv") in files_named(one_plan(mortality_tables=tables))
