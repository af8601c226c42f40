"""Checks on a run: on its own, and against a prior run within limits that the user sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from seriatim.analysis.runs import (
    AnyRun,
    InforceMissing,
    as_run,
    cash_value,
    cells_of,
    extracts_of,
    valuation_date,
)
from seriatim.analysis.walk import require_in_order
from seriatim.display import ALL, Exhibit
from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.parts import ROW
from seriatim.runs.run import Run

DECILES = np.arange(1, 10) / 10

SMALLEST_SHARE = 1e-4  # stands for an empty bin, whose logarithm would be infinite


def stability_index(
    prior: pl.Series,
    current: pl.Series,
    prior_weights: pl.Series | None = None,
    current_weights: pl.Series | None = None,
) -> float:
    """The sum over bins of (current share - prior share) times the logarithm of their ratio.

    Numbers and dates are binned at the prior deciles, and words by themselves. Blanks are a bin too.
    """
    then, now = _weighted(prior, prior_weights), _weighted(current, current_weights)
    value = pl.col("value")
    if pl.String in (prior.dtype, current.dtype):
        bins = value.cast(pl.String).str.to_lowercase()
    else:
        value = value.to_physical().cast(pl.Float64)
        bins = pl.when(value.is_not_null()).then(_decile(value, then.with_columns(value).drop_nulls()))
    shares = [
        rows.group_by(bin=bins).agg(pl.sum("weight")).with_columns(pl.col("weight") / pl.sum("weight"))
        for rows in (then, now)
    ]
    both = shares[0].join(shares[1], on="bin", how="full", nulls_equal=True, coalesce=True).sort("bin")
    before, after = both.drop("bin").fill_null(0).to_numpy().clip(SMALLEST_SHARE).T
    return float(np.sum((after - before) * np.log(after / before)))


def _weighted(values: pl.Series, weights: pl.Series | None) -> pl.DataFrame:
    rows = values.to_frame("value").with_columns(weight=pl.lit(1.0 if weights is None else weights))
    return rows.with_columns(pl.col("weight").fill_null(1)).filter(pl.col("weight") > 0)


def _decile(value: pl.Expr, prior: pl.DataFrame) -> pl.Expr:
    if prior.is_empty():
        return pl.lit(0, pl.UInt32)
    values, weights = prior["value"].to_numpy(), prior["weight"].to_numpy()
    edges, repeats = np.unique(
        np.quantile(values, DECILES, weights=weights, method="inverted_cdf"), return_counts=True
    )
    # A value that fills a decile by itself, such as 0, gets its own bin, so that a move either way shows.
    above = [*(value > edge for edge in edges), *(value >= edge for edge in edges[repeats > 1])]
    return pl.sum_horizontal(above).cast(pl.UInt32)


PASS, FAIL, WARNING, UNJUDGED = "pass", "FAIL", "warning", "no limit"


class _Finding(NamedTuple):
    check: str
    of: str
    value: float
    limit: str
    result: str


@dataclass(frozen=True, repr=False)
class Checks(Exhibit):
    @property
    def failures(self) -> pl.DataFrame:
        return self.table.filter(result=FAIL)

    @property
    def passed(self) -> bool:
        return self.failures.is_empty()

    def style_of(self, row: Sequence[str]) -> str:
        return {FAIL: "failed", WARNING: "warned"}.get(row[-1], "")

    def __bool__(self) -> bool:
        return self.passed


def run_checks(run: AnyRun) -> Checks:
    """What must hold of any run: finite reserves, and no less than its standard allows."""
    run = as_run(run)
    return _checks(f"Checks of the run at {valuation_date(run)}", list(_own(run)), [])


def compare(
    run: AnyRun,
    prior: AnyRun,
    *,
    max_rise: float | None = None,
    max_fall: float | None = None,
    max_psi: float | None = None,
    max_reserve_psi: float | None = None,
    inforce: storage.Location | None = None,
    prior_inforce: storage.Location | None = None,
) -> Checks:
    """The run's own checks, and how far it is from the prior run. Nothing is projected.

    `max_rise` and `max_fall` are shares of the prior reserve. `max_psi` limits the population stability
    index of each in-force column, and `max_reserve_psi` that of each segment's scenario reserves.
    """
    limits = {
        "max_rise": max_rise,
        "max_fall": max_fall,
        "max_psi": max_psi,
        "max_reserve_psi": max_reserve_psi,
    }
    for name, limit in limits.items():
        if limit is not None and not (limit >= 0 and ("psi" in name or limit <= 1)):
            hint = "0 or more, such as 0.25" if "psi" in name else "from 0 to 1: write 10% as 0.1"
            raise InputError(f"{name} is {limit:g}, but must be {hint}.")
    run, prior = as_run(run), as_run(prior)
    require_in_order(prior, run)
    findings = [
        *_own(run),
        *_band(run, prior, max_rise, max_fall),
        *_reserve_drift(run, prior, max_reserve_psi),
    ]
    notes = []
    try:
        cells = cells_of(extracts_of(prior, prior_inforce)), cells_of(extracts_of(run, inforce))
        findings += _inforce_drift(*cells, max_psi)
    except InforceMissing as error:
        if max_psi is not None or inforce or prior_inforce:
            raise
        notes.append(f"The in-force's stability is left out. {error}")
    if all(limit is None for limit in limits.values()):
        notes.append("No limit was set, so no difference from the prior run is judged.")
    title = f"Checks of the run at {valuation_date(run)} against that at {valuation_date(prior)}"
    return _checks(title, findings, notes)


def _checks(title: str, findings: list[_Finding], notes: list[str]) -> Checks:
    table = pl.DataFrame(
        findings, list(_Finding._fields), schema_overrides={"value": pl.Float64}, orient="row"
    )
    failed = sum(finding.result == FAIL for finding in findings)
    return Checks(
        f"{title}: {f'{failed} FAILED' if failed else 'none failed'}",
        table.with_columns(pl.col("value").round(4)),
        notes,
        {"value": ",.10g"},
    )


def _own(run: Run) -> Iterator[_Finding]:
    for name, segment in run.segments.items():
        reserves = segment.scenario_reserves
        missing = len(run.scenario_ids) - int(np.isfinite(reserves).sum())
        yield _Finding(
            "scenario reserves missing or not finite", name, missing, "0", FAIL if missing else PASS
        )
        if segment.standard == "pv":  # a present value may have either sign
            continue
        floor = -segment.pimr if segment.standard == "vm20" else cash_value(run, name)
        below = int((reserves < floor - 1e-12 * (abs(floor) + abs(segment.pimr))).sum())
        least = "the cash value" if segment.standard != "vm20" else "zero less the PIMR" if floor else "zero"
        check = f"scenario reserves below {least}"
        yield _Finding(check, name, below, "0", FAIL if below else PASS)
        if run.manifest.segments[name].starting_assets is not None and segment.stochastic_reserve > 0:
            ratio = segment.assets / segment.stochastic_reserve
            admitted = not segment.outside_collar or run.filed.segments[name].collar_admits(segment.assets)
            result = PASS if admitted else WARNING
            yield _Finding("starting assets over the reserve", name, ratio, "0.98 to 1.02", result)


def _band(run: Run, prior: Run, rise: float | None, fall: float | None) -> Iterator[_Finding]:
    now, then = ({name: each.stochastic_reserve for name, each in r.segments.items()} for r in (run, prior))
    if len(now | then) > 1:
        now[ALL], then[ALL] = run.stochastic_reserve, prior.stochastic_reserve
    low, high = -np.inf if fall is None else -fall, np.inf if rise is None else rise
    judged = rise is not None or fall is not None
    for name in now | then:
        change, base = now.get(name, 0) - then.get(name, 0), abs(then.get(name, 0))
        relative = change / base if base else change and change * np.inf
        result = UNJUDGED if not judged else PASS if low <= relative <= high else FAIL
        yield _Finding(
            "relative change in the reserve", name, relative, f"{low:g} to {high:g}" * judged, result
        )


def _reserve_drift(run: Run, prior: Run, limit: float | None) -> Iterator[_Finding]:
    """Over the cash value, or any move in account values would look like a new distribution."""
    for name in (name for name in run.segments if name in prior.segments):
        then, now = (
            pl.Series(r.segments[name].scenario_reserves - cash_value(r, name)) for r in (prior, run)
        )
        yield _limited("PSI of scenario reserves", name, stability_index(then, now), limit)


def _inforce_drift(then: pl.DataFrame, now: pl.DataFrame, limit: float | None) -> Iterator[_Finding]:
    counts = [cells.get_column("policy_count", default=None) for cells in (then, now)]
    for name in dict.fromkeys([*now.columns, *then.columns]):
        if name not in (ROW, "policy_id", "valuation_date", "policy_count"):
            # A column that has come or gone counts as blank in the other run.
            dtype = (then.schema | now.schema)[name]
            before, after = (
                cells.get_column(name, default=pl.repeat(None, len(cells), dtype=dtype, eager=True))
                for cells in (then, now)
            )
            yield _limited("PSI of the in-force", name, stability_index(before, after, *counts), limit)


def _limited(check: str, of: str, value: float, limit: float | None) -> _Finding:
    if limit is None:
        return _Finding(check, of, value, "", UNJUDGED)
    return _Finding(check, of, value, f"{limit:g}", PASS if value <= limit else FAIL)
