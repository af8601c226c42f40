"""The trace of one policy on one scenario, month by month, from the formulas that valued it."""

import numpy as np
import polars as pl

from seriatim.analysis.inforce import locating_inforce
from seriatim.analysis.results import AnyRun, as_run
from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.projection.model import naming_the_policy
from seriatim_kernels.backends import backend


def trace(
    run: AnyRun, policy: str, scenario: int, *, inforce: storage.Location | None = None
) -> pl.DataFrame:
    """Return every cash flow and named quantity of one policy on one scenario, with a row for each month.

    The traces of a segment's policies add up to the run's cash flows on that scenario.

    Args:
        run: A run, or its folder.
        policy: The policy's id.
        scenario: The scenario's number.
        inforce: Where the run's in-force is now, if it has moved.

    Raises:
        InputError: There is no such policy or scenario, or the policy has nothing to project.

    Examples:
        >>> seriatim.trace("seriatim-demo/run", "A00000001", scenario=1).columns[:3]
        ['month', 'policy_year', 'age']
    """
    run = as_run(run)
    ids, model = run.scenario_ids.tolist(), run.record.model
    if scenario not in ids:
        raise InputError(f"There is no scenario {scenario!r}: they run from {min(ids)} to {max(ids)}.")
    with locating_inforce(run):
        row = run.record.find_policy(policy, inforce)
    if row is None:
        raise InputError(f"The in-force has no policy {policy}. Ids are text, so 007 is not 7.")
    if (policies := next(model.groups(row), None)) is None:
        raise InputError(f"Policy {policy} has nothing to project: its count is 0, or it has no cover left.")

    formulas, position = policies.formulas, ids.index(scenario)
    with naming_the_policy(policies):
        quantities = backend.trace(formulas, model.rows(policies), position)
    inputs = policies.values.row(0, named=True)
    months = np.arange(int(inputs["_first_month"]), int(inputs["_stop_month"]))
    years = (int(inputs["_duration"]) + months) // 12
    clock = {"month": months, "policy_year": years + 1}
    if formulas.has_cover:
        clock["age"] = int(inputs["issue_age"]) + years

    market = {name: model.series[name][months, position] for name in formulas.series}
    for key, rule in formulas.inputs.items():
        if rule.kind == "fund" and inputs[key] is not None:
            returns = np.append(model.series[model.basis.funds[int(inputs[key])]][1:, position], 0)
            market[f"{key.partition('.')[0]}_return"] = np.where(
                months < inputs["_end_month"], returns[months], np.nan
            )
    named = {name: by_month[months] for name, by_month in quantities.items()}
    return pl.DataFrame(clock | market | named, nan_to_null=True)
