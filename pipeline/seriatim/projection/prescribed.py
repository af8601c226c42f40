"""The second basis of a run: the same rows on the prescribed assumptions of VM-21's standard projection."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from seriatim.inputs.assumptions.table import Assumption
from seriatim.inputs.basis import AGE_TABLES, MAX_MONTHS
from seriatim.inputs.inforce.categoricals import Floats, fill_nan
from seriatim.inputs.inforce.cohorts import START_AGE, split_into_delay_cohorts, with_earliest_age
from seriatim.inputs.inforce.lookups import RowTables, integers
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.standard_projection import BASIC_MORTALITY, GAPV_INTEREST, SCALE_G2
from seriatim.projection.model import Model
from seriatim.projection.totals import CEDED, NET, PRESCRIBED, PRESCRIBED_CEDED, TotalsByBasis
from seriatim_kernels.ir.graph import ROLLED_MONTHS
from seriatim_kernels.ir.measures import NET_CASHFLOW
from seriatim_kernels.ir.resume import before_roll, resumable
from seriatim_kernels.ir.rows import IN_TABLE
from seriatim_kernels.ir.treaties import shares_ceded, with_treaties
from seriatim_kernels.products.features import prescribed_tables as tables
from seriatim_kernels.products.standard_projection import SCENARIO_DRAW
from seriatim_kernels.reserves.prescribed import YEARS, Gapv, cohort_weights, gapv_mortality

ROWS_AT_ONCE = 4096  # This bounds the memory of the schedules, even if no two contracts are alike.
SCHEDULE_BYTES = 24 * 8 * len(YEARS) * ROWS_AT_ONCE  # About this many arrays of them exist at once.

_BY_YEAR = ("surrender_charge", "rollup.rate", "rollup.to_age", "glwb.withdrawal_rates", "glwb.bonus")
_FIXED = ("sex", "issue_age", "term_years", "tax_qualified", "rmd_age", START_AGE)


class PrescribedModel(Model):
    """This model projects rows on the assumptions of the standard projection."""

    @classmethod
    def beside(cls, company: Model) -> "PrescribedModel":
        draws = np.broadcast_to(company.series[SCENARIO_DRAW], (MAX_MONTHS + 1, company.scenarios))
        return replace(cls(**vars(company)), series=company.series | {SCENARIO_DRAW: draws})

    def groups(self, frame: pl.DataFrame) -> Iterator[Policies]:
        """Yield the groups of rows to project, which must all be in segments that ask for this basis."""
        for policies in map(_with_prescribed_formulas, self.whole_groups(frame)):
            for rows in np.split(np.arange(len(policies)), range(ROWS_AT_ONCE, len(policies), ROWS_AT_ONCE)):
                some = _with_schedules(policies.take(rows), float(self.series[GAPV_INTEREST][0, 0]))
                yield from split_into_delay_cohorts(some)


def prescribed_totals(model: Model, frame: pl.DataFrame) -> TotalsByBasis:
    """Project the rows that ask for it, and return their totals net of reinsurance and the ceded part."""
    asking = model.basis.prescribed_segments
    # If `where` leaves out all of those segments, the model lacks their series.
    if not asking or (rows := model.in_segments(frame, asking)).is_empty():
        return {}
    totals = PrescribedModel.beside(model).totals(rows, [NET_CASHFLOW], ceded=True)
    return {{NET: PRESCRIBED, CEDED: PRESCRIBED_CEDED}[basis]: each for basis, each in totals.items()}


def _with_prescribed_formulas(policies: Policies) -> Policies:
    company, values = policies.basis.formulas(policies.product), policies.numbers
    assert company.prescribed  # The check refuses any product without them.
    prescribed = resumable(company.prescribed) if ROLLED_MONTHS in company.inputs else company.prescribed
    formulas = replace(prescribed, inputs=prescribed.inputs | company.inputs)
    # A rolled row has an old value only if the company's events read it. Otherwise the later one stands.
    later = {before_roll(key): values[key] for key in company.inputs if key in values}
    worked_out = {
        key: later.get(key, np.array(0.0)) for key in formulas.inputs.keys() - company.inputs.keys()
    }
    worked_out["valuation_year"] = np.array(float(policies.basis.valuation_date.year))
    # Internal Revenue Code section 401(a)(9)(C)(v) sets the age by the year of birth.
    issued = values["issue_date"].astype("datetime64[D]").astype("datetime64[Y]").astype(int) + 1970
    born = issued - values["issue_age"]
    worked_out["rmd_age"] = fill_nan(
        values["rmd_age"], np.select([born < 1951, born < 1960], [72.0, 73.0], 75.0)
    )
    formulas = with_treaties(formulas, shares_ceded(formulas.inputs, values))
    return replace(with_earliest_age(policies), formulas=formulas).with_numbers(**worked_out)


def _with_schedules(policies: Policies, interest: float) -> Policies:
    """Return the rows with their inputs by policy year, which are worked out once for rows that are alike."""
    values = policies.numbers
    # Of a charge that is the same in every year, it matters only whether there is one.
    charge = values["surrender_charge"]
    values = values | {"surrender_charge": np.where(charge < IN_TABLE, charge > 0, charge)}
    keys = [key for key in (*_FIXED, *_BY_YEAR) if key in values]
    read = (table for key in _BY_YEAR if key in values for table in RowTables.of(policies, key).tables)
    keys += ["_duration"] * any(table.rates.shape[3] > 1 for table in read)  # It dates the policy years.
    terms = np.column_stack([np.broadcast_to(fill_nan(values[key], -1), len(policies)) for key in keys])
    _, firsts, kinds = np.unique(terms, axis=0, return_index=True, return_inverse=True)
    positions = np.searchsorted(examples := np.sort(firsts), firsts[kinds])
    found = _schedules(policies.take(examples), interest)
    schedules = {key: Assumption(each.T[:, None, :, None]) for key, each in found.items()}
    return replace(policies, schedules=schedules).with_numbers(
        **dict.fromkeys(found, IN_TABLE + positions.astype(np.float64))
    )


def _schedules(policies: Policies, interest: float) -> dict[str, Floats]:
    """Return the inputs of `PrescribedPolicy` that the rows need, each by policy year and row."""
    values, shape = policies.numbers, (len(YEARS), len(policies))

    def by_year(key: str) -> Floats:
        found = RowTables.of(policies, key).values(12.0 * YEARS - values["_duration"])
        return np.broadcast_to(fill_nan(found, 0), shape)

    def at_age(names: tuple[str, str]) -> Floats:
        by_sex = np.array([policies.rates[AGE_TABLES + name][: len(YEARS), -1] for name in names])
        return np.asarray(by_sex[integers(values["sex"]), np.minimum(integers(ages), len(YEARS) - 1)])

    ages = np.broadcast_to(values["issue_age"] + YEARS, shape)
    basic, scale = at_age(BASIC_MORTALITY), at_age(SCALE_G2)
    gapv = Gapv(gapv_mortality(basic, scale), interest)
    found = {
        "basic_mortality": basic,
        "scale_g2": scale,
        "surrender_period": _surrender_periods(by_year("surrender_charge")),
        "level_death_factor": gapv.death_benefit(),
        "maturity_factor": gapv.maturity_benefit(values["term_years"]),
    }
    if "rollup.rate" in values:
        growth = by_year("rollup.rate") * (ages < by_year("rollup.to_age"))
        found["rollup_death_factor"] = gapv.death_benefit(growth)
    if START_AGE in values:
        rates = by_year("glwb.withdrawal_rates")  # No income begins at a rate of 0.
        rider = rates, by_year("glwb.bonus"), (ages >= values[START_AGE]) & (rates > 0)
        weights = cohort_weights(
            gapv.mortality, ages, *rider, values["tax_qualified"] == 1, values["rmd_age"]
        )
        found["annuity_factor"] = gapv.annuity()
        found["first_income_factor"] = gapv.first_income(*rider)
        found["cohorts_started"] = np.cumsum(weights, axis=0)
    return found


def _surrender_periods(charges: Floats) -> Floats:
    """Return each year's column of Table 6.3. Without charges, years 1 to 3 count as their period."""
    charged_years = ((charges > 0) * (YEARS + 1)).max(axis=0)
    is_first_after = (charged_years == YEARS) & (charged_years > 0)
    later = np.where(is_first_after, tables.FIRST_YEAR_AFTER, tables.SUBSEQUENT_YEARS)
    return np.where(
        np.where(charged_years > 0, charged_years, 3) > YEARS, float(tables.IN_CHARGE_PERIOD), later
    )
