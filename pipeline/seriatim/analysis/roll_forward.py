"""Roll a run forward along one of its scenarios, to a valuation of the survivors at a later date."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from seriatim.analysis.results import AnyRun, as_run, extracts_of
from seriatim.analysis.staging import (
    StagedRows,
    as_inforce,
    plan_staged,
    scan,
    stage,
    stats_of,
    still_kept,
    with_kept_columns,
)
from seriatim.errors import InputError
from seriatim.inputs.assets.bonds import HIGHEST_COST
from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.policies import with_plan_and_segment
from seriatim.inputs.recorded import LEFT_OUT, NO_FORMULA_ROWS, RecordedValuation
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis, filing_key
from seriatim.inputs.valuation import Segment, Valuation
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
from seriatim.projection.ageing import Ageing, from_month, path_of
from seriatim.projection.chunks import ResourceEstimate
from seriatim.projection.model import Model
from seriatim.projection.passes import Pass, run_pass
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim_kernels.dsl.policy import InsuredPolicy, inputs_of
from seriatim_kernels.ir.graph import ROLLED_MONTHS, Formulas, Node
from seriatim_kernels.products.features.indexing import PRESCRIBED_RETURN

_CREDITS = (key for key in inputs_of(InsuredPolicy) if key.endswith(".reserve_credit"))
DATED_RESERVES = ("net_premium_reserve", *_CREDITS)
"""These inputs hold amounts that were worked out elsewhere for the first date, so a roll leaves them out."""

LASTING_KEYS = ("standard", "spread", "borrowing_spread", "netting_group")
"""A segment keeps these settings. The others give amounts at the first date, or ask for a filing."""
_FILED_PARTS = ("net_premium_reserve", "due_and_deferred_premium", "additional_standard_projection_amount")
DATED_KEYS = (
    "pimr",
    "unmodelled_risks",
    "other_assets",
    *_FILED_PARTS,
    *(f"gross_{key}" for key in _FILED_PARTS),
)
RUNG_KEYS = ("years", "share", "spread", "long_term_spread")


def roll_forward(
    run: AnyRun,
    *,
    months: int,
    scenario: int,
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Valuation:
    """Age a run's policies along one of its scenarios, and return a valuation of the survivors.

    Its scenarios are the rest of that one, on which it gives the rest of the run's cash flows. Replace them
    with a set that starts at the later date to find a reserve. Its in-force is a lazy frame, in which
    columns such as `policy_count` and `account_value` hold their later values. Amounts that were given for
    the run's date, such as starting assets, are left out, and the valuation and its runs list them.

    The cluster's options, from `workers` to `device`, are those of `seriatim.value`.

    Args:
        run: A run, or its folder.
        months: How far to roll.
        scenario: The number of the scenario to follow.
        inforce: Where the run's in-force is now, if it has moved.

    Examples:
        >>> demo = seriatim.Valuation.read("seriatim-demo/valuation.toml")
        >>> annuities = demo.replace(where="plan = 'annuity'")
        >>> seriatim.roll_forward(seriatim.value(annuities), months=12, scenario=1).valuation_date
        datetime.date(2027, 12, 31)
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    if not isinstance(months, int | np.integer) or months < 0:
        raise InputError(f"months must be a whole number of 0 or more, not {months!r}.")
    with scratch_folder() as scratch:
        return executor.run(_roll_forward(executor, as_run(run), int(months), scenario, inforce, scratch))


async def _roll_forward(
    executor: Executor, run: Run, months: int, scenario: int, inforce: storage.Location | None, scratch: Path
) -> Valuation:
    record, kept = run.record, run.manifest.settings.get("keep_columns", [])
    segments = {name: _lasting_settings(name, each) for name, each in record.segments.items()}
    path = path_of(record.scenarios, scenario)
    sources = await to_daemon_thread(stage, with_kept_columns(extracts_of(run, inforce), kept), scratch)
    aged = await age(executor, record.model, record.segments, sources, path, months, scratch)
    rest = _as_frame(from_month(path, months))
    return await to_daemon_thread(rolled_valuation, aged, segments, kept, _notes(run), scenarios=rest)


def dated_keys(segments: Mapping[str, SegmentBasis]) -> Iterator[str]:
    """Yield the settings that give an amount for the valuation date alone, and so cannot be rolled."""
    for name, segment in segments.items():
        is_given = {key: getattr(segment, key) for key in DATED_KEYS} | {
            "starting_assets": segment.starting_assets is not None,
            "bonds.portfolio": segment.bonds and segment.bonds.portfolio_value,
            "hedging.held": segment.hedging and segment.hedging.held,
        }
        yield from (f"segments.{name}.{key}" for key in is_given if is_given[key])


def _notes(run: Run) -> Iterator[str]:
    """Yield a note on each part of the run that its rolled valuation lacks, after those of earlier rolls."""
    segments, on = run.record.segments, run.record.model.basis.valuation_date
    yield from (note for note in run.manifest.notes if note.startswith(LEFT_OUT))
    if keys := list(dated_keys(segments)):
        yield f"{LEFT_OUT} what was given for {on}: {', '.join(keys)}."
    if any(map(filing_key, segments.values())):
        yield f"{LEFT_OUT} the keys that asked for filed reserves at {on}."
    if not all(segment.facts.is_modelled for segment in segments.values()):
        yield NO_FORMULA_ROWS


@dataclass(frozen=True)
class Aged:
    """The survivors at a later date, and the model that projects them on the rest of their path."""

    model: Model
    rows: list[StagedRows]


async def age(
    executor: Executor,
    model: Model,
    segments: Mapping[str, SegmentBasis],
    sources: Sequence[StagedRows],
    path: Scenarios,
    months: int,
    scratch: Path,
) -> Aged:
    """Age staged rows along a set of one scenario, and stage the survivors in `scratch`.

    The path needs each series that the products read, to one month past the later date or the last issue.
    """
    stats = await to_daemon_thread(stats_of, model, sources)
    used = {product for _, product in stats.plans}
    ageing = await to_daemon_thread(Ageing.of, model.basis, model.rates, path, months, used)
    estimate = replace(ResourceEstimate.of(ageing.model, segments), totals=0, single_columns=0)
    job = Pass("age", ageing, sources, replace(estimate, per_policy=400 + 16 * len(ageing.columns)))
    rows: list[StagedRows] = []
    async with run_pass(executor, job, await plan_staged(executor, job, ageing.model, stats)) as results:
        async for result in results:
            rows += await to_daemon_thread(stage, [result.policies()], scratch)
    basis = ageing.later.basis
    if basis.projection_years and rows:
        before, after = ((_months_rolled(rows) - each) // 12 for each in (months, 0))
        if not (years := basis.projection_years - (after - before)):
            raise InputError(f"The projection ends at {basis.valuation_date}; roll forward by fewer months.")
        basis = replace(basis, projection_years=years)
    return Aged(replace(ageing.later, basis=basis), rows)


def rolled_valuation(
    aged: Aged,
    segments: Mapping[str, Segment],
    keep_columns: Sequence[str],
    notes: Iterable[str],
    **settings: Any,
) -> Valuation:
    """Return a valuation of the survivors, with these settings for the segments that still have any."""
    basis = aged.model.basis
    if not aged.rows:
        raise InputError(f"No policy is left at {basis.valuation_date}; roll forward by fewer months.")
    columns = scan(aged.rows).collect_schema().names()
    if given := dated_reserves(basis, [scan(aged.rows)]):
        # The reserves that npr works out would be only a part of the total.
        notes = [*notes, f"{LEFT_OUT} {', '.join(given)}, and so every net premium reserve."]
        basis = _without_net_premium_reserves(basis)
    left: set[str] = set()

    def batches() -> Iterator[pl.DataFrame]:
        for source in aged.rows:
            rows = source.read(0, source.rows).drop(DATED_RESERVES, strict=False)
            left.update(with_plan_and_segment(rows, basis)["_segment"].unique())
            yield as_inforce(rows).with_columns(valuation_date=basis.valuation_date)

    is_small = sum(source.rows for source in aged.rows) <= BATCH_ROWS
    inforce = pl.concat(batches()).lazy() if is_small else _on_disk(batches())
    members = Counter(each.netting_group for name, each in segments.items() if name in left)
    segments = {
        name: each if members[each.netting_group] > 1 else each.model_copy(update={"netting_group": None})
        for name, each in segments.items()
        if name in left
    }
    settings |= {"inforce": inforce, "segments": segments, "keep_columns": still_kept(keep_columns, columns)}
    return RecordedValuation.of(basis, aged.model.rates, notes, **settings)


def dated_reserves(basis: Basis, batches: Iterable[pl.DataFrame | pl.LazyFrame]) -> list[str]:
    """Return those of the DATED_RESERVES that the plans or any of these rows give."""
    written = {key for plan in basis.plans for key in plan.values}
    for rows in batches:
        given = rows.lazy().select(pl.selectors.by_name(DATED_RESERVES, require_all=False).count()).collect()
        written.update(count.name for count in given if count.item())
    return [key for key in DATED_RESERVES if key in written]


def _months_rolled(rows: Sequence[StagedRows]) -> int:
    return int(scan(rows).select(pl.max(ROLLED_MONTHS)).collect().item())


def _on_disk(batches: Iterable[pl.DataFrame]) -> pl.LazyFrame:
    """Return a scan of the rows from a Parquet file with no name, which lasts as long as any scan of it."""
    import pyarrow.parquet as pq

    tables = (batch.to_arrow() for batch in batches)
    first = next(tables)
    with scratch_folder() as scratch, tempfile.TemporaryFile(dir=scratch.parent) as file:
        with pq.ParquetWriter(file, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
        file.seek(0)
        return pl.scan_parquet(file)


def _without_net_premium_reserves(basis: Basis) -> Basis:
    """Return the basis without `npr`, and without the reserves that its plans give."""

    def is_lasting(key: str) -> bool:
        return key.partition(".")[0] != "npr"

    def lasting(named: Mapping[str, Any], but: Sequence[str] = ()) -> dict[str, Any]:
        return {key: each for key, each in named.items() if is_lasting(key) and key not in but}

    def without_npr(formulas: Formulas) -> Formulas:
        unread = Node("constant", name="0.0")  # No event reads these inputs, but each has a node.
        nodes = tuple(node if is_lasting(node.input or "") else unread for node in formulas.nodes)
        return replace(
            formulas, inputs=lasting(formulas.inputs), features=lasting(formulas.features), nodes=nodes
        )

    plans = (
        replace(plan, values=lasting(plan.values, DATED_RESERVES), features=lasting(plan.features))
        for plan in basis.plans
    )
    return replace(basis, plans=tuple(plans), products=tuple(map(without_npr, basis.products)))


def _lasting_settings(name: str, segment: SegmentBasis) -> Segment:
    """Return a segment's settings at a later date, when its assets are solved for and newly invested."""
    settings = {key: getattr(segment, key) for key in LASTING_KEYS}
    if bonds := segment.bonds:
        if bonds.guardrail or any(rung.default_cost or rung.spread_related_factor for rung in bonds.ladder):
            raise InputError(
                f"Segment {name} has bonds that are rated by naic_tables, which belong to the run's date. "
                "Roll forward a run without statutory or naic_tables, in which it holds cash or bonds with a "
                "default_cost. For later statutory reserves, use seriatim.forecast, which keeps the tables."
            )
        ladder = [{key: getattr(rung, key) for key in RUNG_KEYS} for rung in bonds.ladder]
        # A run of format 1 stored only the sum of the two costs, of which each half is within their limit.
        expense = bonds.costs / 2 if bonds.investment_expense is None else bonds.investment_expense
        settings["bonds"] = {
            "ladder": ladder,
            "shortfall": "sell" if bonds.sells else "borrow",
            "default_cost": min(bonds.costs - expense, HIGHEST_COST),
            "investment_expense": expense,
        }
    if (hedging := segment.hedging) and hedging.targets:
        terms = {key: getattr(hedging, key) for key in ("trading_cost", "holding_cost", "error_factor")}
        settings["hedging"] = {"index": hedging.targets, **terms}
    return Segment.parse(settings)


def _as_frame(path: Scenarios) -> pl.DataFrame:
    """Return a path as a table. Its last values hold for a further year, as years now end later."""
    months = max(map(len, path.series.values()), default=1) + 12
    series = {
        name: np.pad(values[:, 0], (0, months - len(values)), "edge")
        for name, values in path.series.items()
        if name != PRESCRIBED_RETURN and not name.startswith("other_assets.")
    }
    return pl.DataFrame({"scenario": path.ids[0], "month": np.arange(months), **series})
