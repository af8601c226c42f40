"""What a row must satisfy to be projected. Each rule gives the rows that break it."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from seriatim.errors import suggestion
from seriatim.inputs import limits
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.breach import Breach, only_broken
from seriatim.inputs.inforce.coded import Coded, Floats, Mask
from seriatim.inputs.inforce.membership import Member, Outsider
from seriatim.inputs.inforce.policies import FUTURE_YEARS, LISTED, WORDS, Policies, is_under_vm20
from seriatim.inputs.inforce.table_rules import table_breaches
from seriatim.inputs.plans import EPOCH, column_of, is_share, range_of
from seriatim_kernels.formulas.graph import Formulas, Step
from seriatim_kernels.interface.inputs import LARGEST_AMOUNT, Input
from seriatim_kernels.products.mortality import VM20_FUTURE_YEARS

NO_DEATHS = (
    "would mean that no one dies. A standard life is 1, and table 2 is usually 1.5; "
    "say what each table rating stands for under [codes]"
)


@only_broken
def identity_breaches(
    cells: pl.DataFrame, members: Coded[Member | Outsider], basis: Basis
) -> Iterator[Breach]:
    if cells["policy_id"].has_nulls():
        blank = cells["policy_id"].is_null().to_numpy()
        yield Breach("policy_id", blank, "is blank; every row needs an id of its own")
    outsiders = members.map(lambda member: member if isinstance(member, Outsider) else Outsider(None))
    for column in sorted({outsider.column for outsider in outsiders.values if outsider.column}):
        yield _outside_for(column, outsiders)
    if "valuation_date" in cells.columns:
        differs = cells["valuation_date"].ne_missing(basis.valuation_date).to_numpy()
        yield Breach("valuation_date", differs, f"is not the valuation's date, {basis.valuation_date}")


def _outside_for(column: str, outsiders: Coded[Outsider]) -> Breach:
    rows = outsiders.where(lambda outsider: outsider.column == column)
    return Breach(column, rows, outsiders.map(lambda outsider: outsider.problem))


@only_broken
def input_breaches(policies: Policies, basis: Basis, funds_known: bool) -> Iterator[Breach]:
    values, inputs = policies.numbers, policies.formulas.inputs
    for key, rule in inputs.items():
        if rule.optional:
            continue
        if (unread := np.isnan(values[key])).any():
            written = policies.words[key].where(_is_written) if rule.kind in WORDS else np.array(False)
            yield _missing(policies, key, unread & ~written, basis)
            if rule.kind in WORDS and (rule.kind != "fund" or funds_known):
                names = list(rule.choices or basis.names(rule.kind))
                problem = f"is not a known {rule.kind}; {suggestion('', names)}"
                yield Breach(key, unread & written, problem, policies.words[key])

        if rule.kind in ("number", "whole"):
            problem = f"must be {range_of(rule)}"
            if is_share(rule):
                problem += f'; if the column is in percent, write percent_columns = ["{column_of(key)}"]'
            yield Breach(key, _out_of_range(values[key], rule), problem, values[key])
            is_amount = rule.high == LARGEST_AMOUNT and key != "policy_count"
            if is_amount and (large := values[key] * values["policy_count"] > LARGEST_AMOUNT).any():
                problem = (
                    f"times policy_count is over the limit of {LARGEST_AMOUNT:g} for a row; split the row"
                )
                yield Breach(key, large & (values[key] <= rule.high), problem, values[key])
        if rule.zero_before_issue and basis.new_business:
            funded = (values["_duration"] <= 0) & (abs(values[key]) > 0)
            yield Breach(key, funded, "must be 0 for a policy that has not been issued", values[key])
        if rule.not_below and rule.kind not in WORDS:
            below = (values[key] < values[rule.not_below]) & (values[rule.not_below] != LISTED)
            yield Breach(key, below, f"cannot be below {rule.not_below}", values[key])
        if rule.adjustment and (given := abs(values[key] - rule.default_number) > 0).any():
            name = policies.formulas.name
            problem = f"would change nothing, since no event of product {name} reads it; use it, or remove it"
            unused = given & (not _is_read(key, policies.formulas))
            yield Breach(key, unused, problem, policies.words.get(key, values[key]))
    if FUTURE_YEARS in inputs:
        limited = policies.members.where(lambda member: is_under_vm20(member, basis))
        too_long = limited & (values[FUTURE_YEARS] > VM20_FUTURE_YEARS)
        problem = f"must be at most {VM20_FUTURE_YEARS} in a vm20 segment (VM-20 section 9.C.7.f)"
        yield Breach(FUTURE_YEARS, too_long, problem, values[FUTURE_YEARS])
    if "rating" in inputs and inputs["rating"].adjustment:
        yield Breach("rating", values["rating"] == 0, NO_DEATHS, values["rating"])
    for whole in dict.fromkeys(rule.part_of for rule in inputs.values() if rule.part_of):
        yield _parts_over(whole, values, inputs)


def _is_read(key: str, formulas: Formulas) -> bool:
    operands = (operand for step in formulas.steps for operand in step.operands)
    return any(formulas.steps[operand] == Step("input", name=key) for operand in operands)


def _is_written(word: str | None) -> bool:
    return word is not None


def _missing(policies: Policies, key: str, missing: Mask, basis: Basis) -> Breach:
    inputs = policies.formulas.inputs
    if needed_with := inputs[key].needed_with:
        missing = missing & (abs(policies.numbers[needed_with]) > 0)
    plans = policies.members.map(lambda member: basis.plans[member.plan].name)
    columns = [key, *(other for other, its in inputs.items() if its.instead_of == key)]
    if blank := [column for column in columns if column in policies.batch.columns]:
        return Breach(
            blank[0], missing, plans.map("is blank, and plan {} has no value to fall back on".format)
        )
    named = f" {' or '.join(map(column_of, columns))}" if "." in key else ""
    return Breach(
        key, missing, plans.map(f"is required; add the column{named}, or write it in plan {{}}".format)
    )


def _parts_over(whole: str, values: Mapping[str, Floats], inputs: dict[str, Input]) -> Breach:
    parts = {key: is_share(rule) for key, rule in inputs.items() if rule.part_of == whole}
    shares = sum((values[key] for key in parts if parts[key]), 0 * values[whole])
    amounts = sum((values[key] for key in parts if not parts[key]), shares * values[whole])
    over = (shares > 1 + 1e-9) | (amounts > values[whole] * (1 + 1e-9) + 0.005 * len(parts))  # cents round
    tables = ", ".join(dict.fromkeys(key.partition(".")[0] for key in parts))
    problem = f"is less than its parts add up to: {tables}"
    return Breach(whole, over | (values[whole] == LISTED), problem, values[whole])


@only_broken
def cover_breaches(policies: Policies, basis: Basis, rates: Rates) -> Iterator[Breach]:
    values = policies.numbers
    issued = values["issue_date"]
    if not basis.new_business:
        later = issued > (basis.valuation_date - EPOCH).days
        yield Breach(
            "issue_date", later, "is after the valuation date; write new_business = true to admit it", issued
        )
    if not policies.formulas.has_cover:
        return
    rules = policies.formulas.inputs
    sound = ~np.isnan(values["_duration"] + values["issue_age"] + values["term_years"])
    for key in ("issue_age", "term_years"):
        sound = sound & ~_out_of_range(values[key], rules[key])
    remaining = 12 * values["term_years"] - values["_duration"]
    yield Breach(
        "issue_date",
        sound & (remaining < 0),
        "the term ended before the valuation date; remove the row",
        issued,
    )
    sound = sound & ~np.isnan(values["_last_age"])
    far = sound & (values["_end_month"] > limits.MONTHS)
    yield Breach(
        "issue_date", far, f"cover runs past the limit of {limits.MONTHS:,} months of projection", issued
    )

    covered = sound & (remaining > 0) & ~far & (values["_first_month"] < values["_end_month"])
    for key, rule in rules.items():
        if rule.cover != "any":
            yield _too_little_cover(key, rule, values, sound)
        if rule.kind in ("table", "age table"):
            yield from table_breaches(policies, key, covered, basis, rates)


def _too_little_cover(key: str, rule: Input, values: Mapping[str, Floats], sound: Mask) -> Breach:
    to_last_age = values["_last_age"] - values["issue_age"]
    if rule.cover == "for life":
        problem = f"ends the cover, but {key.partition('.')[0]} is for life; write 999"
        return Breach(
            "term_years", sound & (values["term_years"] < to_last_age), problem, values["term_years"]
        )
    years = values[key] + (values[rule.after_years] if rule.after_years else 0)
    beyond = sound & (values[key] > 0) & ((years > values["term_years"]) | (years > to_last_age))
    return Breach(key, beyond, "runs past term_years, or past the mortality table's last age", values[key])


def _out_of_range(value: Floats, rule: Input) -> Mask:
    outside: Mask = (value < rule.low) | ((value > rule.high) & (value != LISTED))
    return outside | (np.floor(value) < value) if rule.kind == "whole" else outside
