"""The CTE at any level, and the scenarios of its tail. Neither needs a pass over the block."""

from collections.abc import Iterable

import polars as pl

from seriatim.analysis.results import AnyRun, as_run, influence, valuation_date, z_score
from seriatim.display import ALL, Exhibit
from seriatim.standards.reserves import netted_shares, reserves_of
from seriatim_kernels.reserves.cte import tail_shares


def cte_table(
    run: AnyRun, levels: float | Iterable[float] | None = None, confidence: float = 0.95
) -> Exhibit:
    """Return each segment's CTE and their sum, with the interval that the number of scenarios leaves.

    Args:
        run: A run, or its folder.
        levels: The levels of the CTE, of which 0 is the mean. The default is 0.7, 0.9 and 0.98 or, for a
            market-consistent run, the mean alone.
        confidence: The probability that the interval from `low` to `high` holds the true CTE.

    Examples:
        >>> seriatim.cte_table("seriatim-demo/run", levels=0.7).table.columns
        ['segment', 'level', 'cte', 'standard_error', 'low', 'high']
    """
    run, margin = as_run(run), z_score(confidence) * pl.col("standard_error")
    if levels is None:
        levels = (run.level, 0.9, 0.98) if run.level else 0
    rows = []
    for level in levels if isinstance(levels, Iterable) else [levels]:
        tails = run.tails(level)
        found = [(name, tail.cte, tail.standard_error) for name, tail in tails.items()]
        if len(tails) > 1:
            found.append((ALL, run.cte(level), run.sample.standard_error(influence(run.segments, level))))
        measurable = any(
            len(tail_shares(each.scenario_reserves, level, run.sample)[0]) > 1
            for each in run.segments.values()
        )
        rows += [(name, level, cte, error if measurable else None) for name, cte, error in found]
    schema = {"segment": pl.String, **dict.fromkeys(["level", "cte", "standard_error"], pl.Float64)}
    cte = pl.col("cte")
    return Exhibit(
        f"{'CTE' if any(row[1] for row in rows) else 'Mean'} at {valuation_date(run)}",
        pl.DataFrame(rows, schema, orient="row").with_columns(low=cte - margin, high=cte + margin),
        [f"Low and high bound the {100 * confidence:g}% interval from {len(run.scenario_ids):,} scenarios."],
        {"level": "g"},
    )


def tail_scenarios(run: AnyRun, level: float | None = None) -> pl.DataFrame:
    """Return each segment's tail scenarios, worst first, with the year of the greatest deficiency.

    Args:
        run: A run, or its folder.
        level: The level of the CTE. At 0.7, the tail is the worst 30% of the scenarios. The default is the
            run's own level.

    Examples:
        >>> seriatim.tail_scenarios("seriatim-demo/run").columns
        ['segment', 'rank', 'scenario', 'reserve', 'weight', 'worst_year', 'at_cash_value']
    """
    run, frames = as_run(run), []
    level = run.level if level is None else level
    in_groups = netted_shares(run.manifest.segments, run.record.totals, run.record.scenarios)
    for name in run.tails(level):
        segment, netted = run.manifest.segments[name], in_groups.get(name)
        reserves = netted or reserves_of(name, segment, run.record.totals, run.record.scenarios)
        worst, shares = tail_shares(
            netted.group_reserves if netted else reserves.by_scenario, level, run.sample
        )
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
