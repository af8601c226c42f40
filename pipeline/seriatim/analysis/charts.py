"""Charts, drawn with Altair. Figures are summarized first, so a chart is small however large the run."""

import textwrap
from typing import Any

import numpy as np
import polars as pl

from seriatim.analysis.results import AnyRun, as_run, cash_flow_names, cash_value
from seriatim.display import needs_report_extra
from seriatim.errors import InputError, suggestion
from seriatim.runs.run import Run
from seriatim.standards.reserves import liabilities_of
from seriatim_kernels.ir.measures import NET_CASHFLOW
from seriatim_kernels.reserves.cte import cte_name, tail_shares

with needs_report_extra():
    import altair as alt

INK, GREY, PALE, BLUE, ORANGE = "#1f2933", "#52606d", "#b4c3d3", "#2f6690", "#d1603d"
WIDTH, BINS, MOST_PANELS, MOST_LINES, LINE_HEIGHT = 900, 32, 12, 10, 14
SLACK = 45  # A browser's font may be a sixth wider than the one with which the labels were measured.
# Finance writes a billion as B, where the SI prefix is G.
MONEY_LABEL = "replace(format(datum.value, '.4~s'), 'G', 'B')"
WHOLE_LABEL = "datum.value % 1 ? '' : format(datum.value, ',d')"


def distribution_chart(run: AnyRun, level: float | None = None) -> alt.TopLevelMixin:
    """Return a histogram of each segment's scenario reserves, with the tail and its mean picked out.

    Args:
        run: A run, or its folder.
        level: The level of the CTE, such as 0.7 for CTE70. The default is the run's own level.

    Examples:
        >>> seriatim.distribution_chart("seriatim-demo/run").save("reserves.json")
    """
    run, panels = as_run(run), []
    level, count = run.level if level is None else level, len(run.scenario_ids)
    tails, names, name_of_cte = run.tails(level), _largest(run), cte_name(level)
    parts = ["Other scenarios", f"Worst {100 * (1 - level):g}%" if level else "All scenarios"]
    for name in names:
        reserves, cte = run.segments[name].scenario_reserves, tails[name].cte
        in_tail = np.isin(np.arange(len(reserves)), tail_shares(reserves, level, run.sample)[0])
        counts = np.ones(count) if run.sample.weights is None else count * run.sample.probabilities(count)
        subtitle = f"{name_of_cte} {cte:,.0f}"
        # A spike at the floor would flatten the tail beside it.
        drawn = ~np.isclose(reserves, cash_value(run, name), rtol=1e-12, atol=0)
        if 0 < drawn.sum() < 0.8 * len(drawn):
            floor = "cash value" if reserves[~drawn][0] else "zero"
            subtitle += f"; not drawn: {(~drawn).sum():,} at {floor}"
            reserves, in_tail, counts = reserves[drawn], in_tail[drawn], counts[drawn]
        pad = 0.05 * (abs(cte) or 1) * (np.ptp(reserves) <= 1e-9 * abs(cte))
        edges = np.linspace(reserves.min() - pad, reserves.max() + pad, BINS + 1)
        others, worst = (
            np.histogram(reserves, edges, weights=counts * chosen)[0] for chosen in (~in_tail, in_tail)
        )
        bins = pl.concat(
            pl.DataFrame({"low": edges[:-1], "high": edges[1:], "base": base, "top": top, "part": part})
            for part, base, top in zip(parts, (0 * others, others), (others, others + worst), strict=True)
        ).filter(pl.col("top") > pl.col("base"))
        span = alt.Scale(domain=[min(edges[0], cte), max(edges[-1], cte)])
        x = alt.X("low:Q", title="Scenario reserve", axis=_money(grid=False), scale=span)
        y = alt.Y("base:Q", title="Scenarios", axis=alt.Axis(tickCount=4, labelExpr=WHOLE_LABEL))
        colour = alt.Color("part:N", title=None, scale=alt.Scale(domain=parts, range=[PALE, ORANGE]))
        bars = _chart(bins).mark_rect(stroke="white", strokeWidth=0.4)
        bars = bars.encode(x, alt.X2("high:Q"), y, alt.Y2("top:Q"), colour)
        mean = _chart(pl.DataFrame({"low": cte})).mark_rule(color=INK, strokeDash=[4, 3]).encode(x="low:Q")
        label = mean.mark_text(text=name_of_cte, align="left", dx=4, y=6, color=INK, fontSize=11)
        title = alt.Title(_wrapped(name), subtitle=_wrapped(subtitle, 44))
        panels.append((bars + mean + label).properties(title=title))
    return _side_by_side(panels)


def cashflow_chart(run: AnyRun, measure: str = NET_CASHFLOW) -> alt.TopLevelMixin:
    """Return a chart of each segment's cash flow by year: its range over the scenarios, and its tail's mean.

    Args:
        run: A run, or its folder.
        measure: The net cash flow or, for a run with detail, any cash flow or output of its products.

    Examples:
        >>> seriatim.cashflow_chart("seriatim-demo/run", "death_benefits").save("deaths.json")
    """
    run, panels = as_run(run), []
    if measure not in (known := [NET_CASHFLOW, *cash_flow_names(run)]):
        raise InputError(f"No product of this run has a cash flow {measure}; {suggestion(measure, known)}")
    if measure != NET_CASHFLOW and not run.manifest.detail:
        raise InputError(f"This run did not keep {measure}. Value it with detail=True (--detail).")
    detail = None if measure == NET_CASHFLOW else run.cashflows.select("segment", measure)
    label = measure.replace("cashflow", "cash flow").replace("_", " ").capitalize()
    lines = ["Median, in a band from 5% to 95%", "Mean of the tail scenarios" if run.level else "Mean"]
    for name in _largest(run):
        if detail is None:
            monthly = liabilities_of(name, run.manifest.segments[name], run.record.totals).net_cashflow
        else:
            monthly = detail.filter(segment=name)[measure].to_numpy().reshape(len(run.scenario_ids), -1).T
        monthly = np.pad(monthly, ((0, -len(monthly) % 12 if len(monthly) else 12), (0, 0)))
        yearly = monthly.reshape(len(monthly) // 12, 12, -1).sum(axis=1)
        yearly = np.broadcast_to(yearly, (len(yearly), len(run.scenario_ids)))
        worst, shares = tail_shares(run.segments[name].scenario_reserves, run.level, run.sample)
        weights = run.sample.weights
        low, median, high = np.quantile(
            yearly, [0.05, 0.5, 0.95], axis=1, weights=weights, method="inverted_cdf"
        )
        years = pl.DataFrame({"year": np.arange(1, len(yearly) + 1), "low": low, "high": high})
        paths = pl.concat(
            years.select("year", low=pl.Series(path), line=pl.lit(line))
            for line, path in zip(lines, (median, yearly[:, worst] @ shares), strict=True)
        )
        x = alt.X("year:Q", title="Projection year", axis=alt.Axis(grid=False, tickMinStep=1, format="d"))
        y = alt.Y("low:Q", title=label, axis=_money())
        band = _chart(years).mark_area(color=PALE, opacity=0.6).encode(x, y, alt.Y2("high:Q"))
        colour = alt.Color("line:N", title=None, scale=alt.Scale(domain=lines, range=[BLUE, ORANGE]))
        drawn = _chart(paths).mark_line(strokeWidth=1.6, point=len(yearly) < 3).encode(x, y, colour)
        panels.append((band + drawn).properties(title=_wrapped(name)))
    return _side_by_side(panels)


def quantities_chart(quantities: pl.DataFrame) -> alt.TopLevelMixin:
    """Return a panel for each quantity, with each group's median in a band from 5% to 95% of its scenarios.

    Args:
        quantities: The frame that `seriatim.cashflows` returns, or some of its rows.

    Examples:
        >>> claims = pl.DataFrame({"plan": "GMDB", "year": [1, 2], "guarantee_claims": [5.0, 8.0]})
        >>> seriatim.quantities_chart(claims).save("claims.json")
    """
    period = [name for name in quantities.columns if name in ("month", "year")][-1]
    at = quantities.columns.index(period)
    keys = [
        pl.col(name).cast(pl.String).fill_null("(blank)")
        for name in quantities.columns[:at]
        if name != "scenario"
    ]
    grouped = quantities.group_by(
        pl.concat_str(keys or [pl.lit("All")], separator=", ").alias("_group"), period
    )
    ticks = alt.Axis(grid=False, format="d", tickMinStep=1)
    x, panels = alt.X(f"{period}:Q", title=f"Projection {period}", axis=ticks), []
    for name in quantities.columns[at + 1 :][:MOST_PANELS]:
        value = pl.col(name)
        rows = grouped.agg(low=value.quantile(0.05), median=value.median(), high=value.quantile(0.95))
        # A group is drawn only until its last amount, so one that never has the quantity is left out.
        last = pl.col(period).filter((pl.col("low") != 0) | (pl.col("high") != 0)).max().over("_group")
        rows = rows.filter(pl.col(period) <= last)
        if rows["_group"].n_unique() > MOST_LINES:
            raise InputError(f"A chart shows up to {MOST_LINES} groups; filter the frame to fewer.")
        axis = alt.Axis(tickCount=4) if name.startswith("average_") else _money()
        drawn = _chart(rows.sort("_group", period)).encode(
            x, alt.Color("_group:N", title=None, legend=alt.Legend(symbolOpacity=1))
        )
        band = drawn.mark_area(opacity=0.15).encode(alt.Y("low:Q", title=None, axis=axis), alt.Y2("high:Q"))
        line = drawn.mark_line(strokeWidth=1.6).encode(y="median:Q")
        panels.append((band + line).properties(title=name.replace("_", " ").capitalize()))
    return _side_by_side(panels)


def tornado(sensitivities: pl.DataFrame) -> alt.TopLevelMixin:
    """Return a bar for each shock's change in the general account, with the widest first."""
    changes = sensitivities.select(name="shock", start=0.0, end="general_account_change", is_total=False)
    widest_first = changes.sort(pl.col("end").abs(), descending=True, maintain_order=True)
    return _bars(widest_first, "Change in the reserve held in the general account")


def greeks_chart(greeks: pl.DataFrame) -> alt.TopLevelMixin:
    """Return a bar for the general account's part of each derivative, in the order of the rows.

    Args:
        greeks: The frame that `seriatim.greeks` returns, or some of its rows.

    Examples:
        >>> seriatim.greeks_chart(seriatim.greeks("seriatim-demo/run", "spread")).save("greeks.json")
    """
    labels = [name for name in greeks.columns[: greeks.columns.index("derivative")] if name != "rows"]
    name = pl.concat_str(pl.col(labels).cast(pl.String).fill_null("(blank)"), separator=", ")
    bars = greeks.select(name=name, start=0.0, end="general_account", is_total=False)
    return _bars(bars, "Derivative of the CTE held in the general account")


def waterfall(walk: pl.DataFrame) -> alt.TopLevelMixin:
    """Return a bar for each step of a walk. The reserves have none, as they would dwarf the steps."""
    steps = walk[1:-1].select(name="step", end=pl.col("amount").cum_sum())
    steps = steps.with_columns(start=pl.col("end").shift(fill_value=0), is_total=False)
    whole = steps.tail(1).with_columns(name=pl.lit("whole change"), start=0.0, is_total=True)
    return _bars(steps.vstack(whole), "Change since the prior reserve")


def fit_chart(by_scenario: pl.DataFrame) -> alt.TopLevelMixin:
    """Return each segment's error on each scenario, against the whole block's present value of outgo."""
    cases, panels = ["As given", "After equities fall"], []
    named = by_scenario.with_columns(case=pl.Series(cases).gather(by_scenario["equities_fall"].cast(pl.Int8)))
    for rows in named.partition_by("segment")[:MOST_PANELS]:
        x = alt.X("block:Q", title="Outgo of the block", axis=_money(grid=False), scale=alt.Scale(zero=False))
        colour = alt.Color("case:N", title=None, scale=alt.Scale(domain=cases, range=[BLUE, ORANGE]))
        dots = (
            _chart(rows)
            .mark_circle(size=36)
            .encode(x, alt.Y("error:Q", title="Error", axis=_money()), colour)
        )
        zero = _chart(pl.DataFrame({"error": 0})).mark_rule(color=INK).encode(y="error:Q")
        panels.append((dots + zero).properties(title=_wrapped(rows["segment"][0])))
    return _side_by_side(panels)


def forecast_chart(by_year: pl.DataFrame) -> alt.TopLevelMixin:
    """Return bars by year of the reserve, the part of it in the general account, and the profit."""
    x, panels = alt.X("year:O", title="Year", axis=alt.Axis(labelAngle=0)), []
    for name in ("reserve", "general_account_reserve", "profit"):
        colour = pl.when(pl.col(name) < 0).then(pl.lit(ORANGE)).otherwise(pl.lit(BLUE))
        bars = _chart(by_year.select("year", name, colour=colour)).mark_bar()
        bars = bars.encode(
            x, alt.Y(f"{name}:Q", title=None, axis=_money()), alt.Color("colour:N", scale=None)
        )
        panels.append(bars.properties(title=name.replace("_", " ").capitalize()))
    return _side_by_side(panels)


def intervals(martingale_test: pl.DataFrame) -> alt.TopLevelMixin:
    """Return a panel for each asset, with its ratio by year in a band that should hold the line at 1."""
    x = alt.X("year:Q", title="Projection year", axis=alt.Axis(grid=False, tickMinStep=1, format="d"))
    y = alt.Y("ratio:Q", title="Deflated value over price", scale=alt.Scale(zero=False))
    one, panels = _chart(pl.DataFrame({"ratio": 1.0})).mark_rule(color=INK, strokeDash=[4, 3]).encode(y), []
    for (asset,), rows in martingale_test.group_by("asset", maintain_order=True):
        band = _chart(rows.with_columns(ratio="low")).mark_area(color=PALE, opacity=0.6)
        line = _chart(rows).mark_line(color=BLUE if rows["passed"].all() else ORANGE, point=len(rows) < 3)
        panel = band.encode(x, y, alt.Y2("high:Q")) + line.encode(x, y) + one
        panels.append(panel.properties(title=_wrapped(asset)))
    return _side_by_side(panels[:MOST_PANELS])


def _bars(bars: pl.DataFrame, title: str) -> alt.TopLevelMixin:
    changes = bars["end"] - bars["start"]
    colour = pl.when("is_total").then(pl.lit(INK)).when(changes > 0).then(pl.lit(ORANGE))
    bars = bars.with_columns(
        colour=colour.otherwise(pl.lit(BLUE)),
        right=pl.max_horizontal("start", "end"),
        label=pl.Series([f"{amount:+,.0f}" if round(amount) else "0" for amount in changes]),
    )
    lines = [_wrapped(name, 36) for name in bars["name"]]
    bars = bars.with_columns(row=pl.int_range(pl.len()), lines=pl.Series(lines))
    rows = _chart(bars).encode(alt.Y("row:O", axis=None))
    above = alt.ExprRef(f"{-LINE_HEIGHT / 2} * (length(datum.lines) - 1)")
    names = rows.mark_text(align="right", x=-10, dy=above, color=GREY, fontSize=12, lineHeight=LINE_HEIGHT)
    drawn = rows.mark_bar(size=18).encode(
        alt.X("start:Q", title=title, axis=_money()), alt.X2("end:Q"), alt.Color("colour:N", scale=None)
    )
    labels = rows.mark_text(align="left", dx=5, color=INK).encode(x="right:Q", text="label:N")
    zero = _chart(pl.DataFrame({"start": 0})).mark_rule(color=PALE).encode(x="start:Q")
    height = LINE_HEIGHT * (1 + max(map(len, lines), default=1)) * len(bars)
    chart = zero + drawn + labels + names.encode(text="lines:N")
    return _styled(chart.properties(width=WIDTH - 300, height=height), left=SLACK)


def _largest(run: Run) -> list[str]:
    modelled = [name for name, each in run.segments.items() if each.facts.is_modelled] or run.segments
    ranked = sorted(modelled, key=lambda name: -abs(run.segments[name].stochastic_reserve))
    return sorted(ranked[:MOST_PANELS])


def _chart(rows: pl.DataFrame) -> Any:
    return alt.Chart({"values": rows.to_dicts()})


def _wrapped(text: str, width: int = 30) -> list[str]:
    """Return a label's lines. Vega would cut a long one short, or let it run into the next panel."""
    return textwrap.wrap(text, width) or [""]


def _money(**settings: Any) -> alt.Axis:
    return alt.Axis(labelExpr=MONEY_LABEL, tickCount=4, **settings)


def _side_by_side(panels: list[Any]) -> alt.TopLevelMixin:
    columns = min(len(panels), 3)
    sized = [panel.properties(width=WIDTH // columns - 50, height=190) for panel in panels]
    return _styled(alt.concat(*sized, columns=columns, spacing=24))


def _styled(chart: Any, left: int = 5) -> alt.TopLevelMixin:
    styled: alt.TopLevelMixin = (
        chart.configure(
            font="Helvetica, Arial, sans-serif",
            padding={"left": left, "right": SLACK / 3, "top": 5, "bottom": 5},
        )
        .configure_view(stroke=None)
        .configure_axis(gridColor="#edf0f3", labelColor=GREY, titleColor=GREY, titleFontWeight="normal")
        .configure_axisY(labelFlush=True)
        .configure_title(
            anchor="start", color=INK, subtitleColor=GREY, subtitleFontSize=11, fontSize=13, frame="group"
        )
        .configure_legend(orient="bottom", labelLimit=0, labelFontSize=11, columnPadding=SLACK)
    )
    return styled
