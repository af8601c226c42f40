"""A forecast: the reserve at each year end along one path, and the income and profit of the years between."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from seriatim.analysis.compression import format_without_inforce, model_points
from seriatim.analysis.roll_forward import (
    DATED_RESERVES,
    Aged,
    age,
    dated_keys,
    dated_reserves,
    rolled_valuation,
)
from seriatim.analysis.staging import stage, total_staged, with_kept_columns
from seriatim.display import Exhibit
from seriatim.errors import InputError
from seriatim.inputs.block import Block
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.recorded import roll_notes
from seriatim.inputs.scenarios import Scenarios, ScenarioSettings, open_scenarios
from seriatim.inputs.scenarios.curves import curve_frame
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import filing_key, with_yields
from seriatim.inputs.valuation import Valuation, as_valuation
from seriatim.io import storage
from seriatim.io.tables import Source
from seriatim.io.writing import scratch_folder
from seriatim.projection.ageing import from_month, months_later, path_of
from seriatim.projection.checking import with_runner
from seriatim.projection.model import Model
from seriatim.projection.own_products import checked_block
from seriatim.projection.tiles import ChunkSize
from seriatim.projection.totals import Totals, floats_of
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.standards.assets import general_account
from seriatim.valuation import value_on
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.dsl.state import CashFlowRole
from seriatim_kernels.esg.rates import TENORS
from seriatim_kernels.ir.measures import NET_CASHFLOW
from seriatim_kernels.ir.rows import layout_of

if TYPE_CHECKING:
    import altair as alt

MOST_YEARS = 50
LINES: dict[str, tuple[CashFlowRole, ...]] = {
    "premiums": ("gross premium",),
    "benefits": ("death benefit", "survival benefit"),
    "expenses": ("expense",),
}
"""Each of these lines of the income statement adds up the cash flows that have its roles."""

SCENARIO_SETS = ("scenarios", "deterministic_scenarios")


@dataclass(frozen=True, repr=False, kw_only=True)
class Forecast(Exhibit):
    """Each year's income and closing reserve are in `table` and `by_segment`. Year 0 is the opening."""

    by_segment: pl.DataFrame
    runs: Mapping[int, Run]  # Each year in which any policy is in force has its run.

    def chart(self) -> "alt.TopLevelMixin":
        """Return charts of the reserve and the profit by year."""
        from seriatim.analysis.charts import forecast_chart

        return forecast_chart(self.table)


def forecast(
    valuation: Valuation | storage.Location,
    *,
    years: int = 5,
    scenario: int | None = None,
    path: Source | Mapping[str, Any] | None = None,
    rows: int | None = 1_000,
    out: storage.Location | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Forecast:
    """Age a block along one path, and value it at each year end on scenarios from that date's curve.

    The reserve is the statutory one if the valuation asks for that, and otherwise the stochastic one. Rows
    with a later `issue_date` are planned business, and count from their issue.

    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        valuation: A `Valuation`, or the path of a valuation file. Its scenarios must be generated.
        years: The number of year ends.
        scenario: The number of the valuation's own scenario to follow. Give this or `path`.
        path: One scenario of your own, in any form that a valuation's `scenarios` take.
        rows: The model points to which segments that read scenarios are compressed, or None for no limit.
        out: A folder for each year's run. The same call resumes an unfinished forecast.
        overwrite: Whether runs of other inputs in `out` may be replaced.

    Examples:
        >>> demo = seriatim.Valuation.read("seriatim-demo/valuation.toml")
        >>> annuities = demo.replace(where="plan = 'annuity'")
        >>> seriatim.forecast(annuities, years=1, scenario=1).table["year"].to_list()
        [0, 1]
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    given = as_valuation(valuation)
    if not isinstance(years, int | np.integer) or not 1 <= years <= MOST_YEARS:
        raise InputError(f"years must be a whole number from 1 to {MOST_YEARS}, not {years!r}.")
    if (scenario is None) == (path is None):
        raise InputError("Say which path to follow: either scenario=, or path= for a scenario of your own.")
    for key in SCENARIO_SETS:
        if (settings := getattr(given, key)) and not settings.generator:
            raise InputError(
                f"{key}: a forecast makes them again from each year's curve, so name a generator."
            )
    if given.projection_years and years >= given.projection_years:
        raise InputError(f"years must be less than projection_years, which is {given.projection_years}.")
    followed = scenario if path is None else given.replace(scenarios=path).scenarios
    with scratch_folder() as scratch:
        return executor.run(_forecast(executor, given, int(years), followed, rows, out, overwrite, scratch))


async def _forecast(
    executor: Executor,
    valuation: Valuation,
    years: int,
    followed: Any,
    rows: int | None,
    out: storage.Location | None,
    overwrite: bool,
    scratch: Path,
) -> Forecast:
    block = await with_runner(executor, partial(checked_block, valuation, scratch))
    if problems := await to_daemon_thread(list, _obstacles(block)):
        raise InputError(*problems)
    path = await to_daemon_thread(_load_path, block, followed, years)
    batches = await _rows_to_age(executor, block, rows, scratch)
    aged = Aged(Model.of(block.basis, block.rates, path), await to_daemon_thread(stage, batches, scratch))
    flows = await total_staged(executor, "forecast", aged.model, block.segments, aged.rows, detail=True)

    runs = {}
    for year in range(years + 1):
        if aged.rows:  # Year 0 ages no one, but gives each row the columns of a rolled one.
            since, months = from_month(path, 12 * max(year - 1, 0)), 12 * min(year, 1)
            aged = await age(executor, aged.model, block.segments, aged.rows, since, months, scratch)
        if issued := await to_daemon_thread(stage, _issued(aged), scratch):
            later = await to_daemon_thread(_valuation_at, block, replace(aged, rows=issued), path, year)
            folder = out and f"{os.fspath(out).rstrip('/')}/year_{year}"
            runs[year] = await value_on(executor, later, folder, False, overwrite, ChunkSize())
    return _exhibit(
        block, runs, pl.concat(_statement(block, name, runs, flows, path, years) for name in block.segments)
    )


async def _rows_to_age(
    executor: Executor, block: Block, rows: int | None, scratch: Path
) -> Iterator[pl.DataFrame]:
    """Return the rows, compressed in each segment that reads scenarios. The others cost little to value."""
    batches, products = with_kept_columns(block.extracts, block.valuation.keep_columns), block.basis.products
    costly = {
        name
        for name, own in block.stats.products.items()
        if any(layout_of(products[each]).reads_scenarios for each in own)
    }
    if rows is None or not costly or (isinstance(rows, int) and rows >= block.stats.rows):
        return batches
    points = await model_points(executor, block, costly, rows, 0, scratch)
    model = Model.of(block.basis, block.rates, block.scenarios)

    def whole() -> Iterator[pl.DataFrame]:
        for policies in chain.from_iterable(map(model.whole_groups, batches)):
            if policies.segment not in costly:
                # Beside the points' counts, a row needs one of its own.
                counted = policies.frame.with_columns(policies.values["policy_count"])
                yield pl.concat([points.clear(), counted], how="diagonal_relaxed")

    return chain([points], whole())


def _obstacles(block: Block) -> Iterator[str]:
    """Yield a problem for each part of the block that a forecast cannot carry to a later date."""
    if any(segment.facts.uses_deflators for segment in block.segments.values()):
        yield "A forecast is of reserves, and a market-consistent value is not one; use another standard"
    for key in dated_keys(block.segments):
        yield f"{key} is for the valuation date, and cannot be rolled forward; remove it"
    for name, segment in block.segments.items():
        if segment.hedging and segment.hedging.targets:
            yield f"segments.{name}.hedging: a forecast does not follow the gains of hedges; remove it"
    if any(map(filing_key, block.segments.values())):
        giving = [each for each in block.extracts if each.names.keys() & DATED_RESERVES]
        for key in dated_reserves(block.basis, typed_batches(giving)):
            yield f"{key} is given for the valuation date alone; leave out the rows or plans that give it"
    if any(not segment.facts.is_modelled for segment in block.segments.values()):
        yield "Formula reserves are for the valuation date, and cannot be rolled forward; leave out such rows"


def _load_path(block: Block, followed: int | ScenarioSettings, years: int) -> Scenarios:
    """Return the path with each series that the block reads, and its whole curve for these years."""
    valuation = block.valuation
    settings = followed if isinstance(followed, ScenarioSettings) else valuation.scenarios
    source = open_scenarios(settings, valuation.format, valuation.valuation_date)
    if not {ONE_YEAR_YIELD, "ust_20y"} <= set(source.series):
        raise InputError(
            "path needs at least ust_1y and ust_20y, as each year's scenarios start from its curve."
        )
    curves = source.load({tenor: 12 * years for tenor in TENORS if tenor in source.series})
    if not isinstance(followed, ScenarioSettings):
        path, curves = path_of(block.scenarios, followed), path_of(curves, followed)
    elif len(curves.ids) > 1:
        raise InputError(f"path has {len(curves.ids):,} scenarios; give the one to follow.")
    else:
        # The policies are projected to their end, though only these years' cash flows are shown.
        source.load(dict.fromkeys(block.basis.funds, 12 * years), block.basis.funds)
        extended = open_scenarios(
            settings.model_copy(update={"extend": "flat"}), valuation.format, valuation.valuation_date
        )
        path = extended.load(with_yields(block.stats.last_months, block.segments), block.basis.funds)
    longer = {
        name: each for name, each in curves.series.items() if len(each) > len(path.series.get(name, ()))
    }
    return replace(path, series=path.series | longer)


def _issued(aged: Aged) -> Iterator[pl.DataFrame]:
    """Yield the rows that have been issued by the later date."""
    for source in aged.rows:
        rows = source.read(0, source.rows)
        is_issued = np.zeros(len(rows), bool)
        for policies in policies_by_product(rows, aged.model.basis, aged.model.rates):
            is_issued[policies.positions] = policies.numbers["_duration"] > 0
        yield rows.filter(is_issued)


def _valuation_at(block: Block, aged: Aged, path: Scenarios, year: int) -> Valuation:
    """Return the valuation at a year's end, on scenarios from the path's curve. Year 0 keeps its own."""
    valuation, series = block.valuation, from_month(path, 12 * year).series
    curve = curve_frame(
        tuple((years, series[name][0, 0]) for name, years in TENORS.items() if name in series)
    )
    scenarios = {
        key: settings.model_copy(update={"curve": curve, "curve_date": None}) if year else settings
        for key in SCENARIO_SETS
        if (settings := getattr(valuation, key))
    }
    aged = replace(aged, model=replace(aged.model, basis=replace(aged.model.basis, new_business=False)))
    tables = valuation.naic_tables  # The first date's spreads serve at every later one.
    return rolled_valuation(
        aged,
        valuation.segments,
        valuation.keep_columns,
        roll_notes(valuation),
        format=format_without_inforce(block),
        statutory=valuation.statutory,
        naic_tables=tables and tables.model_copy(update={"as_of": tables.as_of or valuation.valuation_date}),
        **scenarios,
    )


def _statement(
    block: Block, name: str, runs: Mapping[int, Run], flows: Totals, path: Scenarios, years: int
) -> pl.DataFrame:
    """Return a segment's income and reserve by year.

    The general account holds the reserve, less what the policies hold, and pays out its profit at year end.
    """
    segment, reserves, held = block.segments[name], np.zeros(years + 1), np.zeros(years + 1)
    for year, run in runs.items():
        if name in run.segments:
            reserves[year] = run.filed.segments[name].headline
            held[year] = run.segments[name].separate_account * segment.facts.holds_assets

    def by_month(measure: str) -> Floats:
        amounts = floats_of(flows, name, measure, max(segment.months, 12 * years))
        return amounts[: 12 * years].reshape(years, 12, 1)

    def by_year(measures: Sequence[str]) -> Floats:
        return sum((by_month(each).sum(axis=(1, 2)) for each in measures), np.zeros(years))

    invested, one_year = reserves - held, replace(segment, years=1)
    closing = [
        general_account(one_year, from_month(path, 12 * year)).year_ends(invested[year], cash)[1, 0]
        for year, cash in enumerate(by_month(NET_CASHFLOW))
    ]
    products = [block.basis.products[product] for product in block.stats.products[name]]
    lines = {
        line: by_year(sorted({flow for each in products for flow in each.with_role(*roles)}))
        for line, roles in LINES.items()
    }
    total = by_year([NET_CASHFLOW])
    lines["transfers"] = total - (lines["premiums"] - lines["benefits"] - lines["expenses"])
    lines["investment_income"] = np.array(closing) - invested[:-1] - total
    lines["increase_in_reserve"] = np.diff(invested)
    lines["profit"] = total + lines["investment_income"] - lines["increase_in_reserve"]
    dates = [months_later(block.basis.valuation_date, 12 * year) for year in range(years + 1)]
    return pl.DataFrame(
        {"segment": name, "year": np.arange(years + 1), "date": dates}
        | {line: pl.Series([None, *amounts], dtype=pl.Float64) for line, amounts in lines.items()}
        | {"reserve": reserves, "general_account_reserve": invested}
    )


def _exhibit(block: Block, runs: Mapping[int, Run], by_segment: pl.DataFrame) -> Forecast:
    amounts = pl.selectors.float()
    table = by_segment.group_by("year", "date", maintain_order=True).agg(
        pl.when(amounts.count() > 0).then(amounts.sum())
    )
    kind = "statutory" if block.valuation.statutory else "stochastic"
    notes = [
        "Profit is premiums, transfers and investment income, less benefits, expenses and the increase in "
        "the general account's reserve. Transfers come from the separate account, loans and options.",
        *roll_notes(block.valuation),
    ]
    if any("inforce" in run.manifest.illustrative for run in runs.values()):
        notes.append("The policies are compressed to model points.")
    title = f"FORECAST, not a valuation: {kind} reserve and pretax profit from {block.basis.valuation_date}"
    return Forecast(title, table, notes, by_segment=by_segment, runs=runs)
