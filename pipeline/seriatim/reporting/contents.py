"""What the report says, section by section."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import polars as pl

from seriatim.analysis.charts import MOST_PANELS, cashflow_chart, distribution_chart
from seriatim.analysis.results import cte_table, tail_scenarios
from seriatim.analysis.runs import cash_value
from seriatim.analysis.walk import Walk
from seriatim.display import ALL, SHARE, Exhibit
from seriatim.runs.run import Run
from seriatim.runs.text import disclosures

HEADLINES = {"minimum_reserve": "VM-20 minimum reserve", "aggregate_reserve": "VM-21 aggregate reserve"}

_SHOWN_ELSEWHERE = {"stochastic_reserve", "standard_error", "starting_assets", "separate_account", "cte98"}


def filed_exhibits(summary: Mapping[str, Any]) -> Iterator[Exhibit]:
    net, gross, segments = _amounts(summary), summary.get("gross"), summary["segments"]
    if gross or len(net) > 1:
        names = [HEADLINES.get(key, key.replace("_", " ")) for key in net]
        table = pl.DataFrame({"figure": names, "amount": list(net.values())})
        if gross:
            before = pl.Series([gross.get(key) for key in net], dtype=pl.Float64)
            table = table.select(
                "figure", gross=before, reinsurance_credit=before - table["amount"], net="amount"
            )
        notes = ["Each is over the segments that have that figure."]
        if gross and net.keys() - gross.keys():
            notes.append("For a gross figure that is blank, give the gross_ form of each amount given.")
        yield Exhibit("Totals", table, notes)

    parts = {
        name: {key: amount for key, amount in _amounts(figures).items() if key not in _SHOWN_ELSEWHERE}
        for name, figures in segments.items()
    }
    rows = [{"segment": name, **amounts} for name, amounts in parts.items() if any(amounts.values())]
    if rows:
        table = pl.DataFrame(rows, infer_schema_length=None)
        notes = [
            f"The minimum reserve of {name} leaves out the {' and the '.join(figures['excluded'])} reserve."
            for name, figures in segments.items()
            if figures.get("excluded")
        ]
        table = table if table["pimr"].abs().sum() else table.drop("pimr")
        yield Exhibit("Other figures by segment", table, notes, {"exclusion_ratio": SHARE})
    if categories := summary.get("categories"):
        rows = [{"category": name, **amounts} for name, amounts in categories.items()]
        yield Exhibit("By reserving category", pl.DataFrame(rows))


def _amounts(figures: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in figures.items() if isinstance(value, float)}


WORST_SHOWN = 5


@dataclass(frozen=True)
class Section:
    title: str
    exhibits: list[Exhibit] = field(default_factory=list)
    chart: Any = None
    notes: list[str] = field(default_factory=list)
    folded: list[Exhibit] = field(default_factory=list)
    """Shown on a click."""


def reserve_section(run: Run) -> Section:
    table = pl.DataFrame(
        {
            "segment": name,
            "standard": segment.standard,
            "stochastic_reserve": segment.stochastic_reserve,
            "cash_value": cash_value(run, name),
            "separate_account": segment.separate_account,
            "starting_assets": segment.starting_assets,
        }
        for name, segment in run.segments.items()
    )
    return Section("Reserve", [Exhibit("By segment", _with_total(table)), *filed_exhibits(run.summary())])


def distribution_section(run: Run) -> Section:
    worst = tail_scenarios(run).filter(pl.col("rank") <= WORST_SHOWN).drop("weight", "at_cash_value")
    return Section(
        "Distribution",
        [replace(cte_table(run), title="CTE by level")],
        distribution_chart(run),
        [f"Charts show the {MOST_PANELS} largest segments."] if len(run.segments) > MOST_PANELS else [],
        [Exhibit("Worst scenarios", worst, formats={"scenario": "d"})],
    )


def cashflow_section(run: Run) -> Section:
    return Section("Cash flows", chart=cashflow_chart(run), notes=["What the general account receives."])


def walk_section(walk: Walk) -> Section:
    by_segment = walk.by_segment.pivot("segment", index="step", values="amount", column_naming="combine")
    exhibits: list[Exhibit] = [replace(walk, title="Steps")]
    folded = [Exhibit("Steps by segment", by_segment)] if by_segment.width > 2 else []
    return Section("Walk", exhibits, walk.chart(), [f"{walk.title}."], folded)


def control_section(run: Run) -> Section:
    manifest = run.manifest
    totals = pl.DataFrame([{"plan": plan, **total} for plan, total in manifest.control_totals.items()])
    lines = disclosures(manifest.control_totals, manifest.cut_short, {}, manifest.unread_columns)
    formats = dict.fromkeys(totals.columns[2:], ",.2f")
    return Section(
        "Control totals", [Exhibit("By plan", _with_total(totals), [*lines, *manifest.notes], formats)]
    )


def audit_section(run: Run, prior: Run | None) -> Section:
    manifest = run.manifest
    record = {
        "digest": run.digest,
        "prior run's digest": prior and prior.digest,
        "identity of the inputs": manifest.identity,
        "folder": None if run.record.folder.is_temporary else str(run.record.folder),
        "cells": f"{manifest.cells:,}",
        "chunks": f"{len(manifest.chunks):,}",
    }
    inputs = pl.DataFrame(manifest.inputs, dict.fromkeys(["role", "location", "sha256"], pl.String))
    products = pl.DataFrame(
        [{"product": name, "sha256": p["sha256"]} for name, p in manifest.products.items()]
    )
    segments = {name: asdict(segment) for name, segment in manifest.segments.items()}
    return Section(
        "Audit record",
        [_listed("Run", record)],
        folded=[
            Exhibit("Inputs", inputs),
            Exhibit("Products", products),
            _listed("Settings", manifest.settings | {"segments": segments}),
            _listed("Defaults used", manifest.defaults_used),
            _listed("Versions", manifest.environment),
        ],
    )


def _with_total(table: pl.DataFrame) -> pl.DataFrame:
    if len(table) == 1:
        return table
    total = table.select(pl.lit(ALL).alias(table.columns[0]), pl.selectors.numeric().sum())
    return pl.concat([table, total], how="diagonal")


def _listed(title: str, values: Mapping[str, Any]) -> Exhibit:
    rows = [
        (".".join(path), value if isinstance(value, str) else json.dumps(value, default=str))
        for path, value in _leaves(values)
        if value is not None and not path[-1].startswith("portfolio_")  # by month, and hashed as an input
    ]
    return Exhibit(title, pl.DataFrame(rows, {"item": pl.String, "value": pl.String}, orient="row"))


def _leaves(values: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value
