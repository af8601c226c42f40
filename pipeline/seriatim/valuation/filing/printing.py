"""The figures of a filing as plain text."""

from collections.abc import Iterator, Mapping

from seriatim.valuation.filing.figures import EXCLUSION_LIMIT, Figures, SegmentFigures
from seriatim.valuation.manifest import Manifest
from seriatim.valuation.printing import table

TITLES = {
    "stochastic_reserve": "stochastic reserve",
    "net_premium_reserve": "net premium reserve",
    "deterministic_reserve": "deterministic reserve",
    "minimum_reserve": "VM-20 minimum reserve",
    "aggregate_reserve": "VM-21 aggregate reserve",
}
COLUMNS = {
    "net_premium_reserve": "net premium",
    "due_and_deferred_premium": "deferred premium",
    "deterministic_reserve": "deterministic",
    "stochastic_reserve": "stochastic",
    "minimum_reserve": "minimum",
}


def filing_lines(
    manifest: Manifest, filed: Figures, gross: Figures | None, cte98: Mapping[str, float]
) -> Iterator[str]:
    if gross or filed.totals():
        yield from ("", *_totals(filed, gross))
    if modelled := {name: each for name, each in filed.segments.items() if _is_vm20(each)}:
        yield from ("", *_by_segment(modelled))
    if filed.categories:
        rows = [
            [name, *(f"{x:,.2f}" for x in amounts.values())] for name, amounts in filed.categories.items()
        ]
        yield from ("", *table(["category", "net premium", "deferred premium", "minimum"], rows))
    if remarks := list(_remarks(manifest, filed, cte98)):
        yield from ("", *remarks)


def _totals(filed: Figures, gross: Figures | None) -> list[str]:
    net = {key: amount for key, amount in filed.summary().items() if key in TITLES}
    if gross is None:
        return table(["total", "amount"], [[TITLES[key], f"{amount:,.2f}"] for key, amount in net.items()])
    before, rows = gross.summary(), []
    for key, amount in net.items():
        ceded = [f"{before[key]:,.2f}", f"{before[key] - amount:,.2f}"] if key in before else ["n/a"] * 2
        rows.append([TITLES[key], *ceded, f"{amount:,.2f}"])
    lacking = ["For a figure that is n/a, give the gross_ form of each amount given."] * bool(
        net.keys() - before
    )
    return [*table(["total", "gross", "reinsurance credit", "net"], rows), *lacking]


def _is_vm20(figures: SegmentFigures) -> bool:
    return figures.net_premium_reserve is not None or figures.deterministic_reserve is not None


def _by_segment(segments: Mapping[str, SegmentFigures]) -> list[str]:
    summaries = {name: figures.summary() for name, figures in segments.items()}
    keys = [key for key in COLUMNS if any(key in summary for summary in summaries.values())]
    rows = [
        [name, *(f"{summary[key]:,.2f}" if key in summary else "n/a" for key in keys)]
        for name, summary in summaries.items()
    ]
    return table(["segment", *(COLUMNS[key] for key in keys)], rows)


def _remarks(manifest: Manifest, filed: Figures, cte98: Mapping[str, float]) -> Iterator[str]:
    for name, figures in filed.segments.items():
        if figures.adjusted_reserves:
            ratio = "undefined" if figures.exclusion_ratio is None else f"{figures.exclusion_ratio:.2%}"
            outcome = "passes" if figures.passes_ratio_test else "fails"
            yield f"{name}: exclusion ratio {ratio}, which {outcome} the test of under {EXCLUSION_LIMIT:.0%}."
        if figures.excluded:
            yield f"{name}: its minimum reserve leaves out the {' and the '.join(figures.excluded)} reserve."
        elif manifest.segments[name].stochastic_exclusion:
            yield f"{name}: is not excluded, so its minimum reserve takes in the stochastic reserve."
        if name in cte98:
            yield f"{name}: CTE98 {cte98[name]:,.2f}."
    if filed.net_premium_reserve is not None and filed.minimum_reserve is None:
        yield "The net premium reserve covers only the plans that have npr."
    if manifest.settings["new_business"] and filed.totals().keys() & {"minimum_reserve", "aggregate_reserve"}:
        yield "PRO FORMA: new_business admits policies that are not yet issued. A filing leaves them out."
    if generated := manifest.generated:
        kinds = " and ".join("stochastic" if key == "scenarios" else "deterministic" for key in generated)
        yield f"ILLUSTRATIVE: the {kinds} scenarios are not the NAIC's, which a filing needs."
