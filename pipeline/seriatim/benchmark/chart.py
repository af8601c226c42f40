"""A sweep's throughput, beside where each run's time went."""

import polars as pl

from seriatim.benchmark.measuring import PHASES
from seriatim.display import needs_report_extra

with needs_report_extra():
    import altair as alt


def chart_of(runs: pl.DataFrame, title: str) -> alt.HConcatChart:
    label = pl.format("{}. {} threads, {} chunks", pl.row_index() + 1, "threads", "chunks")
    runs = runs.with_columns(run=label, **{phase: f"{phase}_seconds" for phase in PHASES})
    each_run = alt.Y("run:N", sort=None, title=None)
    throughput = (
        alt.Chart(runs)
        .mark_bar()
        .encode(alt.X("cells_per_second:Q", title="cells a second").axis(format="~s"), each_run)
    )
    spent = runs.unpivot(list(PHASES), index="run", variable_name="phase", value_name="spent")
    phases = (
        alt.Chart(spent.with_row_index("position"))
        .mark_bar()
        .encode(
            alt.X("spent:Q", title="share of time").stack("normalize"),
            each_run.axis(None),
            alt.Color("phase:N", sort=list(PHASES)),
            alt.Order("position:Q"),
        )
    )
    return alt.HConcatChart(hconcat=[throughput, phases], title=title)
