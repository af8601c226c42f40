"""Open a run for an analysis, and find its level, its cash values and its in-force, among other things."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import NormalDist

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.display import ALL
from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.extract import Extract
from seriatim.io import storage
from seriatim.runs.record import METHOD_VERSION
from seriatim.runs.run import Run, open_run, reserve
from seriatim.standards.reserves import SegmentReserve, liabilities_of
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.ir.treaties import treaty_measures

AnyRun = Run | storage.Location


def checked_level(run: Run, level: float | None) -> float:
    """Return a level of the CTE, or the run's own for None. Refuse one that is out of range."""
    level = run.level if level is None else level
    run.tails(level)
    return level


def influence(segments: Mapping[str, SegmentReserve], level: float) -> Floats:
    """Return each scenario's influence on the sum of the segments' CTEs, which gives its standard error."""
    runs = (each for segment in segments.values() for each in segment.runs(level))
    return np.asarray(sum(share * run.sample.influence(run.scenario_reserves, level) for share, run in runs))


def scenario_positions(ids: NDArray[np.int64], chosen: int | Iterable[int]) -> list[int]:
    """Return the positions of the scenarios that have these numbers, or refuse a number that none has."""
    known = {number: position for position, number in enumerate(ids.tolist())}
    numbers = list(chosen) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]
    if not numbers:
        raise InputError("No scenario is named; give at least one.")
    for number in (number for number in numbers if number not in known):
        raise InputError(f"There is no scenario {number!r}: they run from {min(known)} to {max(known)}.")
    return list(dict.fromkeys(known[number] for number in numbers))


def z_score(confidence: float) -> float:
    """Return how many standard errors a normal interval reaches on each side."""
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, such as 0.95, not {confidence}.")
    return NormalDist().inv_cdf((1 + confidence) / 2)


def with_total(table: pl.DataFrame) -> pl.DataFrame:
    """Return the table with a last row that sums its numbers, unless it has only one row."""
    total = table.select(pl.lit(ALL).alias(table.columns[0]), pl.selectors.numeric().sum())
    return table if len(table) == 1 else pl.concat([table, total], how="diagonal")


def marked_as_stochastic(run: Run, figures: pl.DataFrame) -> pl.DataFrame:
    """Add a column `of` to a statutory run's figures of the CTE, so that none passes for the booked one."""
    return figures if run.statutory_reserve is None else figures.with_columns(of=pl.lit("stochastic CTE"))


def as_run(given: AnyRun) -> Run:
    if not isinstance(given, Run | str | os.PathLike):
        kind = type(given).__name__
        raise InputError(f"This needs a full run, from seriatim.value, or its folder; not {kind}.")
    return given if isinstance(given, Run) else open_run(given)


def on_current_method(run: Run) -> Run:
    """Return the run itself or, if today's methods give other reserves than it recorded, the run with those.

    An analysis works its reserves out afresh, so it must start from this or it would count the change of
    method as part of its own result.
    """
    if run.manifest.method_version == METHOD_VERSION:
        return run
    again = reserve(run.record)
    recorded, found = (each.scenario_reserves["reserve"].to_numpy() for each in (run, again))
    return run if np.allclose(found, recorded, rtol=1e-9) else again


def require_in_order(prior: Run, current: Run) -> None:
    if prior.figure_name != current.figure_name:
        raise InputError(f"A {prior.figure_name} cannot be compared with a {current.figure_name}.")
    if (then := valuation_date(prior)) > (now := valuation_date(current)):
        raise InputError(f"The prior run, at {then}, is later than the current one, at {now}. Swap them.")


def valuation_date(run: Run) -> str:
    return str(run.manifest.settings["valuation_date"])


def cash_value(run: Run, segment: str) -> float:
    """Return what the segment's policies would be paid if all surrendered on the valuation date."""
    return float(liabilities_of(segment, run.manifest.segments[segment], run.record.totals).cash_value[0])


def cash_flow_names(run: Run) -> list[str]:
    """Return the cash flows that a run's products declare, and then their outputs and its treaties'."""
    basis = run.record.model.basis
    flows = [name for product in basis.products for name in product.cash_flows]
    outputs = [name for product in basis.products for name in product.outputs]
    return list(dict.fromkeys([*flows, *outputs, *treaty_measures(basis.treaties)]))


class InforceMissing(InputError):
    """A run's in-force has been moved, removed or rewritten."""


def extracts_of(run: Run, inforce: storage.Location | None) -> list[Extract]:
    """Return the files of the in-force that a run valued. `inforce` says where they have moved to."""
    with locating_inforce(run):
        return run.record.extracts(inforce)


@contextmanager
def locating_inforce(run: Run, reason: str = "") -> Iterator[None]:
    """Turn a failure to find a run's in-force into an error that names the run and the remedy."""
    try:
        yield
    except (InputError, RunError) as error:
        cause = str(error).partition(" Say where")[0]
        raise InforceMissing(
            f"{reason}{cause} To say where the in-force of {valuation_date(run)} is now, "
            "give inforce= (--inforce), or prior_inforce= (--prior-inforce) for a prior run."
        ) from None
