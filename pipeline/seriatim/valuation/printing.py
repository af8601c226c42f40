"""Results as plain text, for a terminal or a notebook."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from seriatim.valuation.manifest import Manifest
from seriatim.valuation.reserving import SegmentReserve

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


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Never wrapped or cut to fit a terminal, which would hide digits."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if i else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in (header, *rows)
    ]


def _grand_total(totals: ControlTotals) -> dict[str, float]:
    return {key: sum(total[key] for total in totals.values()) for key in next(iter(totals.values()))}


def _plain(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower()
