"""The figures of a filing as plain text."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from seriatim.display import table
from seriatim.runs.schema import Manifest
from seriatim.standards.figures import EXCLUSION_LIMIT, Figures, SegmentFigures
from seriatim.standards.reserves import SegmentReserve

WIDTH = 110


ControlTotals = Mapping[str, Mapping[str, float]]


def run_text(
    manifest: Manifest,
    segments: Mapping[str, SegmentReserve],
    reserve: float,
    digest: str,
    chunks: Mapping[str, int],
    filing: Iterable[str],
) -> str:
    rows = [
        [
            name,
            segment.standard,
            f"{segment.stochastic_reserve:,.2f}",
            f"{segment.standard_error:,.2f}" if manifest.scenarios > 3 else "n/a",
            f"{segment.starting_assets:,.2f}",
            f"{segment.separate_account:,.2f}",
        ]
        for name, segment in segments.items()
    ]
    header = ["segment", "standard", "CTE70", "standard error", "starting assets", "separate account"]
    lines = [
        f"Stochastic reserve at {manifest.settings['valuation_date']}: {reserve:,.2f}",
        "",
        *table(header, rows),
        *filing,
        "",
        f"{manifest.policies:,} rows, {manifest.scenarios:,} scenarios, {manifest.cells:,} cells; "
        f"{chunks['computed']:,} chunks computed, {chunks['reused']:,} reused",
        f"Digest {digest}",
        *disclosures(
            manifest.control_totals, manifest.cut_short, manifest.defaults_used, manifest.unread_columns
        ),
        *manifest.notes,
    ]
    return "\n".join(lines)


def disclosures(
    totals: ControlTotals,
    cut_short: ControlTotals,
    defaults: Mapping[str, Mapping[str, object]],
    unread: Sequence[str],
) -> Iterator[str]:
    if defaults:
        yield "Defaults used:"
        yield from _by_those_who_share_them(defaults)
    if unread:
        yield f"Columns that the model did not read: {', '.join(unread)}"
    if cut_short:
        left, whole = _grand_total(cut_short), _grand_total(totals)
        shares = [
            f"{left[key] / whole[key]:.1%} of {key.replace('_', ' ')}"
            for key in whole
            if key != "rows" and whole[key]
        ]
        yield (
            f"{left['rows']:,.0f} rows have cover past projection_years ({', '.join(shares)} on "
            "the valuation date). "
            "Their survivors mature when the projection ends, and nothing later is valued."
        )


def _by_those_who_share_them(defaults: Mapping[str, Mapping[str, object]]) -> Iterator[str]:
    users: dict[str, list[str]] = {}
    for where, used in defaults.items():
        for key, value in used.items():
            users.setdefault(f"{key}\0=\0{_plain(value)}", []).append(
                where
            )  # so that lines break between keys
    shared: dict[str, list[str]] = {}
    for default, places in users.items():
        shared.setdefault(", ".join(places), []).append(default)
    for names, items in shared.items():
        lines = textwrap.wrap(
            f"{names}: {', '.join(items)}", WIDTH, initial_indent="  ", subsequent_indent="      "
        )
        yield from (line.replace("\0", " ") for line in lines)


def control_table(totals: ControlTotals, left_out: Mapping[str, float]) -> list[str]:
    lines = [*totals.items(), ("total", valued := _grand_total(totals))]
    if left_out:
        lines += [
            ("left out", left_out),
            ("in the files", {key: valued[key] + left_out[key] for key in valued}),
        ]
    rows = [
        [
            plan,
            f"{total['rows']:,.0f}",
            *(f"{total[key]:,.2f}" for key in ("policies", "face_amount", "account_value")),
        ]
        for plan, total in lines
    ]
    return table(["plan", "rows", "policies", "face amount", "account value"], rows)


def collar_warning(name: str, segment: SegmentReserve) -> str:
    assets = segment.assets
    return (
        f"Segment {name}: starting assets of {assets:,.0f}, with the separate account, are "
        f"{assets / segment.stochastic_reserve:.1%} of its reserve, outside VM-20's collar of 98% to 102%. "
        "That can inflate the reserve. Leave starting_assets out to have them solved for."
    )


def _grand_total(totals: ControlTotals) -> dict[str, float]:
    return {key: sum(total[key] for total in totals.values()) for key in next(iter(totals.values()))}


def _plain(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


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
    if generated := manifest.illustrative:
        kinds = " and ".join("stochastic" if key == "scenarios" else "deterministic" for key in generated)
        yield f"ILLUSTRATIVE: the {kinds} scenarios are not the NAIC's, which a filing needs."
