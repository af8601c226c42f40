"""Control totals are the sums by which a user ties the in-force out to the ledger."""

import math
from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np
import polars as pl

from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.categoricals import Floats
from seriatim.inputs.inforce.extract import Extract, typed_batches
from seriatim.io.cells import TOTAL_LABEL
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT, Input
from seriatim_kernels.ir.treaties import ceded_amount, treaty_keys

ALWAYS_SHOWN = ("plan", "rows", "policies", "face_amount", "account_value")
"""The other control totals are printed only if some plan has them."""


def control_amounts(inputs: Mapping[str, Input], value_of: Callable[[str], Floats]) -> dict[str, Floats]:
    """Return what each row adds to each control total. `value_of` gives the values of one of the inputs."""

    def amount(key: str) -> Floats:
        values = value_of(key) if key in inputs else np.array(0.0)
        return np.where(np.abs(values) <= LARGEST_AMOUNT, values, 0.0)

    count, face = amount("policy_count"), amount("face_amount")
    roles = "benefit base", "lifetime income"
    guarantees = [key for key, rule in inputs.items() if rule.role in roles and rule.kind == "number"]
    per_policy = {
        "face_amount": face,
        "account_value": amount("account_value"),
        "premium": amount("premium"),
        "annuity_payment": amount("payment"),
        "benefit_base": reduce(
            np.maximum, (amount(key) for key in guarantees if key != "payment"), np.array(0.0)
        ),
        "ceded_amount": ceded_amount(inputs, amount),
    }
    return {"policies": count} | {
        name: count * each if each.any() else each for name, each in per_policy.items()
    }


def left_out_totals(extract: Extract, basis: Basis) -> dict[str, float]:
    """Return the control totals of rows that are never checked. A missing count is 1, and an amount 0."""
    inputs = {key: rule for product in basis.products for key, rule in product.inputs.items()}
    plan = pl.col("plan") if "plan" in extract.names else pl.lit(basis.plans[0].name)
    plan, plans = plan.str.to_lowercase(), {each.name.strip().lower(): each for each in basis.plans}

    def cell(key: str) -> pl.Expr:
        return pl.col(key) if key in extract.names else pl.lit(None, pl.Float64)

    def value(key: str) -> pl.Expr:
        written = {
            name: given for name, each in plans.items() if isinstance(given := each.values.get(key), float)
        }
        default = pl.lit(float(key == "policy_count"))
        if (same_as := inputs[key].same_as) or key in treaty_keys(inputs):
            with_feature = [name for name, each in plans.items() if key.partition(".")[0] in each.features]
            declared = value(same_as) if same_as else pl.lit(inputs[key].default_number)
            default = pl.when(plan.is_in(with_feature)).then(declared)
        of_plan = plan.replace_strict(written, default=None, return_dtype=pl.Float64)
        return pl.coalesce(pl.when(cell(key).abs() <= LARGEST_AMOUNT).then(cell(key)), of_plan, default)

    # A row of totals has that word for its id, or else neither an id nor an issue date.
    ids = pl.col("policy_id")
    is_total = ids.str.contains(TOTAL_LABEL).fill_null(cell("issue_date").is_null())

    def totals_of(cells: pl.DataFrame) -> dict[str, float]:
        amounts = control_amounts(
            inputs, lambda key: cells.with_columns(_value=value(key))["_value"].to_numpy()
        )
        return {name: math.fsum(np.broadcast_to(each, len(cells))) for name, each in amounts.items()}

    rows, sums = 0, [dict.fromkeys(control_amounts({}, np.array), 0.0)]
    for cells in typed_batches([extract]):
        sums.append(totals_of(policies := cells.remove(is_total)))
        rows += len(policies)
    return {"rows": rows} | {name: math.fsum(each[name] for each in sums) for name in sums[0]}
