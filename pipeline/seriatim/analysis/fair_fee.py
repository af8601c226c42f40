"""Solve for the fee, or any other input, at which a run's value reaches a target."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import polars as pl

from seriatim.analysis import results
from seriatim.analysis.results import AnyRun, as_run, extracts_of, valuation_date
from seriatim.analysis.shocks import Case, Shock
from seriatim.display import Exhibit
from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.runs.run import Run
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import Reserves
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.reserves.scenario_reserves import find_root

STEP = 0.01  # A slope is measured over this share of the input, which is wide enough to span small jumps.
PRECISION = 1e-7  # The search ends when the input is right to this share of the guess.
MOST_TRIALS = 40


@dataclass(frozen=True, repr=False, kw_only=True)
class FairFee(Exhibit):
    """The result holds the solved `fee`, its `standard_error` from the scenarios, and trials in `table`."""

    fee: float
    standard_error: float


def fair_fee(
    run: AnyRun,
    what: str = "account_fee",
    *,
    only: str | Sequence[str] | None = None,
    target: float = 0.0,
    guess: float = 0.01,
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> FairFee:
    """Return the value of an input at which a market-consistent run's net cash flows are worth nothing.

    Every trial projects the run's own scenarios. The cluster's options, from `workers` to `device`, are
    those of `seriatim.value`.

    Args:
        run: A market-consistent run, or its folder.
        what: Any input that a `Shock` can set, such as a rider's fee, a premium or a cap.
        only: The plans whose input is solved for. By default, every policy that reads it gets the one value.
        target: The market-consistent value to reach. It is negative for a profit.
        guess: A value of about the right size, from which the search starts.
        inforce: Where the run's in-force is now, if it has moved.

    Raises:
        InputError: No value within the input's range reaches the target.

    Examples:
        >>> policy = {"policy_id": "1", "issue_date": "2026-12-01", "face_amount": 100, "lapse_rate": 0}
        >>> flat = {"risk_neutral": True, "arrays": {"ust_1y": [[0.04]], "factor": [[0.5]]}}
        >>> segments = {"factor": {"standard": "market_consistent"}}
        >>> run = seriatim.value(seriatim.Valuation(
        ...     valuation_date="2026-12-31", inforce=pl.DataFrame(policy), scenarios=flat,
        ...     plans={"pays half": {"product": "factor"}}, segments=segments,
        ... ))
        >>> round(seriatim.fair_fee(run, "face_amount", target=30, guess=100).fee)
        60
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    run = as_run(run)
    if not all(segment.facts.uses_deflators for segment in run.segments.values()):
        raise InputError('A fair fee needs a price. Value the block with standard = "market_consistent".')
    if not (guess and math.isfinite(guess) and math.isfinite(target)):
        raise InputError("guess and target must be numbers, and guess cannot be 0.")
    return executor.run(
        _fair_fee(executor, run, partial(Shock, what, only=only), target, float(guess), inforce)
    )


async def _fair_fee(
    executor: Executor,
    run: Run,
    shock: Callable[..., Shock],
    target: float,
    guess: float,
    inforce: storage.Location | None,
) -> FairFee:
    loop, what = asyncio.get_running_loop(), shock(to=guess).what
    extracts = cache(partial(extracts_of, run, inforce))
    trials: dict[float, float] = {}

    @cache
    def reserves_at(fee: float) -> Reserves:
        trial = Case.of(run, [shock(to=fee)], extracts).revalued(executor)
        return asyncio.run_coroutine_threadsafe(trial, loop).result().reserves

    def excess_at(fee: float) -> float:
        if len(trials) >= MOST_TRIALS:
            raise InputError(f"{MOST_TRIALS} trials did not settle.")
        trials[fee] = math.fsum(segment.stochastic_reserve for segment in reserves_at(fee).values())
        return trials[fee] - target

    def solve() -> tuple[float, float]:
        try:
            return _root_and_slope(excess_at, guess)
        except InputError as error:
            if not trials:
                raise
            nearest = min(trials, key=lambda fee: abs(trials[fee] - target))
            raise InputError(
                f"No {what} was found that gives a value of {target:,.2f}. The nearest was "
                f"{trials[nearest]:,.2f}, at {nearest:g}. {error} Try another guess or target."
            ) from None

    fee, slope = await to_daemon_thread(solve)
    error = run.sample.standard_error(results.influence(reserves_at(fee), run.level)) / abs(slope)
    return FairFee(
        f"Fair {what} at {valuation_date(run)}: {fee:.6g}, with a standard error of {error:.2g}",
        pl.DataFrame({what: list(trials), "value": list(trials.values())}),
        [f"Each row is a trial, on the run's {len(run.scenario_ids):,} scenarios."],
        {what: ".8g", "value": ",.2f"},
        fee=fee,
        standard_error=error,
    )


def _root_and_slope(excess_at: Callable[[float], float], guess: float) -> tuple[float, float]:
    """Return where a function is 0, and its slope there. The root has the sign of the guess."""

    def slope_at(point: float) -> float:
        nearby = point * (1 - STEP) or guess * STEP
        if not (rise := excess_at(point) - excess_at(nearby)):
            raise InputError(f"The value does not depend on it at {point:g}.")
        return rise / (point - nearby)

    def point_at(move: Floats) -> float:
        # An input's range usually ends at 0, which a step towards a small root would otherwise overshoot.
        return guess * max(1 + float(move[0]), 0)

    def shortfall_on(move: Floats) -> Floats:
        shortfall = -excess_at(point_at(move)) / (first_slope * guess)
        if move[0] <= -1 and shortfall < -PRECISION:
            raise InputError("It would have to pass through 0.")
        return np.array([shortfall * (abs(shortfall) > PRECISION)])

    first_slope = slope_at(guess)
    root = point_at(find_root(shortfall_on))
    return root, slope_at(root)
