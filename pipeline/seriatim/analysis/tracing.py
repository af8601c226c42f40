"""Traces: a policy's projection, and the assets behind a scenario's reserve, month by month."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.analysis.results import AnyRun, as_run, locating_inforce, scenario_positions
from seriatim.errors import InputError, suggestion
from seriatim.inputs.inforce.cohorts import cohort_ages
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.scenarios import Scenarios
from seriatim.io import storage
from seriatim.projection.model import Model, naming_the_policy
from seriatim.projection.prescribed import PrescribedModel
from seriatim.projection.totals import NET
from seriatim.runs.run import Run
from seriatim.standards.assets import general_account
from seriatim.standards.month_in_progress import with_month_in_progress
from seriatim.standards.reserves import liabilities_of, reserves_of
from seriatim.standards.vm22 import on_strategy_alone, reserve_on
from seriatim_kernels.assets.accounts import Floats, GeneralAccount, discount_factors
from seriatim_kernels.backends import get_backend
from seriatim_kernels.ir.rows import Rows
from seriatim_kernels.reserves.scenario_reserves import Liabilities, ScenarioReserves, deterministic_reserves

MOST_TRACES = 10_000  # Each holds up to 1,800 months of a few dozen quantities.

Columns = dict[str, NDArray[Any]]
"""Each column is by row and scenario. One that is short, or NaN, is left blank."""


def trace(
    run: AnyRun,
    policy: str | Iterable[str],
    scenario: int | Iterable[int],
    *,
    basis: Literal["company", "prescribed"] = "company",
    deterministic: bool = False,
    inforce: storage.Location | None = None,
) -> pl.DataFrame:
    """Return every cash flow and named quantity of a policy on a scenario, with a row for each month.

    The traces of a segment's policies add up to the run's cash flows on that scenario.

    Args:
        run: A run, or its folder.
        policy: The policy's id, or a list of them. With any list, `policy_id` and `scenario` come first.
        scenario: The scenario's number, or a list of them.
        basis: The assumptions, which are the company's or those of VM-21's standard projection.
        deterministic: Whether the numbers are those of the run's deterministic scenarios.
        inforce: Where the run's in-force is now, if it has moved.

    Examples:
        >>> seriatim.trace("seriatim-demo/run", "A00000001", scenario=1).columns[:3]
        ['month', 'policy_year', 'age']
    """
    run = as_run(run)
    scenarios, model = _scenarios_of(run, deterministic), run.record.model
    if basis not in ("company", "prescribed"):
        raise InputError(f"The basis is company or prescribed, not {basis!r}.")
    if deterministic and basis == "prescribed":
        raise InputError("The standard projection uses no deterministic scenario; ask for one or the other.")
    if deterministic:
        model = Model.of(model.basis, model.rates, scenarios)
    positions = scenario_positions(scenarios.ids, scenario)
    is_list = isinstance(policy, Iterable) and not isinstance(policy, str)
    ids = list(dict.fromkeys(str(each).strip() for each in (policy if is_list else [policy])))
    if not 0 < (count := len(ids) * len(positions)) <= MOST_TRACES:
        raise InputError(f"This is {count:,} traces. Ask for 1 to {MOST_TRACES:,}, or for sums by cashflows.")
    with locating_inforce(run):
        rows = run.record.find_policies(ids, inforce)
    if missing := [each for each in ids if each not in rows]:
        raise InputError(f"The in-force has no policy {', '.join(missing)}. Ids are text, so 007 is not 7.")

    frames = []
    for each in ids:
        own, cohorts = _cohorts(model, rows[each], basis)
        for position in positions:
            labels = {"policy_id": each, "scenario": scenarios.ids[position].item()}
            labels = labels if is_list or isinstance(scenario, Iterable) else {}
            frames += [_policy_months(own, *cohort, position, labels) for cohort in cohorts]
    return pl.concat(frames, how="diagonal")


def trace_assets(
    run: AnyRun, segment: str, scenario: int | Iterable[int], *, deterministic: bool = False
) -> pl.DataFrame:
    """Return the assets, earned rates and discount factors behind a scenario's reserve, by month.

    Nothing is projected. The first row of each scenario has the `reserve` to which the rest lead.

    Args:
        run: A run, or its folder.
        segment: The segment's name.
        scenario: The scenario's number, or a list of them.
        deterministic: Whether the numbers are those of the run's deterministic scenarios, of which 12 gives
            the deterministic reserve.

    Examples:
        >>> seriatim.trace_assets("seriatim-demo/run", "term", scenario=1).columns[:4]
        ['scenario', 'month', 'invested', 'net_cashflow']
    """
    run = as_run(run)
    if segment not in run.segments:
        raise InputError(f"There is no segment {segment}; {suggestion(segment, run.segments)}")
    ids = _scenarios_of(run, deterministic).ids
    positions = scenario_positions(ids, scenario)
    if deterministic:
        found = [(at, dict[str, str](), _deterministic_workings(run, segment, at)) for at in positions]
    else:
        runs = list(_stochastic_workings(run, segment))
        found = [(at, label, columns) for at in positions for label, columns in runs]
    frames = (_frame({"scenario": ids[at].item()} | label, columns, at) for at, label, columns in found)
    return pl.concat(frames, how="diagonal")


def _scenarios_of(run: Run, deterministic: bool) -> Scenarios:
    if scenarios := run.record.deterministic_scenarios if deterministic else run.record.scenarios:
        return scenarios
    raise InputError("This run has no deterministic scenarios. Value it with [deterministic_scenarios].")


def _cohorts(model: Model, row: pl.DataFrame, basis: str) -> tuple[Model, list[tuple[Policies, Rows]]]:
    """Return the model of a basis, and the row's cohorts on it, each with the kernel's arrays."""
    policy = row["policy_id"][0]
    if basis == "prescribed":
        if model.in_segments(row, model.basis.prescribed_segments).is_empty():
            raise InputError(f"Policy {policy} is not in a segment with standard_projection = true.")
        model = PrescribedModel.beside(model)
    if not (cohorts := list(model.groups(row))):
        raise InputError(f"Policy {policy} has nothing to project: its count is 0, or it has no cover left.")
    return model, [(policies, model.rows(policies)) for policies in cohorts]


def _policy_months(
    model: Model, policies: Policies, rows: Rows, position: int, labels: Mapping[str, object]
) -> pl.DataFrame:
    formulas = policies.formulas
    with naming_the_policy(policies):
        quantities = get_backend().trace(formulas, rows, position)
    inputs = policies.values.row(0, named=True)
    months = np.arange(int(inputs["_first_month"]), int(inputs["_stop_month"]))
    years = (int(inputs["_duration"]) + months) // 12
    clock = {"month": months, "policy_year": years + 1}
    if formulas.has_cover:
        clock["age"] = int(inputs["issue_age"]) + years
    if (keys := cohort_ages(policies)) and not isinstance(model, PrescribedModel):
        clock["start_age"] = np.full_like(months, inputs[keys[0]])

    market = {name: model.series[name][months, position] for name in formulas.series}
    for key, rule in formulas.inputs.items():
        if rule.kind == "fund" and inputs[key] is not None:
            returns = np.append(model.series[model.basis.funds[int(inputs[key])]][1:, position], 0)
            in_force = months < inputs["_end_month"]
            market[f"{key.partition('.')[0]}_return"] = np.where(in_force, returns[months], np.nan)
    named = {name: by_month[months] for name, by_month in quantities.items()}
    return _labelled(labels, pl.DataFrame(clock | market | named, nan_to_null=True))


def _stochastic_workings(run: Run, name: str) -> Iterator[tuple[dict[str, str], Columns]]:
    """Yield the workings of a segment's run or, after a label, of its best-efforts and adjusted runs."""
    record, segment, held = run.record, run.manifest.segments[name], run.segments[name]
    if segment.netting_group:  # The group has chosen its strategy and its assets.
        segment = replace(segment, starting_assets=held.starting_assets)
        segment = on_strategy_alone(held.strategy, segment)
    found = reserves_of(name, segment, record.totals, record.scenarios)
    if segment.netting_group:
        found = replace(found, by_scenario=held.scenario_reserves)
    liabilities = liabilities_of(name, segment, record.totals)
    runs = {"best_efforts": found, "adjusted": found.adjusted} if found.adjusted else {"": found}
    for label, each in runs.items():
        yield {"run": label} if label else {}, _deficiencies(each, liabilities)


def _deficiencies(found: ScenarioReserves, liabilities: Liabilities) -> Columns:
    if (pool := found.pool) is None:
        flows = liabilities.net_cashflow
        return {
            "month": np.arange(len(flows))[:, None],
            "net_cashflow": flows,
            "discount_factor": discount_factors(found.growth),
            "reserve": found.by_scenario[None],
        }
    columns = _roll_forward(pool.account, found.starting_assets, liabilities)
    yearly = {"discount_factor": pool.discount, "deficiency": pool.deficiencies(found.starting_assets)}
    columns |= {key: _at_year_ends(values, columns["month"]) for key, values in yearly.items()}
    floor = {"pimr": np.full((1, 1), pool.pimr), "floor": pool.floor[None]}
    return columns | floor | {"reserve": found.by_scenario[None]}


def _deterministic_workings(run: Run, name: str, position: int) -> Columns:
    """Return workings that hold the deterministic scenario at this position, on the assets that it needs."""
    segment, scenarios = run.manifest.segments[name], _scenarios_of(run, True)
    totals = with_month_in_progress(run.record.filed_totals[NET])
    if segment.takes_vm22_test:
        found = reserve_on(scenarios.ids[position].item(), name, segment, totals, scenarios)
        assert found.pool  # Every standard with a deterministic reserve holds assets.
        return _deficiencies(found, found.pool.liabilities)
    if not segment.facts.has_deterministic_reserve:
        raise InputError(f"Segment {name} has no deterministic reserve.")
    liabilities = liabilities_of(name, segment, totals)
    strategy = run.filed.segments[name].deterministic_strategy
    account = general_account(on_strategy_alone(strategy, segment), scenarios)
    reserves, _ = deterministic_reserves(liabilities, np.zeros((1, 1)), account, segment.pimr)
    assets = reserves - liabilities.opening_account + segment.pimr
    account = account.for_liabilities(liabilities.flows_with_residual)
    columns = _roll_forward(account, assets, liabilities)
    columns["discount_factor"] = discount_factors(account.earned_growth(assets, liabilities.monthly_flows))
    return columns | {"pimr": np.full((1, 1), segment.pimr), "reserve": reserves[None]}


def _roll_forward(account: GeneralAccount, assets: float | Floats, liabilities: Liabilities) -> Columns:
    """Return the account by month, and both accounts at each year end. Bonds add a row after their sale."""
    flows = liabilities.monthly_flows
    workings, general = account.workings(assets, flows), account.year_ends(assets, flows)
    months = np.minimum(np.arange(len(workings["invested"])), len(flows))[:, None]
    separate = liabilities.separate_account.take(np.arange(len(general)), axis=0, mode="clip")
    return {
        "month": months,
        "invested": workings.pop("invested"),
        "net_cashflow": flows,
        **workings,
        "earned_rate": account.earned_growth(assets, flows) ** 12 - 1,
        "general_account": _at_year_ends(general, months),
        "separate_account": _at_year_ends(separate, months),
    }


def _at_year_ends(values: Floats, months: Floats) -> Floats:
    spread = np.full((len(months), values.shape[1]), np.nan)
    spread[months[:, 0] % 12 == 0] = values
    return spread


def _frame(labels: Mapping[str, object], columns: Columns, position: int) -> pl.DataFrame:
    rows = len(columns["month"])
    own = {key: each.take(position, axis=1, mode="clip") for key, each in columns.items()}
    series = (pl.Series(key, each[:rows], nan_to_null=True) for key, each in own.items())
    return _labelled(labels, pl.DataFrame([each.extend_constant(None, rows - len(each)) for each in series]))


def _labelled(labels: Mapping[str, object], frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame({**labels, **frame.to_dict()}).cast({pl.Int32: pl.Int64})
