"""The figures of a filing that a run's summary holds beside its stochastic reserve."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from seriatim.analysis.exhibit import SHARE, Exhibit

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
