"""Check the formula reserves that rows give, and find each annuity's reserving category under VM-22."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from seriatim.inputs.inforce.categoricals import Floats, Mask
from seriatim.inputs.inforce.columns import column_of
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.inforce.violations import Violation
from seriatim.inputs.valuation import AnnuityCategory, Segment, Valuation
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.treaties import yrt_treaties
from seriatim_kernels.products import BUILT_IN
from seriatim_kernels.reserves.standards import FORMULA_RESERVE, STANDARDS

_NEEDED = (
    "is required, as the policy is outside principle-based reserving. So is all life insurance issued before "
    "2017, every annuity that is not variable issued before 2026, and any policy issued before its segment's "
    "operative_date (Valuation Manual, Section II). Give its reserve per policy, before reinsurance; or "
    "leave out statutory = true to model it, for a figure that cannot be booked"
)
_NEEDED_IF_EXCLUDED = "is required, as the segment holds it if it passes the exclusion test"
_UNUSED = (
    "is given, but {} applies to the policy. Leave it blank or 0 or, if the policy is exempt or was issued "
    "in the transition, write a later operative_date for segment {}"
)
_UNUSED_AT_ANY_DATE = "is given, but {} applies to segment {} whatever the issue date; leave it blank or 0"


def formula_reserves(policies: Policies) -> Floats:
    """Return the formula reserve that each row gives for one policy, or NaN."""
    if FORMULA_RESERVE in policies.numbers:
        return policies.numbers[FORMULA_RESERVE]
    is_given = FORMULA_RESERVE in policies.batch.columns
    return policies.frame[FORMULA_RESERVE].to_numpy() if is_given else np.array(math.nan)


def formula_violations(policies: Policies, valuation: Valuation) -> Iterator[Violation]:
    """Require a formula reserve of every row that may hold one, and of no other."""
    if not (valuation.statutory or FORMULA_RESERVE in policies.numbers):
        return
    given, count = formula_reserves(policies), policies.numbers["policy_count"]
    names = policies.classification.map(lambda row: row.segment)
    for name in dict.fromkeys(names.values):
        segment, rows = valuation.segments.get(name, Segment()), names.where(name.__eq__) & (count > 0)
        facts = STANDARDS[segment.standard or policies.formulas.standard]
        if not facts.is_modelled or (facts.excludes_to_formula and segment.stochastic_exclusion):
            problem = _NEEDED_IF_EXCLUDED if facts.is_modelled else _NEEDED
            yield Violation(FORMULA_RESERVE, rows & np.isnan(given), problem)
            invalid = rows & ((given < 0) | (given * count > LARGEST_AMOUNT))
            problem = f"must be from 0 to {LARGEST_AMOUNT:g} for the row"
            yield Violation(FORMULA_RESERVE, invalid, problem, given)
            yield from credit_violations(policies, rows, rows, "formula reserve")
        elif valuation.statutory:
            problem = (_UNUSED if facts.operative_date else _UNUSED_AT_ANY_DATE).format(facts.title, name)
            yield Violation(FORMULA_RESERVE, rows & (abs(given) > 0), problem, given)


def credit_violations(policies: Policies, rows: Mask, is_given: Mask, reserve: str) -> Iterator[Violation]:
    """Require the credit for yearly renewable term of those rows whose reserve is given."""
    for name in yrt_treaties(policies.formulas.inputs):
        credit = policies.numbers[key := f"{name}.reserve_credit"]
        cedes = rows & (policies.numbers[f"{name}.share"] > 0)
        problem = f"is required, as the {reserve} is given; add the column {column_of(key)}, or write 0"
        yield Violation(key, cedes & is_given & np.isnan(credit), problem)
        yield Violation(key, rows & (credit < 0), "cannot be negative", credit)


def is_payout(formulas: Formulas) -> bool:
    """Return whether an annuity only pays an income, and so has no account (VM-22 section 3.F.1)."""
    return formulas.nodes[formulas.opening.state["account"]].constant == 0


def annuity_category_of(products: Sequence[Formulas]) -> AnnuityCategory | None:
    """Return the reserving category of these products, if they are all built in and have the same one."""
    categories = {_category(product) for product in products}
    return categories.pop() if len(categories) == 1 else None


def _category(product: Formulas) -> AnnuityCategory | None:
    if product.name not in BUILT_IN or not STANDARDS[product.standard].excludes_to_formula:
        return None
    return "payout" if is_payout(product) else "accumulation"
