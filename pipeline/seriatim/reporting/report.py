"""The report: its sections, and the page and workbook that show them."""

import base64
import io
import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

import polars as pl

from seriatim.analysis import results
from seriatim.analysis.charts import MOST_PANELS, cashflow_chart, distribution_chart
from seriatim.analysis.checks import Checks, compare, run_checks
from seriatim.analysis.contributions import find_contributions
from seriatim.analysis.cte import cte_table, tail_scenarios
from seriatim.analysis.grouping import Grouping
from seriatim.analysis.margins import find_margins
from seriatim.analysis.results import AnyRun, InforceMissing, as_run, valuation_date, with_total
from seriatim.analysis.revaluation import are_statutory, headline_figures, headline_name
from seriatim.analysis.sensitivities import Sensitivities
from seriatim.analysis.walk import Walk, find_walk
from seriatim.display import SHARE, Exhibit, leaves, needs_report_extra
from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.tables import Source
from seriatim.io.writing import MARK, Output, Signature, is_marked
from seriatim.runs.run import Run
from seriatim.runs.text import asset_notes, disclosures, figure_names
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import FILED
from seriatim_kernels.ir.measures import NET_CASHFLOW
from seriatim_kernels.reserves.cte import cte_name

with needs_report_extra():
    import jinja2
    import vl_convert
    import xlsxwriter

MOST_GROUPS, WORST_SHOWN, WIDEST_COLUMN = 1_000, 5, 70
EXCEL_FORMATS = {",.0f": "#,##0", ",.2f": "#,##0.00", ".2%": "0.00%"}
_SHOWN_ELSEWHERE = {"stochastic_reserve", "standard_error", "starting_assets", "separate_account", "cte98"}
_SHOWN_ELSEWHERE |= {"statutory_reserve", "formula_reserve"}
_RATIOS = ("exclusion_ratio", "single_scenario_ratio", "exclusion_limit")


@dataclass(frozen=True)
class Section:
    """A section of the page, which is also a sheet of the workbook."""

    title: str
    exhibits: list[Exhibit] = field(default_factory=list)
    chart: Any = None
    notes: list[str] = field(default_factory=list)
    folded: list[Exhibit] = field(default_factory=list)  # The page shows these only on a click.


def report(
    run: AnyRun,
    out: storage.Location,
    *,
    prior: AnyRun | None = None,
    workbook: storage.Location | None = None,
    by: Grouping | Sequence[Grouping] | None = None,
    sensitivities: Sensitivities | None = None,
    margins: bool = True,
    max_rise: float | None = None,
    max_fall: float | None = None,
    max_psi: float | None = None,
    max_reserve_psi: float | None = None,
    exits: Source | None = None,
    inforce: storage.Location | None = None,
    prior_inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Checks:
    """Write a run's report as one HTML file, and return the checks that it shows.

    The limits, from `max_rise` to `max_reserve_psi`, are those of `seriatim.compare`. The cluster's options,
    from `workers` to `device`, are those of `seriatim.value`.

    Args:
        run: A run, or its folder.
        out: The HTML file to write.
        prior: A prior run, or its folder, which adds the walk and the comparison.
        workbook: An Excel file to which the same tables are written.
        by: In-force columns, or Polars expressions of them, by which to add contributions.
        sensitivities: A result of `seriatim.sensitivities` for this run, to add with its chart.
        margins: Whether to show the effect of each margin, for which the block is projected again.
        exits: Why policies left, as for `seriatim.walk`.
        inforce: Where the run's in-force is now, if it has moved.
        prior_inforce: Where the prior run's in-force is now, if it has moved.

    Raises:
        InputError: A file may not be written, or a limit was given without a prior run.

    Examples:
        >>> seriatim.report("seriatim-demo/run", "report.html", margins=False).passed
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    run, prior = as_run(run), None if prior is None else as_run(prior)
    read = [file["location"] for each in (run, prior) if each for file in each.manifest.inputs]
    page = _output(out, "report", (".html", ".htm"), _is_report, [*read, *filter(None, [workbook])])
    book = None if workbook is None else _output(workbook, "workbook", (".xlsx",), is_marked, [*read, out])
    if sensitivities is not None and sensitivities.digest != run.digest:
        raise InputError("Those sensitivities are of another run.")
    limits = {"max_rise": max_rise, "max_fall": max_fall, "max_psi": max_psi}
    limits["max_reserve_psi"] = max_reserve_psi
    if prior is not None:
        checks = compare(run, prior, **limits, inforce=inforce, prior_inforce=prior_inforce)
    elif given := [name for name, limit in limits.items() if limit is not None]:
        raise InputError(f"{' and '.join(given)} can only be judged against a prior run; give one.")
    else:
        checks = run_checks(run)

    async def analyses() -> list[Section]:
        sections: list[Section] = []
        with _if_inforce_is_found(sections, "Margins"):
            if margins and (effects := await find_margins(executor, run, inforce)):
                sections.append(Section("Margins", [effects]))
        if by is not None:
            with _if_inforce_is_found(sections, "Contributions"):
                shares = await find_contributions(executor, run, by, run.level, inforce)
                sections.append(_contributions_section(run, shares))
        if sensitivities is not None:
            sections.append(Section("Sensitivities", [sensitivities], sensitivities.chart()))
        if prior is not None:
            with _if_inforce_is_found(sections, "Walk"):
                sections.append(
                    _walk_section(await find_walk(executor, prior, run, exits, inforce, prior_inforce))
                )
        return sections

    sections = [
        _reserve_section(run, prior),
        _distribution_section(run),
        _cashflow_section(run),
        *executor.run(analyses()),
        Section("Checks", [checks]),
        _control_section(run),
        _audit_section(run, prior),
    ]
    tables = _workbook([section for section in sections if section.exhibits or section.chart is None])
    content = _page(run, prior, checks, sections, tables)
    page.write(lambda stream: stream.write(content))
    if book:
        book.write(lambda stream: stream.write(tables))
    return checks


def _output(
    out: storage.Location, role: str, suffixes: Sequence[str], signature: Signature, inputs: list[Any]
) -> Output:
    output = Output(out, role, signature, inputs)
    if Path(storage.absolute(out)).suffix.lower() not in suffixes:
        raise InputError(f"{output} must be named like report{suffixes[0]}.")
    output.check()
    return output


def _is_report(stream: IO[bytes]) -> bool:
    """Return whether a file is one of these reports, by the security policy and title at its start."""
    head = stream.read(400)
    return b"default-src 'none'; img-src data:;" in head and b"<title>Reserve report at " in head


def _reserve_section(run: Run, prior: Run | None) -> Section:
    table = pl.DataFrame(
        {
            "segment": name,
            "standard": segment.standard,
            "stochastic_reserve" if run.level else "value": segment.stochastic_reserve,
            "cash_value": results.cash_value(run, name),
            "separate_account": segment.separate_account,
            "starting_assets": segment.starting_assets,
        }
        for name, segment in run.segments.items()
    )
    booked, summary = [_statutory_exhibit(run, prior)] if are_statutory(run) else [], run.summary()
    title = "Stochastic reserve by segment" if booked else "By segment"
    by_segment = Exhibit(title, with_total(table), list(asset_notes(run.manifest, summary)))
    return Section("Reserve", [*booked, by_segment, *_filed_exhibits(summary)])


def _statutory_exhibit(run: Run, prior: Run | None) -> Exhibit:
    then = prior.filed.segments if prior and are_statutory(prior) else {}
    rows = []
    for name, net in run.filed.segments.items():
        gross = (run.gross or run.filed).segments[name].headline
        row = {"segment": name, "standard": run.segments[name].standard, "gross": gross}
        row |= {"ceded": gross - net.headline, "net": net.headline, "governing_part": net.governing}
        rows.append(row | ({"prior_governing_part": then[name].governing} if name in then else {}))
    return Exhibit("Statutory reserve", with_total(pl.DataFrame(rows, infer_schema_length=None)))


def _filed_exhibits(summary: Mapping[str, Any]) -> Iterator[Exhibit]:
    """Yield tables of whatever figures a run's summary has beyond the stochastic reserve."""
    net, gross, segments = _amounts(summary), summary.get("gross"), summary["segments"]
    if gross or len(net) > 1:
        names = [name for key, name in figure_names(summary).items() if key in net]
        table = pl.DataFrame({"figure": names, "amount": list(net.values())})
        if gross:
            before = pl.Series([gross.get(key) for key in net], dtype=pl.Float64)
            credit = before - table["amount"]
            table = table.select("figure", gross=before, reinsurance_credit=credit, net="amount")
        notes = ["Each total is over the segments that have that figure."]
        if gross and net.keys() - gross.keys():
            notes.append("A gross figure is blank until each amount that you give also has its gross_ form.")
        yield Exhibit("Totals", table, notes)

    # One table for all the standards would be too wide for the page.
    for standard in sorted({figures["standard"] for figures in segments.values()}):
        own = {name: figures for name, figures in segments.items() if figures["standard"] == standard}
        parts = {
            name: {key: amount for key, amount in _amounts(figures).items() if key not in _SHOWN_ELSEWHERE}
            for name, figures in own.items()
        }
        if rows := [{"segment": name, **amounts} for name, amounts in parts.items() if any(amounts.values())]:
            table = pl.DataFrame(rows, infer_schema_length=None)
            notes = [
                f"The filed reserve of {name} leaves out the {' and the '.join(figures['excluded'])} reserve."
                for name, figures in own.items()
                if figures.get("excluded")
            ]
            table = table if table["pimr"].abs().sum() else table.drop("pimr")
            yield Exhibit(f"Other figures under {standard}", table, notes, dict.fromkeys(_RATIOS, SHARE))
    if categories := summary.get("categories"):
        rows = [{"category": name, **amounts} for name, amounts in categories.items()]
        yield Exhibit("By reserving category", pl.DataFrame(rows))


def _amounts(figures: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in figures.items() if isinstance(value, float)}


def _distribution_section(run: Run) -> Section:
    worst = tail_scenarios(run).filter(pl.col("rank") <= WORST_SHOWN).drop("weight", "at_cash_value")
    notes = [f"Charts show the {MOST_PANELS} largest segments."] if len(run.segments) > MOST_PANELS else []
    notes += [
        f"The scenarios of {name} are of its best-efforts run, and its CTE blends that with the adjusted run."
        for name, segment in run.segments.items()
        if len(segment.runs(run.level)) > 1
    ]
    return Section(
        "Distribution",
        [replace(cte_table(run), title="CTE by level" if run.level else "Mean")],
        distribution_chart(run),
        notes,
        [Exhibit("Worst scenarios", worst, formats={"scenario": "d"})],
    )


def _cashflow_section(run: Run) -> Section:
    notes, exhibits = ["The net cash flow is what the general account receives."], []
    if run.manifest.detail:
        flows = run.cashflows
        names = [name for name in (*results.cash_flow_names(run), NET_CASHFLOW) if name in flows.columns]
        chance = pl.col("scenario").replace_strict(
            run.scenario_ids, run.sample.probabilities(len(run.scenario_ids))
        )
        means = flows.group_by("segment", maintain_order=True).agg((pl.col(names) * chance).sum())
        note = "Each is the undiscounted mean over the scenarios. An output is not a further cash flow."
        exhibits.append(Exhibit("Cash flows and outputs over the projection", with_total(means), [note]))
    return Section("Cash flows", exhibits, cashflow_chart(run), notes)


@contextmanager
def _if_inforce_is_found(sections: list[Section], title: str) -> Iterator[None]:
    try:
        yield
    except InforceMissing as error:
        sections.append(Section(title, notes=[f"This section is left out. {error}"]))


def _contributions_section(run: Run, shares: pl.DataFrame) -> Section:
    if len(shares) > MOST_GROUPS:
        raise InputError(f"by gives {len(shares):,} groups, over a report's limit of {MOST_GROUPS:,}.")
    formats = {name: "" for name in shares.columns if name not in ("rows", "contribution")}
    return Section("Contributions", [Exhibit(f"Shares of the {run.figure_name}", shares, formats=formats)])


def _walk_section(walk: Walk) -> Section:
    by_segment = walk.by_segment.pivot("segment", index="step", values="amount", column_naming="combine")
    folded = [Exhibit("Steps by segment", by_segment)] if by_segment.width > 2 else []
    return Section("Walk", [replace(walk, title="Steps")], walk.chart(), [f"{walk.title}."], folded)


def _control_section(run: Run) -> Section:
    manifest = run.manifest
    totals = pl.DataFrame([{"plan": plan, **total} for plan, total in manifest.control_totals.items()])
    lines = disclosures(manifest.control_totals, manifest.cut_short, {}, manifest.unread_columns)
    formats = dict.fromkeys(totals.columns[2:], ",.2f")
    by_plan = Exhibit("By plan", with_total(totals), [*lines, *manifest.notes], formats)
    return Section("Control totals", [by_plan])


def _audit_section(run: Run, prior: Run | None) -> Section:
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
    products = [{"product": name, "sha256": each["sha256"]} for name, each in manifest.products.items()]
    segments = {name: asdict(segment) for name, segment in manifest.segments.items()}
    return Section(
        "Audit record",
        [_key_value_exhibit("Run", record)],
        folded=[
            Exhibit("Inputs", inputs),
            Exhibit("Products", pl.DataFrame(products)),
            _key_value_exhibit("Settings", manifest.settings | {"segments": segments}),
            _key_value_exhibit("Defaults used", manifest.defaults_used),
            _key_value_exhibit("Versions", manifest.environment),
        ],
    )


def _key_value_exhibit(title: str, values: Mapping[str, Any]) -> Exhibit:
    """Return nested values as rows. A portfolio's monthly amounts are left out, as their file is hashed."""
    rows = [
        (key, value if isinstance(value, str) else json.dumps(value, default=str))
        for key, value in leaves(values)
        if value not in (None, {}) and ".bonds.portfolio_" not in key
    ]
    return Exhibit(title, pl.DataFrame(rows, {"item": pl.String, "value": pl.String}, orient="row"))


def _page(run: Run, prior: Run | None, checks: Checks, sections: Sequence[Section], workbook: bytes) -> bytes:
    def encoded(content: bytes) -> str:
        return base64.b64encode(content).decode()

    def drawn(chart: Any) -> str:
        """Return a chart as an image, in which no text can be taken for markup."""
        return encoded(vl_convert.vegalite_to_svg(chart.to_dict(), allowed_base_urls=[]).encode())

    both = prior is not None and are_statutory(prior, run)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"drawn": drawn, "base64": encoded, "money": "{:z,.0f}".format}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        run=run,
        summary=run.summary(),
        headlines={key: name for key, name in figure_names(run.summary()).items() if key in FILED},
        statistic=cte_name(run.level),
        on=valuation_date(run),
        total=cte_table(run, run.level).table.row(-1, named=True),
        prior=prior,
        compared=prior and [headline_figures(each, both).headline for each in (prior, run)],
        compared_name=prior and headline_name(prior, run),
        prior_on=prior and valuation_date(prior),
        results=checks.table["result"].to_list(),
        sections=sections,
        workbook=workbook,
    ).encode()


def _workbook(sections: Sequence[Section]) -> bytes:
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream, {"in_memory": True}) as book:
        for section in sections:
            sheet, row, widths = book.add_worksheet(section.title), 0, dict[int, int]()
            for exhibit in (*section.exhibits, *section.folded):
                _write_table(book, sheet, row, exhibit)
                row += len(exhibit.table) + 2
                for place, note in enumerate(exhibit.notes, row):
                    sheet.write_string(place, 0, note)
                row += len(exhibit.notes) + 1
                for shown in (exhibit.header(), *exhibit.rows()):
                    widths |= {i: max(widths.get(i, 0), len(text)) for i, text in enumerate(shown)}
            for place, note in enumerate(section.notes, row):
                sheet.write_string(place, 0, note)
            for column, width in widths.items():
                sheet.set_column(column, column, min(width + 3, WIDEST_COLUMN))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.comment = MARK
    return stream.getvalue()


def _write_table(book: Any, sheet: Any, top: int, exhibit: Exhibit) -> None:
    sheet.write_string(top, 0, exhibit.title, book.add_format({"bold": True, "font_size": 13}))
    for column, (name, cells) in enumerate(zip(exhibit.header(), exhibit.table, strict=True)):
        side = "right" if cells.dtype.is_numeric() else "left"
        sheet.write_string(top + 1, column, name, book.add_format({"bold": True, "bottom": 1, "align": side}))
        number = book.add_format({"num_format": EXCEL_FORMATS.get(exhibit.format_of(cells.name), "General")})
        for row, cell in enumerate(cells, top + 2):
            if type(cell) in (int, float) and math.isfinite(cell):
                sheet.write_number(row, column, cell, number)
            elif cell not in (None, ""):  # `write` would make formulas and links of users' text.
                sheet.write_string(row, column, str(cell))
