"""Improvement by age and calendar year, against the product of each year's rate worked out month by month."""

from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from seriatim.inputs.block import check_block
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.projection.model import Model
from seriatim_kernels.backends import get_backend
from seriatim_kernels.ir import interpreter
from support import flat_table, one_plan

AGES, YEARS = range(40, 50), range(2021, 2030)
# One policy year starts with the calendar year, and the others in April and October.
ISSUED = [date(2027, 1, 1), date(2025, 4, 1), date(2026, 10, 1)]


def fall(age, year):
    return 0.001 * (age - 44) + 0.004 * (min(year, YEARS[-1]) - 2022) * (-1) ** min(year, YEARS[-1])


def grid(years=YEARS, last="2029+"):
    columns = {str(year): [fall(age, year) for age in AGES] for year in years}
    return pl.DataFrame({"attained_age": AGES} | columns).rename({"2029": last})


def valuation(improvement, rows=None, **settings):
    plan = {"improvement": {"scale": "mp", "table_year": 2021} | improvement, "term_years": 7}
    rows = rows or [{"issue_date": day, "issue_age": 40 + i} for i, day in enumerate(ISSUED)]
    tables = {"mortality_tables": {"table": flat_table(0.1)}, "age_tables": {"mp": grid(), "g2": {0: 0.01}}}
    return one_plan("term", rows, plan, **{"new_business": True} | tables | settings)


def expected_claims(future, future_years):
    claims = np.zeros(84)
    for issue_age, issued in enumerate(ISSUED, 40):
        duration, alive = 12 * (2027 - issued.year) + 1 - issued.month, 1.0
        for t in range(84 - duration):
            year, q = (duration + t) // 12, 0.1
            # Months are counted from January 2027. They run from July 2021 to the policy year's middle.
            for month in range(-66, min(12 * year - duration + 6, 12 * future_years)):
                rate = (fall if month < 0 else future)(issue_age + year, 2027 + (month + 6) // 12)
                q *= (1 - rate) ** (1 / 12)
            deaths = alive * (1 - (1 - q) ** (1 / 12))
            claims[t], alive = claims[t] + 1000 * deaths, alive - deaths
    return claims


@pytest.mark.parametrize(
    ("improvement", "future"),
    [
        ({}, fall),
        ({"future_years": 2}, fall),
        ({"future_scale": "g2"}, lambda age, year: 0.01),
        ({"scale": {"file": grid(), "by": ["attained_age", "calendar_year"]}}, fall),
    ],
)
def test_each_calendar_years_rate_is_compounded(tmp_path, improvement, future):
    seriatim.value(valuation(improvement), tmp_path, detail=True)
    claims = pl.read_parquet(tmp_path / "cashflows.parquet")["death_benefits"].to_numpy()[:84]
    assert claims == pytest.approx(expected_claims(future, improvement.get("future_years", 20)), rel=1e-11)


def test_a_stored_run_keeps_its_scale(tmp_path):
    seriatim.value(valuation({}), tmp_path)
    rates = seriatim.open_run(tmp_path).record.model.rates["age_tables.mp"]
    assert rates[45, 0, 2026 - 1900] == fall(45, 2026)
    seriatim.verify(tmp_path)


def test_a_scale_by_age_gives_the_same_bits_beside_one_by_calendar_year():
    rows = [{"issue_age": 40 + i % 3, "improvement_scale": ("g2", "mp")[i // 40]} for i in range(80)]
    mixed = valuation({}, rows)
    assert seriatim.value(mixed).digest == seriatim.value(mixed, chunk_rows=4).digest


@pytest.mark.parametrize(
    ("improvement", "first_needed"),
    [
        ({"table_year": 2019}, 2020),
        ({"scale": {"file": grid(last="2029"), "by": ["attained_age", "calendar_year"]}}, 2022),
    ],
)
def test_a_scale_that_lacks_a_year_is_refused(improvement, first_needed):
    with pytest.raises(seriatim.InputError, match=f"every calendar year from the one shown.*{first_needed}"):
        seriatim.check(valuation(improvement))


def test_the_interpreter_agrees_on_a_date_within_a_year(tmp_path):
    changes = {"table_year": 2021.25, "future_years": 1.5}
    block = check_block(valuation(changes, valuation_date=date(2027, 8, 31)), tmp_path)
    model = Model.of(block.basis, block.rates, block.scenarios)
    rows = [{"issue_date": day, "issue_age": 40 + i, "face_amount": 1000} for i, day in enumerate(ISSUED)]
    [policies] = policies_by_product(pl.DataFrame(rows), model.basis, model.rates)
    arguments = policies.formulas, model.contract_rows(policies), "death_benefits"
    compiled = get_backend().sums_by_policy_year(*arguments)
    assert compiled == pytest.approx(interpreter.sums_by_policy_year(*arguments), rel=1e-11)
    assert compiled.sum() > 1000
