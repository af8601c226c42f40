"""Shocks to the products' inputs, which change a run's plans, tables and rows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from seriatim.analysis.shocks.equity import repriced
from seriatim.analysis.shocks.shock import NOT_OF_ROWS, Shock, selected
from seriatim.errors import InputError
from seriatim.inputs.inforce.policies import Policies, is_projected, policies_by_product
from seriatim.inputs.plans import describe_range
from seriatim.projection.model import Model
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import Formulas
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
    that changes over time cannot, so it is shocked in its plan.
    """
    basis, names = model.basis, [plan.name for plan in model.basis.plans]
    plans = [names.index(name) for name in selected(shock, names, "plan")]
    shocked_model = _shock_lists(model, shock, plans)
    relisted = [plan for plan in plans if shocked_model.basis.plans[plan] != basis.plans[plan]]
    groups = list(policies_by_product(rows, basis, model.rates))
    columns = {key: _column(groups, key, len(rows)) for key in _held_still(basis.products, shock.what)}
    is_read, segments = False, set[str]()
    for policies in groups:
        plan = policies.values["_plan"].to_numpy()
        chosen = np.isin(plan, plans) & is_projected(policies.numbers)
        for key, moved in _moved_inputs(model, policies, shock).items() if chosen.any() else ():
            given = _given(policies, key)
            before, reached = given.to_numpy(), chosen & given.is_not_null().to_numpy()
            is_listed = np.isnan(before)
            after = np.where(reached & ~is_listed, moved, before)
            changed = reached & np.where(is_listed, np.isin(plan, relisted), after != before)
            if key not in columns:
                columns[key] = _column(groups, key, len(rows))
            columns[key][policies.positions] = after
            is_read |= bool(reached.any())
            segments.update(policies.values["_segment"].filter(changed).unique())
    rows = rows.with_columns(pl.Series(key, column, nan_to_null=True) for key, column in columns.items())
    return shocked_model, rows, is_read, segments


def numbers_read(formulas: Formulas) -> set[str]:
    """Return the inputs that can be shocked. Whole numbers cannot: they set the months that a run keeps."""
    return {
        key
        for key in formulas.inputs_read | treaty_keys(formulas.inputs)
        if formulas.inputs[key].kind == "number"
    }


def _shock_lists(model: Model, shock: Shock, chosen: Iterable[int]) -> Model:
    """Return the model with the shock applied to the chosen plans' lists, and their tables by time."""
    basis, plans, key = model.basis, list(model.basis.plans), shock.what
    for position in chosen:
        plan = plans[position]
        products = basis.products if plan.product is None else [basis.products[plan.product]]
        rule = next((product.inputs[key] for product in products if key in product.inputs), None)
        if rule and rule.kind == "number" and (table := plan.tables.get(key)) and table.is_by_time:
            shocked = replace(table, rates=_within_range(rule, shock, table.rates))
            plans[position] = replace(plan, values=plan.values | {key: shocked}) if shocked != table else plan
    return replace(model, basis=replace(basis, plans=tuple(plans)))


def _moved_inputs(model: Model, policies: Policies, shock: Shock) -> dict[str, Floats]:
    """Return the new value, on every row, of each input of one product that the shock moves."""
    if shock.what == "equity":
        return repriced(policies, model.basis.funds, shock)
    if (key := shock.what) not in numbers_read(policies.formulas):
        return {}
    return {key: _within_range(policies.formulas.inputs[key], shock, policies.values[key].to_numpy())}


def _within_range(rule: Input, shock: Shock, values: Floats) -> Floats:
    """Return shocked values, held within the input's range: a lapse rate of 80%, raised by half, is 100%."""
    too_far = abs(shock.plus or 0) > rule.high - rule.low
    if too_far or (shock.to is not None and not rule.low <= shock.to <= rule.high):
        raise InputError(f"{shock.what} must be {describe_range(rule)}.")
    return np.asarray(np.clip(shock.apply(values), rule.low, rule.high))


def _held_still(products: Iterable[Formulas], key: str) -> list[str]:
    """Return the inputs that default to this one, but must not follow a shock to it.

    A contract's charge stays as it is when the assumption that it was copied from moves. A guarantee that
    is the face amount by default is that same amount, and does move.
    """
    found = {name for product in products for name, rule in product.inputs.items() if rule.same_as == key}
    return [] if key == "face_amount" else sorted(found)


def _column(groups: Iterable[Policies], key: str, rows: int) -> Floats:
    """Return every row's value of an input, since a row takes no default once there is a column."""
    column = np.full(rows, np.nan)
    for policies in groups:
        if key in policies.formulas.inputs:
            column[policies.positions] = _given(policies, key).to_numpy()
    return column


def _given(policies: Policies, key: str) -> pl.Series:
    """Return an input's values. Null marks a row that does without it, and NaN one that takes a list."""
    other = policies.formulas.inputs[key].instead_of
    return policies.values[key].set(policies.values[other] != 0, None) if other else policies.values[key]
