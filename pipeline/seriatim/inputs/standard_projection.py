"""Give VM-21's standard projection its tables and series, and check the segments and rows that ask for it."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from seriatim.errors import suggestion
from seriatim.inputs.basis import AGE_TABLES, Plan, Rates
from seriatim.inputs.inforce.categoricals import Floats
from seriatim.inputs.inforce.cohorts import has_income, is_prescribed, is_waiting, with_earliest_age
from seriatim.inputs.inforce.policies import Policies, is_projected, plan_tables
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.inforce.table_rules import table_violations
from seriatim.inputs.inforce.violations import Violation, list_broken
from seriatim.inputs.mortality import load_age_table, load_mortality_table
from seriatim.inputs.plans import ProductRegistry
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import TEN_YEAR_YIELD, SegmentBasis
from seriatim_kernels.ir.record import Recording
from seriatim_kernels.products.standard_projection import SCENARIO_DRAW, SEXES, departure

# Each pair of names is for males and then females.
BASIC_MORTALITY, SCALE_G2 = ("vm21.iam_m", "vm21.iam_f"), ("vm21.g2_m", "vm21.g2_f")
GAPV_INTEREST = "gapv interest"
SHORTEST_TABLE = 110  # Too few outlive this age for the company's last age to matter.

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_WORKED_OUT = {"earliest_withdrawal_age": "from glwb.withdrawal_rates", "rmd_age": "by year of birth"}
_GIVE_IT = "or give additional_standard_projection_amount in place of standard_projection"


def prescribed_rates() -> Rates:
    """Return the 2012 IAM Basic table, closed at age 120, and Projection Scale G2, from the SOA's library."""
    basic = [load_mortality_table(f"soa:{identity}").closed().rates for identity in (2581, 2582)]
    scale = [load_age_table(f"soa:{identity}") for identity in (2583, 2584)]
    names = (AGE_TABLES + name for name in (*BASIC_MORTALITY, *SCALE_G2))
    return dict(zip(names, (*basic, *scale), strict=True))


def prescribed_series(scenarios: Scenarios) -> dict[str, Floats]:
    """Return the rate that discounts guarantees, and the scenarios' draws of cohorts, each in one row."""
    if TEN_YEAR_YIELD not in scenarios.series:
        return {}
    # Real scenarios all start from the same yield, which is then their median.
    interest = np.full((1, len(scenarios.ids)), np.median(scenarios.series[TEN_YEAR_YIELD][0]))
    return {GAPV_INTEREST: interest, SCENARIO_DRAW: scenarios.ids[None] * _GOLDEN_RATIO % 1}


def default_ages(plan: Plan, columns: Collection[str]) -> dict[str, str]:
    """Return how the ages of a lifetime income are found, for those that a plan leaves out."""
    keys = [key for key in _WORKED_OUT if key not in plan.values and "glwb" in plan.features]
    return {key: _WORKED_OUT[key] + " where blank" * (key in columns) for key in keys}


def standard_projection_problems(
    segments: Mapping[str, SegmentBasis], stats: InforceStats, registry: ProductRegistry
) -> Iterator[str]:
    """Yield each reason why the segments that ask for the standard projection cannot have it."""
    asking = [
        name
        for name, each in segments.items()
        if each.standard_projection and "standard_projection" in each.facts.filing_keys
    ]
    for name, segment in segments.items() if asking else ():
        for key in ("additional_standard_projection_amount", "gross_additional_standard_projection_amount"):
            if getattr(segment, key) is not None:
                yield (
                    f"segments.{name}.{key} cannot stand beside standard_projection, which finds one amount "
                    "for all vm21 segments (VM-21 section 6.A.1); use the same one of the two in each"
                )
    for name in asking:
        lacking = [
            each for i in stats.products[name] if not (each := registry.recordings[i]).formulas.prescribed
        ]
        if not all(isinstance(each, Recording) for each in lacking):
            yield f"segments.{name}: a rolled valuation has the standard projection only if its run had it"
            continue
        for product in sorted({f"{each.product.name} {departure(each)}" for each in lacking}):
            yield (
                f"segments.{name}: product {product}, so the prescribed assumptions may not fit it. Change "
                f"no more of variable_annuity than its lapses, mortality, fees and commissions, {_GIVE_IT}"
            )


@list_broken
def row_violations(policies: Policies) -> Iterator[Violation]:
    """Return the rules that these rows break, of those that the standard projection adds."""
    if not policies.formulas.prescribed:
        return
    values, names = policies.numbers, policies.categoricals["sex"]
    rows = is_prescribed(policies) & is_projected(values)
    required = "is required for the standard projection; add it as a column, or write it in the plan"
    yield Violation("sex", rows & names.where(lambda name: name is None), required)
    unknown = f"is not a known choice; {suggestion('', SEXES)} (translate other codes under [codes.sex])"
    yield Violation("sex", rows & names.where(bool) & np.isnan(values["sex"]), unknown, names)
    yield Violation(
        "tax_qualified", rows & is_waiting(policies) & np.isnan(values["tax_qualified"]), required
    )

    for key, low, high in (("rmd_age", 70, 80), ("earliest_withdrawal_age", 0, 120)):
        invalid = (values[key] < low) | (values[key] > high) | (np.floor(values[key]) < values[key])
        yield Violation(key, rows & invalid, f"must be a whole number from {low} to {high}", values[key])
    # The company's check covers the rates from its own start on, unless that is past the end of cover.
    never_starts = values.get("glwb.start_age", 0) > SHORTEST_TABLE
    if (unchecked := rows & (never_starts | (values["earliest_withdrawal_age"] >= 0))).any():
        yield from table_violations(with_earliest_age(policies), unchecked)
    tables, from_plan = plan_tables(policies, "glwb.withdrawal_rates")
    by_start = tables.where(lambda table: bool(table and "glwb_start_age" in [k.column for k in table.keys]))
    problem = "is by glwb_start_age, but the standard projection has its own ages; give it by attained_age"
    yield Violation("glwb.withdrawal_rates", rows & from_plan & by_start & is_waiting(policies), problem)

    if "partial_withdrawals.rate" not in values:
        problem = "needs the rate that was elected; write partial_withdrawals = { rate = ... } in the plan"
        is_automatic = (values["automatic_withdrawals"] == 1) & ~has_income(policies)
        yield Violation(
            "automatic_withdrawals", rows & is_automatic, problem, values["automatic_withdrawals"]
        )

    last_age = values["_last_age"]
    is_cut_off = (last_age < SHORTEST_TABLE) & (values["issue_age"] + values["term_years"] > last_age)
    problem = (
        "ends all cover at the age shown, which would cut the prescribed mortality short; for the standard "
        f"projection, use a table that runs to age {SHORTEST_TABLE} or more"
    )
    yield Violation("mortality_table", rows & is_cut_off, problem, last_age)
