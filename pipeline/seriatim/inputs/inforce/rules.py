"""The rules that a row of the in-force must satisfy before it is projected.

A missing input is NaN, which fails every comparison, so only the rule about missing inputs reports it.
"""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from seriatim.errors import suggestion
from seriatim.inputs.basis import EPOCH, MAX_MONTHS, Basis
from seriatim.inputs.inforce.categoricals import Floats, Mask
from seriatim.inputs.inforce.cohorts import LOCKED_RATE, cohort_ages, lacks_locked_rate
from seriatim.inputs.inforce.columns import column_of
from seriatim.inputs.inforce.extract import Extract, has_percent_sign
from seriatim.inputs.inforce.policies import (
    CATEGORICAL_KINDS,
    FUTURE_YEARS,
    Classification,
    Classified,
    Names,
    Policies,
    Unclassified,
    improvement_limit,
    plan_tables,
)
from seriatim.inputs.inforce.table_rules import missing_keys, table_violations
from seriatim.inputs.inforce.violations import Violation, list_broken
from seriatim.inputs.plans import describe_range, is_share
from seriatim.io.headers import CONTROL_CHARACTER
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT, Input
from seriatim_kernels.ir.rows import IN_TABLE
from seriatim_kernels.ir.treaties import has_amount_at_risk
from seriatim_kernels.reserves.standards import STANDARDS

_MULTIPLIER = "mortality_multiplier"
_TABLE_RATING = re.compile(r"rating|rated|rtg|sub_?(standard|std)|table|tbl|extra")
_UNPRINTABLE = "holds a control character; remove it"
_NO_DEATHS = (
    "would mean that no one dies. A standard life is 1, and table 2 is usually 1.5; "
    "say what each table rating stands for under [codes]"
)


@list_broken
def identity_violations(cells: pl.DataFrame, classified: Classified, basis: Basis) -> Iterator[Violation]:
    """Check each row's id, plan, product, segment and valuation date."""
    ids = cells["policy_id"]
    yield Violation("policy_id", ids.is_null().to_numpy(), "is blank; every row needs an id of its own")
    unprintable = ids.str.contains(CONTROL_CHARACTER).fill_null(False).to_numpy()
    yield Violation("policy_id", unprintable, _UNPRINTABLE)
    segments = classified.map(lambda row: row.segment if isinstance(row, Classification) else "")
    unprintable = segments.where(lambda name: bool(re.search(CONTROL_CHARACTER, name)))
    yield Violation("segment", unprintable, _UNPRINTABLE)

    culprits = classified.map(lambda row: row.column if isinstance(row, Unclassified) else None)
    if any(culprits.values):
        plans = classified.map(lambda row: None if row.plan is None else basis.plans[row.plan].name)
        products = ", ".join(dict.fromkeys(product.name.casefold() for product in basis.products))
        problems: dict[str, str | Names] = {
            "plan": f"is not one of the plans; {suggestion('', [plan.name for plan in basis.plans])}",
            "product": f"is not a product; choose from {products}, "
            'or write keep_columns = ["product"] if it means something else',
            "segment": plans.map("is blank, and plan {} has none to fall back on".format),
        }
        for column, problem in problems.items():
            yield Violation(column, culprits.where({column}.__contains__), problem)
    if "valuation_date" in cells.columns:
        differs = cells["valuation_date"].ne_missing(basis.valuation_date).to_numpy()
        yield Violation("valuation_date", differs, f"is not the valuation's date, {basis.valuation_date}")


@list_broken
def ambiguous_cells(
    extract: Extract, raw: pl.DataFrame, cells: pl.DataFrame, basis: Basis
) -> Iterator[Violation]:
    """Check for numbers that are in range, but are more likely to be percents or table ratings."""
    for key, header in extract.names.items():
        rules = [product.inputs[key] for product in basis.products if key in product.inputs]
        least = max((rule.percent_from or math.inf for rule in rules), default=math.inf)
        if least == math.inf or header in extract.percents or header in extract.codes:
            continue
        # A larger number is out of range, which has its own message.
        if (large := cells[key].abs().is_between(least, max(rule.high for rule in rules))).any():
            problem = (
                f"means {least:.0%} or more, which is unlikely. If the column is in percent, write "
                f'percent_columns = ["{column_of(key)}"]; if the rate is meant, write it as text, with %'
            )
            unsigned = large & ~has_percent_sign(raw, header)
            yield Violation(key, unsigned.fill_null(False).to_numpy(), problem)
    if _MULTIPLIER in cells.columns:
        multipliers = cells[_MULTIPLIER].to_numpy()
        is_in_plan = any(plan.values.get(_MULTIPLIER, 1.0) != 1.0 for plan in basis.plans)
        if is_in_plan and _TABLE_RATING.search(extract.names[_MULTIPLIER]):
            problem = (
                f"seems to be a table rating, but would replace the plan's {_MULTIPLIER}. "
                "Map the column to rating, which multiplies it"
            )
            yield Violation(_MULTIPLIER, ~np.isnan(multipliers), problem)
        else:
            yield Violation(_MULTIPLIER, multipliers == 0, _NO_DEATHS)


@list_broken
def input_violations(policies: Policies, basis: Basis, funds_known: bool) -> Iterator[Violation]:
    """Check that each input is present and keeps the rules that its product declares."""
    values, formulas = policies.numbers, policies.formulas
    for key, rule in formulas.inputs.items():
        if np.isnan(value := values[key]).any():
            yield from _missing_input(policies, key, basis, funds_known)
        if rule.optional:
            continue
        if rule.kind in ("number", "whole"):
            yield from _range_violations(key, rule, value, values["policy_count"])
        if rule.zero_before_issue and basis.new_business:
            funded = (values["_duration"] <= 0) & (abs(value) > 0)
            yield Violation(key, funded, "must be 0 for a policy that has not been issued", value)
        if rule.not_below and rule.kind not in CATEGORICAL_KINDS:
            below = (value < values[rule.not_below]) & (values[rule.not_below] < IN_TABLE)
            yield Violation(key, below, f"cannot be below {rule.not_below}", value)
        if rule.adjustment and (given := abs(value - rule.default_number) > 0).any():
            problem = f"would change nothing, since no event of product {formulas.name} reads it"
            unused, shown = given & (key not in formulas.inputs_read), policies.categoricals.get(key, value)
            yield Violation(key, unused, f"{problem}; use it, or remove it", shown)
    if FUTURE_YEARS in values:
        limits = policies.classification.numbers(lambda row: improvement_limit(row, basis))
        for name, standard in STANDARDS.items():
            if limit := standard.improvement_limit:
                too_long = (limits == limit) & (values[FUTURE_YEARS] > limit)
                problem = f"must be at most {limit} in a {name} segment (VM-20 section 9.C.7.f)"
                yield Violation(FUTURE_YEARS, too_long, problem, values[FUTURE_YEARS])
    if "rating" in values and formulas.inputs["rating"].adjustment:
        yield Violation("rating", values["rating"] == 0, _NO_DEATHS, values["rating"])
    if (
        (shares := formulas.with_role("yrt share"))
        and formulas.has_cover
        and not has_amount_at_risk(formulas)
    ):
        problem = (
            f"cedes an amount at risk, but product {formulas.name} has no death benefit that is state.deaths "
            "times an amount per policy; remove the treaty, or set state.deaths and state.amount_at_risk"
        )
        yield Violation(shares[0], np.array(True), problem, values[shares[0]])
    if cohort_ages(policies):
        problem = f"is required with cohorts, as withdrawals may have begun; add {column_of(LOCKED_RATE)}"
        yield Violation(LOCKED_RATE, lacks_locked_rate(policies), problem)
    for total in dict.fromkeys(rule.part_of for rule in formulas.inputs.values() if rule.part_of):
        yield _parts_exceed_total(total, values, formulas.inputs)


@list_broken
def coverage_violations(policies: Policies, basis: Basis) -> Iterator[Violation]:
    """Check that each row is in force, and that its tables have rates for the whole of its coverage."""
    values, inputs = policies.numbers, policies.formulas.inputs
    issued = values["issue_date"]
    if not basis.new_business:
        problem = "is after the valuation date; write new_business = true to admit it"
        yield Violation("issue_date", issued > (basis.valuation_date - EPOCH).days, problem, issued)
    if not policies.formulas.has_cover:
        yield from table_violations(policies, ~np.isnan(issued))
        return
    valid = ~np.isnan(values["_duration"] + values["issue_age"] + values["term_years"])
    for key in ("issue_age", "term_years"):
        valid = valid & ~_is_out_of_range(values[key], inputs[key])
    months_left = 12 * values["term_years"] - values["_duration"]
    problem = "the term ended before the valuation date; remove the row"
    yield Violation("issue_date", valid & (months_left < 0), problem, issued)

    valid = valid & ~np.isnan(values["_last_age"])
    too_long = valid & (values["_end_month"] > MAX_MONTHS)
    problem = f"cover runs past the limit of {MAX_MONTHS:,} months of projection"
    yield Violation("issue_date", too_long, problem, issued)

    for key, rule in inputs.items():
        if rule.cover != "any":
            yield _term_too_short(key, rule, values, valid)
    yield from table_violations(
        policies, valid & ~too_long & (values["_first_month"] < values["_stop_month"])
    )


def _missing_input(policies: Policies, key: str, basis: Basis, funds_known: bool) -> Iterator[Violation]:
    """Yield the rows on which an input has no value, and those on which it names nothing that exists."""
    inputs, missing = policies.formulas.inputs, np.isnan(policies.numbers[key])
    needed = abs(policies.numbers[other]) > 0 if (other := inputs[key].needed_with) else np.array(True)
    if (from_table := plan_tables(policies, key)[1]).any():
        yield from missing_keys(policies, key, missing & from_table & needed)
        missing = missing & ~from_table
    if inputs[key].optional:
        return
    if names := policies.categoricals.get(key):
        kind, is_named = inputs[key].kind, names.where(lambda name: name is not None)
        if kind != "fund" or funds_known:
            hint = suggestion("", inputs[key].choices or basis.names(kind))
            yield Violation(key, missing & is_named, f"is not a known {kind}; {hint}", names)
        missing = missing & ~is_named
    alternatives = [key, *(other for other, rule in inputs.items() if rule.instead_of == key)]
    if blank := [column for column in alternatives if column in policies.batch.columns]:
        column, problem = blank[0], "is blank, and plan {} has no value to fall back on"
    else:
        named = f" {' or '.join(map(column_of, alternatives))}" if "." in key else ""
        column, problem = key, f"is required; add the column{named}, or write it in plan {{}}"
    plans = policies.classification.map(lambda row: basis.plans[row.plan].name)
    yield Violation(column, missing & needed, plans.map(problem.format))


def _range_violations(key: str, rule: Input, value: Floats, policy_count: Floats) -> Iterator[Violation]:
    problem = f"must be {describe_range(rule)}"
    if is_share(rule):
        problem += f'; if the column is in percent, write percent_columns = ["{column_of(key)}"]'
    yield Violation(key, _is_out_of_range(value, rule), problem, value)
    is_amount = rule.high == LARGEST_AMOUNT and key != "policy_count"
    if is_amount and (too_large := value * policy_count > LARGEST_AMOUNT).any():
        problem = f"times policy_count is over the limit of {LARGEST_AMOUNT:g} for a row; split the row"
        yield Violation(key, too_large & (value <= rule.high), problem, value)


def _is_out_of_range(value: Floats, rule: Input) -> Mask:
    above = (value > rule.high) & (value < IN_TABLE) if rule.by_policy_year else value > rule.high
    outside: Mask = (value < rule.low) | above
    return outside | (np.floor(value) < value) if rule.kind == "whole" else outside


def _parts_exceed_total(total: str, values: Mapping[str, Floats], inputs: Mapping[str, Input]) -> Violation:
    """Mark the rows whose parts, such as the funds of an account, add up to more than their total."""
    parts = {key: rule for key, rule in inputs.items() if rule.part_of == total}
    shares = sum((values[key] for key in parts if is_share(parts[key])), 0 * values[total])
    amounts = sum((values[key] for key in parts if not is_share(parts[key])), shares * values[total])
    rounding = 0.005 * len(parts)  # Each part may have been rounded to the cent.
    exceeds = (shares > 1 + 1e-9) | (amounts > values[total] * (1 + 1e-9) + rounding)
    tables = ", ".join(dict.fromkeys(key.partition(".")[0] for key in parts))
    problem = f"is less than its parts add up to: {tables}"
    return Violation(total, exceeds | (values[total] >= IN_TABLE), problem, values[total])


def _term_too_short(key: str, rule: Input, values: Mapping[str, Floats], valid: Mask) -> Violation:
    term, to_last_age = values["term_years"], values["_last_age"] - values["issue_age"]
    if rule.cover == "for life":
        problem = f"ends the cover, but {key.partition('.')[0]} is for life; write 999"
        return Violation("term_years", valid & (term < to_last_age), problem, term)
    years = values[key] + (values[rule.after_years] if rule.after_years else 0)
    beyond = valid & (values[key] > 0) & ((years > term) | (years > to_last_age))
    return Violation(key, beyond, "runs past term_years, or past the mortality table's last age", values[key])
