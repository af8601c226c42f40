"""One policy on one scenario, month by month, from the formulas that valued it."""

import numpy as np
import polars as pl

from seriatim.analysis.runs import AnyRun, as_run, extracts_of
from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import batches_of
from seriatim.io import storage
from seriatim.projection.model import naming_the_policy
from seriatim_kernels.backends.cpu import kernel


def trace(
    run: AnyRun, policy: str, scenario: int, *, inforce: storage.Location | None = None
) -> pl.DataFrame:
    """Every named quantity of the policy's product, in each month of its cover.

    The traces of a segment's policies add up to the run's cash flows on that scenario.
    """
    run = as_run(run)
    ids = run.scenario_ids
    if scenario not in ids.tolist():
        raise InputError(f"There is no scenario {scenario!r}: they run from {ids.min()} to {ids.max()}.")
    position = ids.tolist().index(scenario)
    wanted = pl.col("policy_id") == pl.lit(str(policy).strip())
    matches = (batch.filter(wanted) for batch in batches_of(extracts_of(run, inforce)))
    if (row := next((match for match in matches if len(match)), None)) is None:
        raise InputError(f"The in-force has no policy {policy}. Ids are text, so 007 is not 7.")
    projection = run.record.model
    if (policies := next(projection.groups(row), None)) is None:
        raise InputError(f"Policy {policy} has nothing to project: its count is 0, or it has no cover left.")

    formulas = policies.formulas
    with naming_the_policy(policies):
        quantities = kernel.trace(formulas, projection.rows(policies), position)
    inputs = policies.values.row(0, named=True)
    months = np.arange(int(inputs["_first_month"]), int(inputs["_stop_month"]))
    years = (int(inputs["_duration"]) + months) // 12
    clock = {"month": months, "policy_year": years + 1}
    if formulas.has_cover:
        clock["age"] = int(inputs["issue_age"]) + years

    market = {name: projection.series[name][months, position] for name in formulas.series}
    for key, rule in formulas.inputs.items():
        if rule.kind == "fund" and inputs[key] is not None:
            returns = np.append(projection.series[projection.basis.funds[int(inputs[key])]][1:, position], 0)
            market[f"{key.partition('.')[0]}_return"] = np.where(
                months < inputs["_end_month"], returns[months], np.nan
            )
    named = {name: by_month[months] for name, by_month in quantities.items()}
    return pl.DataFrame(clock | market | named, nan_to_null=True)
