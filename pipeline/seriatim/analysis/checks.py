"""Checks of a run: on its own, and against a prior run within limits that the user sets."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from seriatim.analysis import results
from seriatim.analysis.martingale import martingale_test
from seriatim.analysis.results import AnyRun, InforceMissing, as_run, extracts_of, valuation_date
from seriatim.analysis.revaluation import are_statutory, headline_figures
from seriatim.analysis.staging import scan, stage
from seriatim.display import ALL, Exhibit
from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.inputs.inforce.policies import Classification, classify
from seriatim.io import storage
from seriatim.io.parts import ROW
from seriatim.io.writing import scratch_folder
from seriatim.projection.model import Model
from seriatim.runs.run import Run
from seriatim.standards.filing import is_outside_collar
from seriatim_kernels.ir.graph import CARRIED, ROLLED_MONTHS, Formulas
from seriatim_kernels.ir.resume import BEFORE_ROLL, COUNT, rolled_inputs

PASS, FAIL, WARNING, UNJUDGED = "pass", "FAIL", "warning", "no limit"
DECILES = np.arange(1, 10) / 10
SMALLEST_SHARE = 1e-4  # This stands for an empty bin, whose logarithm would be infinite.


@dataclass(frozen=True, repr=False)
class Checks(Exhibit):
    """Each check of a run has a row of `table`. As a condition, the result is true if none failed."""

    @property
    def failures(self) -> pl.DataFrame:
        return self.table.filter(result=FAIL)

    @property
    def passed(self) -> bool:
        return self.failures.is_empty()

    def summary(self) -> dict[str, Any]:
        return {"passed": self.passed} | super().summary()

    def style_of(self, row: Any) -> str:
        return {FAIL: "failed", WARNING: "warned"}.get(row[-1], "")

    def __bool__(self) -> bool:
        return self.passed


class _Finding(NamedTuple):
    check: str
    of: str
    value: float | None
    limit: str
    result: str


def run_checks(run: AnyRun) -> Checks:
    """Check what must hold of any run: its reserves are finite, and no less than its standard allows.

    Args:
        run: A run, or its folder.

    Examples:
        >>> seriatim.run_checks("seriatim-demo/run").passed
        True
    """
    run = as_run(run)
    return _checks(f"Checks of the run at {valuation_date(run)}", list(_own_findings(run)), [])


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
    """Check a run, and measure how far it is from a prior one. Only a figure that has a limit can fail.

    Args:
        run: A run, or its folder.
        prior: The prior run, or its folder.
        max_rise: The most that a reserve may rise, as a share of the prior one: 0.1 is 10%.
        max_fall: The most that a reserve may fall, likewise.
        max_psi: The highest population stability index of any in-force column that should stay as it is.
        max_reserve_psi: The highest population stability index of any segment's scenario reserves.
        inforce: Where the run's in-force is now, if it has moved.
        prior_inforce: Where the prior run's in-force is now, if it has moved.

    Raises:
        InputError: A limit is out of range, the runs are swapped, or `max_psi` lacks an in-force.

    Examples:
        >>> seriatim.compare("seriatim-demo/run", prior="seriatim-demo/run", max_rise=0.1).passed
        True
    """
    shares = {"max_rise": max_rise, "max_fall": max_fall}
    limits = shares | {"max_psi": max_psi, "max_reserve_psi": max_reserve_psi}
    for name, limit in limits.items():
        if limit is not None and not 0 <= limit <= (1 if name in shares else np.inf):
            hint = "from 0 to 1: write 10% as 0.1" if name in shares else "0 or more, such as 0.25"
            raise InputError(f"{name} is {limit:g}, but must be {hint}.")
    run, prior = as_run(run), as_run(prior)
    results.require_in_order(prior, run)
    findings = [
        *_own_findings(run),
        *_reserve_changes(run, prior, max_rise, max_fall),
        *_governing_changes(run, prior),
        *_reserve_drift(run, prior, max_reserve_psi),
    ]
    notes = []
    if are_statutory(run) != are_statutory(prior):
        notes.append("Only one run has a statutory reserve, so the limits apply to the stochastic reserves.")
    try:
        extracts = extracts_of(prior, prior_inforce), extracts_of(run, inforce)
        with scratch_folder() as scratch:
            then, now = (
                scan(stage(map(partial(_fixed_cells, each.record.model), typed_batches(own)), scratch))
                for each, own in zip((prior, run), extracts, strict=True)
            )
            findings += _inforce_drift(then, now, max_psi)
    except InforceMissing as error:
        if max_psi is not None or inforce or prior_inforce:
            raise
        notes.append(f"The in-force's stability is left out. {error}")
    if all(limit is None for limit in limits.values()):
        notes.append("No limit was set, so no difference from the prior run is judged.")
    title = f"Checks of the run at {valuation_date(run)} against that at {valuation_date(prior)}"
    return _checks(title, findings, notes)


def stability_index(prior: pl.LazyFrame, current: pl.LazyFrame) -> float:
    """Return the population stability index of the column `value`, with each row counting for its `weight`.

    Numbers and dates are binned at the prior deciles. Each word is a bin, and so is a blank.
    """
    value, weight = pl.col("value"), pl.col("weight")
    then, now = (rows.with_columns(weight.fill_null(1)).filter(weight > 0) for rows in (prior, current))
    if pl.String in (then.collect_schema()["value"], now.collect_schema()["value"]):
        bins = value.cast(pl.String).str.to_lowercase()
    else:
        value = value.to_physical().cast(pl.Float64)
        values, weights = then.select(value, weight).drop_nulls().collect().to_numpy().T
        if len(values):  # A column may be blank on every prior row.
            values = np.quantile(values, DECILES, weights=weights, method="inverted_cdf")
        edges, repeats = np.unique(values, return_counts=True)
        # A value that fills a decile by itself, such as 0, gets its own bin, so that a move either way shows.
        above = [*(value > edge for edge in edges), *(value >= edge for edge in edges[repeats > 1])]
        bins = pl.when(value.is_not_null()).then(pl.sum_horizontal(0, *above))
    totals = (rows.group_by(bin=bins).agg(weight.sum()).collect(engine="streaming") for rows in (then, now))
    shares = [each.with_columns(weight / weight.sum()) for each in totals]
    both = shares[0].join(shares[1], on="bin", how="full", nulls_equal=True, coalesce=True).sort("bin")
    before, after = both.drop("bin").fill_null(0).to_numpy().clip(SMALLEST_SHARE).T
    return float(np.sum((after - before) * np.log(after / before)))


def moving_inputs(formulas: Formulas) -> set[str]:
    """Return the inputs that give a policy's position on the valuation date, as against its fixed terms."""
    inputs, read = formulas.inputs, formulas.inputs_read
    moving = rolled_inputs(formulas) - {COUNT}
    for key, rule in inputs.items():
        is_balance = rule.zero_before_issue or rule.invested_in or rule.role == "benefit base"
        # A date that may be blank, or an amount that no event reads, was worked out for the valuation date.
        is_amount = rule.kind == "number" and rule.meaning.startswith("per policy") and key not in read
        is_given = rule.optional and (rule.kind == "date" or is_amount)
        if is_balance or is_given or key.startswith((CARRIED, BEFORE_ROLL, ROLLED_MONTHS)):
            moving.add(key)
    return moving | {key for key, rule in inputs.items() if rule.part_of in moving}


def _checks(title: str, findings: list[_Finding], notes: list[str]) -> Checks:
    table = pl.DataFrame(findings, schema_overrides={"value": pl.Float64}, orient="row")
    failed = sum(finding.result == FAIL for finding in findings)
    verdict = f"{failed} FAILED" if failed else "none failed"
    rounded = table.with_columns(pl.col("value").round(4))
    return Checks(f"{title}: {verdict}", rounded, notes, {"value": ",.10g"})


def _own_findings(run: Run) -> Iterator[_Finding]:
    if any(segment.facts.uses_deflators for segment in run.segments.values()):
        missed = len(martingale_test(run).table.filter(passed=False))  # Sound sets miss one time in 100.
        yield _Finding("martingale test", "years that miss", missed, "0", WARNING if missed else PASS)
    for name, segment in run.segments.items():
        reserves = segment.scenario_reserves
        missing = len(run.scenario_ids) - int(np.isfinite(reserves).sum())
        yield _judged("scenario reserves missing or not finite", name, missing, 0)
        if not segment.facts.holds_assets:  # A present value may have either sign.
            continue
        if segment.facts.cash_value_floor:
            floor, least = results.cash_value(run, name), "the cash value"
        else:
            floor, least = -segment.pimr, "zero less the PIMR" if segment.pimr else "zero"
        below = int((reserves < floor - 1e-12 * (abs(floor) + abs(segment.pimr))).sum())
        yield _judged(f"scenario reserves below {least}", name, below, 0)
        if run.manifest.segments[name].starting_assets is not None and segment.stochastic_reserve > 0:
            ratio = segment.assets / segment.stochastic_reserve
            result = WARNING if is_outside_collar(segment, run.filed.segments[name]) else PASS
            yield _Finding("starting assets over the reserve", name, ratio, "0.98 to 1.02", result)


def _reserve_changes(run: Run, prior: Run, rise: float | None, fall: float | None) -> Iterator[_Finding]:
    is_statutory = are_statutory(run, prior)
    figures = [headline_figures(each, is_statutory) for each in (run, prior)]
    now, then = ({name: segment.headline for name, segment in each.segments.items()} for each in figures)
    if len(now | then) > 1:
        now[ALL], then[ALL] = (each.headline for each in figures)
    check = f"relative change in the {'statutory ' * is_statutory}reserve"
    low, high = -np.inf if fall is None else -fall, np.inf if rise is None else rise
    limit = "" if rise is None and fall is None else f"{low:g} to {high:g}"
    for name in now | then:
        change, base = now.get(name, 0) - then.get(name, 0), abs(then.get(name, 0))
        relative = change / base if base else np.copysign(np.inf, change) if change else 0.0
        result = UNJUDGED if not limit else PASS if low <= relative <= high else FAIL
        yield _Finding(check, name, relative, limit, result)


def _governing_changes(run: Run, prior: Run) -> Iterator[_Finding]:
    """Yield the part that governs each segment's statutory reserve, with a warning where it has changed."""
    for name, figures in run.filed.segments.items():
        then = prior.filed.segments[name].governing if name in prior.filed.segments else None
        if then and (now := figures.governing):
            check = f"governed by {now}" + f", and before by {then}" * (now != then)
            yield _Finding(check, name, None, "", PASS if now == then else WARNING)


def _reserve_drift(run: Run, prior: Run, limit: float | None) -> Iterator[_Finding]:
    def excess(of: Run, name: str) -> pl.LazyFrame:
        """Take the cash value out, or any move in account values would look like a new distribution."""
        reserves = of.segments[name].scenario_reserves
        weights = 1.0 if of.sample.weights is None else of.sample.weights
        return pl.LazyFrame({"value": reserves - results.cash_value(of, name), "weight": weights})

    for name in (
        name for name, each in run.segments.items() if name in prior.segments and each.facts.is_modelled
    ):
        then, now = excess(prior, name), excess(run, name)
        yield _judged("PSI of scenario reserves", name, stability_index(then, now), limit)


def _fixed_cells(model: Model, rows: pl.DataFrame) -> pl.DataFrame:
    """Blank the cells that move by nature. One product's balance may be another's fixed term."""
    classified, moving = classify(rows, model.basis), list(map(moving_inputs, model.basis.products))
    fixed = [product.inputs_read - own for product, own in zip(model.basis.products, moving, strict=True)]
    products, cells = classified.map(lambda row: row.product if isinstance(row, Classification) else 0), {}
    for key in set(rows.columns) & set().union(*moving):
        cells[key] = pl.when(products.map([key in own for own in fixed].__getitem__).column(pl.Boolean)).then(
            key
        )
    return rows.with_columns(**cells)


def _inforce_drift(then: pl.LazyFrame, now: pl.LazyFrame, limit: float | None) -> Iterator[_Finding]:
    types = {**now.collect_schema(), "policy_count": pl.Float64()}
    types |= {name: dtype for name, dtype in then.collect_schema().items() if name not in types}
    # A column that has come or gone counts as blank in the other run.
    both = [pl.concat([rows, pl.LazyFrame(schema=types)], how="diagonal_relaxed") for rows in (then, now)]
    for name in types:
        if name not in (ROW, "policy_id", "valuation_date", "policy_count"):
            before, after = (rows.select(value=name, weight="policy_count") for rows in both)
            if any(each.drop_nulls("value").head(1).collect().height for each in (before, after)):
                yield _judged("PSI of the in-force", name, stability_index(before, after), limit)


def _judged(check: str, of: str, value: float, limit: float | None) -> _Finding:
    if limit is None:
        return _Finding(check, of, value, "", UNJUDGED)
    return _Finding(check, of, value, f"{limit:g}", PASS if value <= limit else FAIL)
