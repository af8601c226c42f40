"""Shocks to the products' inputs, which change a run's plans, tables and rows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from seriatim.analysis.shocks.equity import held_in_funds, repriced
from seriatim.analysis.shocks.shock import NOT_OF_ROWS, Shock
from seriatim.errors import InputError
from seriatim.inputs.basis import AGE_TABLES, TABLE_KINDS, Basis, Plan
from seriatim.inputs.inforce.policies import Policies, is_projected, policies_by_product
from seriatim.inputs.plans import describe_range
from seriatim.projection.model import Model
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import Formulas, needed
from seriatim_kernels.ir.rows import IN_TABLE
from seriatim_kernels.ir.treaties import treaty_keys


def shock_rows(model: Model, rows: pl.DataFrame, shocks: Iterable[Shock]) -> tuple[Model, pl.DataFrame]:
    """Return the model and the rows after those of the shocks that change plans and rows."""
    for shock in shocks:
        if shock.what not in NOT_OF_ROWS:
            model, rows, *_ = try_on_rows(model, rows, shock)
    return model, rows


def try_on_rows(model: Model, rows: pl.DataFrame, shock: Shock) -> tuple[Model, pl.DataFrame, bool, set[str]]:
    """Return the shocked model and rows, whether any row reads the input, and the segments that changed.

    Each row's shocked value goes into a column, whether it came from a column, a plan or a default. A value
    that changes over time cannot, so it is shocked in its plan. Neither the model nor the set of columns
    depends on which rows these are.
    """
    basis, rules = model.basis, _rewritten_inputs(model.basis, shock)
    plans, segments = _plans_and_segments(basis, shock)
    listed_in = [at for at, plan in enumerate(basis.plans) if at in plans or _home(basis, plan) in segments]
    shocked_model, relisted = _shock_lists(model, shock, rules, listed_in)
    groups = list(policies_by_product(rows, basis, model.rates))
    columns = {key: _column(groups, key, len(rows)) for key in rules}
    is_read, stale = False, set[str]()
    for policies in groups:
        plan, is_live = policies.values["_plan"].to_numpy(), is_projected(policies.numbers)
        in_segment = policies.classification.where(lambda row: row.segment.casefold() in segments)
        chosen = (np.isin(plan, plans) | in_segment) & is_live
        for key, moved in _moved_inputs(model, policies, shock).items() if chosen.any() else ():
            given = _given(policies, key)
            before, reached = given.to_numpy(), chosen & given.is_not_null().to_numpy()
            is_listed = np.isnan(before)
            after = np.where(reached & ~is_listed, moved, before)
            changed = reached & np.where(is_listed, np.isin(plan, relisted), after != before)
            columns[key][policies.positions] = after
            is_read |= bool(reached.any())
            stale.update(policies.values["_segment"].filter(changed).unique())
        if segments and shock.what in policies.formulas.inputs:
            is_listed = _given(policies, shock.what).is_nan().fill_null(False).to_numpy()
            for at in plan[is_listed & is_live & (chosen != np.isin(plan, listed_in))][:1]:
                raise InputError(
                    f"Plan {basis.plans[at].name} gives {shock.what} by year or age, for all of its rows "
                    "at once, but the in-force puts some in another segment. Name plans in only=."
                )
    cells = (_cells(shocked_model.basis, key, rule, columns[key]) for key, rule in rules.items())
    return shocked_model, rows.with_columns(cells), is_read, stale


def numbers_read(formulas: Formulas, basis: Basis) -> dict[str, Input]:
    """Return the inputs that can be shocked. A statutory reserve reads some that no event does."""
    inputs, results = formulas.inputs, [at for phase in formulas.phases for at in phase.state.values()]
    read = formulas.inputs_read | treaty_keys(inputs) | ({"issue_age", "term_years"} & inputs.keys())
    sources = (formulas.nodes[at] for at in needed(formulas, results) if not formulas.nodes[at].operands)
    read |= {node.name for node in sources if node.source.names_input}
    links = (
        (rule.after_years, rule.since, rule.for_years, rule.issue_age)
        for rule in map(inputs.__getitem__, read)
    )
    read |= {key for keys in links for key in keys if key}
    read |= {key for key, rule in inputs.items() if rule.not_below in read}  # It may have to move too.
    read |= {key for key in inputs if key.startswith("cohort_") or basis.operative_dates is not None}
    return {key: inputs[key] for key in read if inputs[key].kind in ("number", "whole", "age table")}


def _plans_and_segments(basis: Basis, shock: Shock) -> tuple[list[int], set[str]]:
    """Return the plans that `only` names, and the other names, which are segments', in lower case."""
    plans, named = [plan.name.casefold() for plan in basis.plans], {name.casefold() for name in shock.named}
    return [at for at, name in enumerate(plans) if shock.only is None or name in named], named - {*plans}


def _home(basis: Basis, plan: Plan) -> str:
    """Return the segment that a plan's rows are in unless they name another, in lower case."""
    return (plan.segment or ("" if plan.product is None else basis.products[plan.product].name)).casefold()


def _rewritten_inputs(basis: Basis, shock: Shock) -> dict[str, Input]:
    """Return the inputs that the shock moves, and those that default to one of them but must not follow it.

    A contract's charge stays as it is when the assumption that it was copied from moves. A guarantee that
    is the face amount by default is that same amount, and does move.
    """
    found, held = dict[str, Input](), None if shock.what == "face_amount" else shock.what
    for product in basis.products:
        moved = held_in_funds(product) if shock.what == "equity" else {shock.what}
        found |= {
            key: rule
            for key, rule in product.inputs.items()
            if key in moved or (held and rule.same_as == held)
        }
    return dict(sorted(found.items()))


def _shock_lists(
    model: Model, shock: Shock, rules: Mapping[str, Input], chosen: Collection[int]
) -> tuple[Model, list[int]]:
    """Return the model with the chosen plans' own tables shocked, and the plans that this has changed.

    A named age table may serve other inputs and plans, so shocked copies of all are added after them.
    """
    basis, rates, key = model.basis, dict(model.rates), shock.what
    plans, relisted = [], []
    for position, plan in enumerate(basis.plans):
        products = basis.products if plan.product is None else [basis.products[plan.product]]
        own = {name: each.inputs[name] for each in products for name in rules if name in each.inputs}
        # Once an input has a column, it no longer follows another's table unless its plan writes that too.
        followed = {
            name: plan.values[rule.same_as] for name, rule in own.items() if rule.same_as in plan.tables
        }
        plan = replace(plan, values=followed | plan.values)
        rule, table = own.get(key), plan.tables.get(key)
        if position in chosen and rule and table and (table.is_by_time or rule.kind == "age table"):
            plan = replace(
                plan,
                values=plan.values | {key: replace(table, rates=_within_range(rule, shock, table.rates))},
            )
            relisted += [position] * (plan.values[key] != table)
        plans.append(plan)
    copies = {}
    if key in rules and rules[key].kind == "age table":
        copies = {name: f"{name} ({len(basis.age_tables) + at})" for at, name in enumerate(basis.age_tables)}
    for name in (name for name in copies if AGE_TABLES + name in model.rates):
        rates[AGE_TABLES + copies[name]] = _within_range(rules[key], shock, rates[AGE_TABLES + name])
    basis = replace(basis, plans=tuple(plans), age_tables=(*basis.age_tables, *copies.values()))
    return replace(model, basis=basis, rates=rates), relisted


def _moved_inputs(model: Model, policies: Policies, shock: Shock) -> dict[str, Floats]:
    """Return the new value, on every row, of each input of one product that the shock moves."""
    if shock.what == "equity":
        return repriced(policies, model.basis.funds, shock)
    if not (rule := numbers_read(policies.formulas, model.basis).get(key := shock.what)):
        return {}
    values, names = policies.values[key].to_numpy(), model.basis.age_tables
    if rule.kind != "age table":
        return {key: _within_range(rule, shock, values)}
    # A row points to the shocked copy of its named table, unless that is no different.
    tables = ((at, model.rates.get(AGE_TABLES + name, np.zeros(0))) for at, name in enumerate(names))
    moved = [at for at, each in tables if not np.array_equal(_within_range(rule, shock, each), each, True)]
    return {key: values + len(names) * np.isin(values, moved)}


def _within_range(rule: Input, shock: Shock, values: Floats) -> Floats:
    """Return shocked values, held within the input's range: a lapse rate of 80%, raised by half, is 100%."""
    if rule.kind == "whole" and (shock.times is not None or shock.apply(0) % 1):
        raise InputError(
            f"{shock.what} is a whole number. It has no derivative, and takes a whole plus= or to=."
        )
    too_far = abs(shock.plus or 0) > rule.high - rule.low
    if too_far or (shock.to is not None and not rule.low <= shock.to <= rule.high):
        raise InputError(f"{shock.what} must be {describe_range(rule)}.")
    shocked = np.asarray(np.clip(shock.apply(values), rule.low, rule.high))
    # A rate of 0 marks an age at which no income may begin, and a shock to the rates does not change that.
    is_income = rule.from_age and rule.role == "lifetime income"
    return np.where(values > 0, shocked, values) if is_income else shocked


def _cells(basis: Basis, key: str, rule: Input, column: Floats) -> pl.Series:
    cells = pl.Series(key, column, nan_to_null=True)
    if rule.kind in TABLE_KINDS:
        return pl.Series(key, basis.names(rule.kind), pl.String).gather(cells.cast(pl.Int64))
    return cells


def _column(groups: Iterable[Policies], key: str, rows: int) -> Floats:
    """Return every row's value of an input, since a row takes no default once there is a column."""
    column = np.full(rows, np.nan)
    for policies in groups:
        if key in policies.formulas.inputs:
            column[policies.positions] = _given(policies, key).to_numpy()
    return column


def _given(policies: Policies, key: str) -> pl.Series:
    """Return an input's values. Null marks a row that does without it, and NaN one that takes a list."""
    rule, values = policies.formulas.inputs[key], policies.values[key]
    if rule.kind in TABLE_KINDS:
        return values.set(values >= IN_TABLE, np.nan)
    return values.set(policies.values[rule.instead_of] != 0, None) if rule.instead_of else values
