"""What a run prints: its reserves as short tables, and the disclosures that go with them."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from seriatim.display import ALL, Exhibit, count_of
from seriatim.inputs.inforce.control_totals import ALWAYS_SHOWN
from seriatim.inputs.segment_rules import GUARDRAIL
from seriatim.runs.schema import Manifest
from seriatim.standards.figures import EXCLUSION_LIMIT, Figures
from seriatim_kernels.reserves.cte import cte_name
from seriatim_kernels.reserves.standards import STANDARDS

WIDTH = 110
MOST_LINES_OF_DEFAULTS = 10
"""A run prints a longer list of defaults as one line, which says where to find it."""

TotalsByPlan = Mapping[str, Mapping[str, float]]
Defaults = Mapping[str, Mapping[str, object]]
_VM20 = ("net_premium_reserve", "due_and_deferred_premium", "deterministic_reserve", "stochastic_reserve")
_PARTS = dict(zip(_VM20, ("net premium", "due and deferred", "deterministic", "stochastic"), strict=True))


def run_exhibits(manifest: Manifest, summary: Mapping[str, Any], filed: Figures) -> list[Exhibit]:
    """Return the tables of a run's summary. The first has the headline, and the last has the notes."""
    tables = _reserve_exhibits if filed.statutory_reserve is None else _statutory_exhibits
    *exhibits, last = tables(manifest, summary, filed)
    notes = [
        *_filing_notes(manifest, summary, filed),
        *asset_notes(manifest, summary),
        *_run_notes(manifest, summary),
    ]
    return [*exhibits, replace(last, notes=notes)]


def figure_names(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return the name of each key of a summary. A filed reserve has the titles of the standards in it."""
    names = {}
    for key in summary:
        having = (STANDARDS[each["standard"]] for each in summary["segments"].values() if key in each)
        titles = sorted({facts.title for facts in having if facts.filed_figure == key and facts.is_modelled})
        names[key] = f"{' and '.join(titles)} {key.replace('_', ' ')}".strip()
    return names


def disclosures(
    totals: TotalsByPlan, cut_short: TotalsByPlan, defaults: Defaults, unread: Sequence[str]
) -> Iterator[str]:
    if defaults:
        yield "Defaults used:"
        yield from _default_lines(defaults)
    if unread:
        yield f"Columns that the model did not read: {', '.join(unread)}"
    if cut_short:
        cut, whole = _grand_total(cut_short), _grand_total(totals)
        keys = [key for key in whole if key != "rows" and whole[key]]
        shares = ", ".join(f"{cut[key] / whole[key]:.1%} of {key.replace('_', ' ')}" for key in keys)
        yield (
            f"{cut['rows']:,.0f} rows have cover past projection_years ({shares} on the valuation date). "
            "Their survivors mature when the projection ends, and nothing later is valued."
        )


def control_exhibit(title: str, by_plan: pl.DataFrame, left_out: Mapping[str, float]) -> Exhibit:
    """Return the control totals of each plan, of all of them, and of the rows that `where` left out."""
    valued = by_plan.drop("plan").sum().row(0, named=True)
    sums: dict[str, Mapping[str, float]] = {"total": valued}
    if left_out:
        sums |= {"left out": left_out, "in the files": {key: valued[key] + left_out[key] for key in valued}}
    rows = [*by_plan.to_dicts(), *({"plan": name, **each} for name, each in sums.items())]
    shown = [key for key in by_plan.columns if key in ALWAYS_SHOWN or any(row[key] for row in rows)]
    return Exhibit(title, pl.DataFrame(rows)[shown], formats=dict.fromkeys(by_plan.columns[2:], ",.2f"))


def _exhibit(rows: Sequence[Mapping[str, Any]], title: str = "") -> Exhibit:
    """Return rows as a table to the cent, without any column that is empty."""
    frame = pl.DataFrame(rows, infer_schema_length=None).select(~pl.selectors.by_dtype(pl.Null))
    return Exhibit(title, frame, formats=dict.fromkeys(frame.columns, ",.2f"))


def _reserve_exhibits(manifest: Manifest, summary: Mapping[str, Any], filed: Figures) -> Iterator[Exhibit]:
    """Yield the stochastic reserve, and then any filed figures."""
    segments, facts = summary["segments"], next(iter(manifest.segments.values())).facts
    assets = [] if facts.uses_deflators else ["starting_assets"]
    rows = [
        {"segment": name, "standard": each["standard"], cte_name(facts.level): each["stochastic_reserve"]}
        | {key: each[key] for key in (*_error(manifest), *assets, "separate_account")}
        for name, each in segments.items()
        if manifest.segments[name].facts.is_modelled
    ]
    valuation_date, reserve = manifest.settings["valuation_date"], summary["stochastic_reserve"]
    yield _exhibit(rows, f"{facts.figure_name.capitalize()} at {valuation_date}: {reserve:,.2f}")
    if summary.get("gross") or filed.totals():
        totals, names = {"stochastic_reserve": reserve} | filed.totals(), figure_names(summary)
        yield _exhibit([{"total": names[key]} | _by_basis(key, summary) for key in totals])
    vm20_only = {"net_premium_reserve", "deterministic_reserve"}
    vm20 = {
        name: figures
        for name, figures in segments.items()
        if figures.keys() & vm20_only and not manifest.segments[name].annuity_category
    }
    for heading, group in {"segment": vm20, "category": filed.categories}.items():
        if group:
            yield _exhibit([{heading: name} | _vm20_row(each) for name, each in group.items()])


def _statutory_exhibits(manifest: Manifest, summary: Mapping[str, Any], _: Figures) -> Iterator[Exhibit]:
    """Yield the statutory reserve, and then the parts from which the modelled segments' follow."""
    valuation_date = manifest.settings["valuation_date"]
    segments = dict(sorted(summary["segments"].items(), key=lambda item: item[1]["standard"]))
    rows = [
        {"segment": name, "standard": each.get("standard", ""), "governing": each.get("governing", "")}
        | _by_basis("statutory_reserve", each, credit="ceded")
        for name, each in (segments | {ALL: summary}).items()
    ]
    yield _exhibit(rows, f"Statutory reserve at {valuation_date}: {summary['statutory_reserve']:,.2f}")
    parts = [
        {"segment": name, "category": segment.reserving_category or segment.annuity_category}
        | {heading: each.get(key) for key, heading in _PARTS.items()}
        | {key: each[key] for key in _error(manifest)}
        for name, each in segments.items()
        if (segment := manifest.segments[name]).facts.is_modelled
    ]
    if parts:
        title = f"Stochastic reserve at {valuation_date}: {summary['stochastic_reserve']:,.2f}"
        yield replace(_exhibit(parts, title), formats={})  # Cents would make it too wide.


def _error(manifest: Manifest) -> list[str]:
    # With three scenarios or fewer, the tail is one scenario, which has no standard error.
    return ["standard_error"] if manifest.scenarios > 3 else []


def _by_basis(key: str, figures: Mapping[str, Any], credit: str = "reinsurance_credit") -> dict[str, Any]:
    if "gross" not in figures:
        return {"amount": figures[key]}
    net, gross = figures[key], figures["gross"].get(key)
    return {"gross": gross, credit: None if gross is None else gross - net, "net": net}


def _vm20_row(figures: Mapping[str, float]) -> dict[str, float | None]:
    return {key.removesuffix("_reserve"): figures.get(key) for key in (*_VM20, "minimum_reserve")}


def _filing_notes(manifest: Manifest, summary: Mapping[str, Any], filed: Figures) -> Iterator[str]:
    is_statutory = filed.statutory_reserve is not None
    if "gross" in summary and filed.totals().keys() - summary["gross"].keys():
        yield "For a gross figure that is blank, give the gross_ form of each amount given."
    for name, figures in filed.segments.items():
        segment, tests = manifest.segments[name], {}
        # A statutory run has more to say, so it shows only the tests that it takes.
        is_shown = not segment.annuity_category and (segment.stochastic_exclusion or not is_statutory)
        if figures.shifted_reserves or (figures.adjusted_reserves and is_shown):
            tests["exclusion"] = figures.exclusion_ratio
        if segment.single_scenario == "ratio_test":
            tests["single scenario"] = figures.single_scenario_ratio
        for kind, ratio in tests.items():
            shown = "undefined" if ratio is None else f"{ratio:.2%}"
            outcome = "passes" if figures.passes(ratio) else "fails"
            test = f"the test of under {100 * (figures.exclusion_limit or EXCLUSION_LIMIT):g}%"
            yield f"The {kind} ratio of {name} is {shown}, which {outcome} {test}."
        if figures.future_net_premiums is not None:
            sums = f"{figures.future_net_premiums:,.0f} against gross of {figures.future_gross_premiums:,.0f}"
            outcome = "passes" if figures.passes_net_premium_test else "fails"
            yield f"Segment {name} {outcome} the deterministic exclusion test, with net premiums of {sums}."
        if figures.yrt_credit:
            credit = f"a credit of {figures.yrt_credit:,.2f}"
            yield f"The minimum reserve of {name} takes {credit} in place of projecting non-guaranteed YRT."
        reserve = str(segment.facts.filed_figure).replace("_", " ")
        if figures.excluded:
            excluded = " and the ".join(figures.excluded)
            yield f"The {reserve} of {name} leaves out the {excluded} reserve."
        elif segment.stochastic_exclusion:
            yield f"Segment {name} is not excluded, so its {reserve} takes in the stochastic reserve."
        if parts := summary["segments"][name].get("hedging"):
            yield (
                f"The stochastic reserve of {name} blends {parts['best_efforts']:,.2f} (best efforts) and "
                f"{parts['adjusted']:,.2f} (adjusted), at E = {100 * parts['error_factor']:g}%."
            )
        if is_statutory and (added := figures.additional_standard_projection_amount) is not None:
            yield f"The standard projection adds {added:,.2f} to the reserve of {name}."
        if "cte98" in summary["segments"][name]:
            yield f"The CTE98 of {name} is {summary['segments'][name]['cte98']:,.2f}."
    allowances = {name: each.month_in_progress for name, each in filed.segments.items()}
    if listed := "; ".join(f"{name} {amount:,.2f}" for name, amount in allowances.items() if amount):
        yield f"Filed reserves add the policy month in progress to each CTE70: {listed}."
    if capital := summary.get("capital"):
        yield (
            f"C-3 capital is {capital['c3']:,.2f}, or {capital['c3_before_tax']:,.2f} before tax. "
            "UNVERIFIED: check its formula against this year's instructions for LR027."
        )
    if filed.net_premium_reserve is not None and filed.minimum_reserve is None:
        yield "The net premium reserve covers only the plans that have npr."
    if summary.get("pro_forma"):
        yield "PRO FORMA: new_business admits policies that are not yet issued. A filing leaves them out."
    if "inforce" in manifest.illustrative:
        yield "ILLUSTRATIVE: the in-force is compressed to model points. A filing values every policy."
    if sets := [key for key in manifest.illustrative if key != "inforce"]:
        kinds = ("stochastic" if key == "scenarios" else "deterministic" for key in sets)
        yield f"ILLUSTRATIVE: the {' and '.join(kinds)} scenarios are not the NAIC's, which a filing needs."


def asset_notes(manifest: Manifest, summary: Mapping[str, Any]) -> Iterator[str]:
    for name, segment in manifest.segments.items():
        figures = summary["segments"][name]
        for reserve, key in {"stochastic": "strategy", "deterministic": "deterministic_strategy"}.items():
            if key in figures:
                yield f"The {figures[key]} investment strategy governs the {reserve} reserve of {name}."
        if (alone := figures.get("stand_alone_reserve")) is not None:
            yield f"Segment {name} is netted in {segment.netting_group}. Its own CTE70 is {alone:,.2f}."
    if untested := summary.get("untested", {}).get(GUARDRAIL):
        names = ", ".join(untested) if len(untested) <= 3 else f"{len(untested)} segments"
        yield f"UNTESTED: the reinvestment guardrail needs [naic_tables], and may add to {names}."


def _run_notes(manifest: Manifest, summary: Mapping[str, Any]) -> Iterator[str]:
    defaults, chunks = manifest.defaults_used, summary["chunks"]
    if len(list(_default_lines(defaults))) > MOST_LINES_OF_DEFAULTS:
        count, defaults = sum(map(len, defaults.values())), {}
        yield f"The run used {count:,} defaults, which summary.json, the report and `seriatim check` list."
    yield from disclosures(manifest.control_totals, manifest.cut_short, defaults, manifest.unread_columns)
    yield from manifest.notes
    device = " on a GPU" if manifest.device == "cuda" else ""
    yield (
        f"{manifest.policies:,} rows, {manifest.scenarios:,} scenarios, {manifest.cells:,} cells{device}; "
        f"{count_of(chunks['computed'], 'chunk')} computed, {chunks['reused']:,} reused"
    )
    yield f"Digest {summary['digest']}"


def _default_lines(defaults: Defaults) -> Iterator[str]:
    """Yield each default once, after the names of all the plans or segments that used it."""
    users: dict[str, list[str]] = {}
    for user, used in defaults.items():
        for key, value in used.items():
            shown = f"{value:g}" if isinstance(value, float) else str(value).lower()
            users.setdefault(f"{key}\0=\0{shown}", []).append(user)  # No line is broken at these \0s.
    shared: dict[str, list[str]] = {}
    for default, names in users.items():
        shared.setdefault(", ".join(names), []).append(default)
    for group, used_by_all in shared.items():
        text = f"{group}: {', '.join(used_by_all)}"
        for line in textwrap.wrap(text, WIDTH, initial_indent="  ", subsequent_indent="      "):
            yield line.replace("\0", " ")


def _grand_total(totals: TotalsByPlan) -> dict[str, float]:
    return {key: sum(total[key] for total in totals.values()) for key in next(iter(totals.values()))}
