"""What a run's scenario reserves say: the CTE at any level, how sure it is, and where the tail lies."""

import math
from collections.abc import Iterable, Mapping
from statistics import NormalDist

import numpy as np
import polars as pl

from seriatim.analysis.runs import AnyRun, as_run, valuation_date
from seriatim.display import ALL, Exhibit
from seriatim.errors import InputError
from seriatim.runs.manifest import METHOD_VERSION
from seriatim.runs.run import Run
from seriatim.standards.reserves import SegmentReserve, reserves_of
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, tail_shares


def cte_table(
    run: AnyRun, levels: float | Iterable[float] = (0.7, 0.9, 0.98), confidence: float = 0.95
) -> Exhibit:
    """Each segment's CTE and their sum, with the interval that the number of scenarios leaves."""
    run, reach = as_run(run), standard_errors_for(confidence)
    rows = []
    for level in levels if isinstance(levels, Iterable) else [levels]:
        tails = run.tails(level)
        errors = {name: found.standard_error for name, found in tails.items()}
        ctes = {name: found.cte for name, found in tails.items()}
        if len(tails) > 1:
            ctes[ALL], errors[ALL] = run.cte(level), error_of(influence(run.segments, level))
        measurable = round((1 - level) * len(run.scenario_ids), 9) > 1
        rows += [(name, level, cte, errors[name] if measurable else None) for name, cte in ctes.items()]
    schema = {"segment": pl.String, **dict.fromkeys(["level", "cte", "standard_error"], pl.Float64)}
    cte, margin = pl.col("cte"), reach * pl.col("standard_error")
    return Exhibit(
        f"CTE at {valuation_date(run)}",
        pl.DataFrame(rows, schema, orient="row").with_columns(low=cte - margin, high=cte + margin),
        [f"Low and high bound the {100 * confidence:g}% interval from {len(run.scenario_ids):,} scenarios."],
        {"level": "g"},
    )


def tail_scenarios(run: AnyRun, level: float = RESERVE_LEVEL) -> pl.DataFrame:
    """Each segment's scenarios beyond `level`, worst first, with the year of greatest deficiency."""
    run, frames = as_run(run), []
    for name in run.tails(level):
        reserves = reserves_of(name, run.manifest.segments[name], run.record.totals, run.record.scenarios)
        worst, shares = tail_shares(reserves.by_scenario, level)
        years = None if reserves.worst_year is None else pl.Series(reserves.worst_year[worst])
        frames.append(
            pl.select(
                segment=pl.lit(name),
                rank=pl.int_range(1, len(worst) + 1),
                scenario=pl.Series(run.scenario_ids[worst]),
                reserve=pl.Series(reserves.by_scenario[worst]),
                weight=pl.Series(shares),
                worst_year=pl.lit(years).cast(pl.Int64),
                at_cash_value=pl.Series(reserves.floored[worst]),
            )
        )
    return pl.concat(frames)


def on_current_method(run: Run) -> Run:
    """Return the run itself or, if today's methods give other reserves than it recorded, the run with those.

    An analysis works its reserves out afresh, so it must start from this or it would count the change of
    method as part of its own result.
    """
    if run.manifest.method_version == METHOD_VERSION:
        return run
    again = Run.reserved(run.manifest, run.record, run.chunks)
    recorded, found = (each.scenario_reserves["reserve"].to_numpy() for each in (run, again))
    return run if np.allclose(found, recorded, rtol=1e-9) else again


def influence(segments: Mapping[str, SegmentReserve], level: float) -> Floats:
    """How far each scenario pulls the sum of the CTEs. Segments share scenarios, so their errors are tied."""
    reserves = np.array([segment.scenario_reserves for segment in segments.values()])
    value_at_risk = np.quantile(reserves, level, axis=1, method="inverted_cdf", keepdims=True)
    pulls: Floats = np.maximum(reserves - value_at_risk, 0).sum(axis=0) / (1 - level)
    return pulls


def error_of(pulls: Floats) -> float:
    return float(np.std(pulls, ddof=1)) / math.sqrt(len(pulls)) if len(pulls) > 1 else 0.0


def standard_errors_for(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise InputError(f"confidence is between 0 and 1, such as 0.95, not {confidence}")
    return NormalDist().inv_cdf((1 + confidence) / 2)
