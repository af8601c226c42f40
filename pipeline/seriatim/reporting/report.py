"""Putting a report together, and writing it."""

import base64
import io
import math
import zipfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

from seriatim.analysis.checks import Checks, compare, run_checks
from seriatim.analysis.contributions import Grouping, contributions
from seriatim.analysis.results import cte_table
from seriatim.analysis.runs import AnyRun, InforceMissing, as_run, valuation_date
from seriatim.analysis.sensitivities import Sensitivities
from seriatim.analysis.walk import walk
from seriatim.display import Exhibit, needs_report_extra
from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.writing import MARK, Output, Signature, is_marked
from seriatim.reporting import contents
from seriatim.reporting.contents import HEADLINES, Section
from seriatim.runs.run import Run

with needs_report_extra():
    import xlsxwriter


NUMBER_FORMATS = {",.0f": "#,##0", ",.2f": "#,##0.00", ".2%": "0.00%"}

WIDEST_COLUMN = 70


def workbook_of(sections: Sequence[Section]) -> bytes:
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream, {"in_memory": True}) as book:
        title, header = book.add_format({"bold": True, "font_size": 13}), {"bold": True, "bottom": 1}
        numbers = {spec: book.add_format({"num_format": code}) for spec, code in NUMBER_FORMATS.items()}
        headers = [book.add_format(header | {"align": side}) for side in ("left", "right")]
        for section in sections:
            sheet, row, widths = book.add_worksheet(section.title), 0, dict[int, int]()
            for exhibit in (*section.exhibits, *section.folded):
                sheet.write_string(row, 0, exhibit.title, title)
                for column, (name, cells) in enumerate(zip(exhibit.header(), exhibit.table, strict=True)):
                    sheet.write_string(row + 1, column, name, headers[cells.dtype.is_numeric()])
                    for place, cell in enumerate(cells, row + 2):
                        if type(cell) in (int, float) and math.isfinite(cell):
                            sheet.write_number(
                                place, column, cell, numbers.get(exhibit.format_of(cells.name))
                            )
                        elif cell not in (None, ""):  # never `write`, which makes formulas and links of text
                            sheet.write_string(place, column, str(cell))
                for shown in (exhibit.header(), *exhibit.rows()):
                    widths |= {i: max(widths.get(i, 0), len(text)) for i, text in enumerate(shown)}
                row += len(exhibit.table) + 2
                for note in exhibit.notes:
                    sheet.write_string(row, 0, note)
                    row += 1
                row += 1
            for place, note in enumerate(section.notes, row):
                sheet.write_string(place, 0, note)
            for column, width in widths.items():
                sheet.set_column(column, column, min(width + 3, WIDEST_COLUMN))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.comment = MARK
    return stream.getvalue()


with needs_report_extra():
    import jinja2
    import vl_convert


def page_of(
    run: Run, prior: Run | None, checks: Checks, sections: Sequence[Section], workbook: bytes
) -> bytes:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"drawn": _drawn, "base64": _base64, "money": "{:z,.0f}".format}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        run=run,
        summary=run.summary(),
        headlines=HEADLINES,
        on=valuation_date(run),
        total=cte_table(run, 0.7).table.row(-1, named=True),
        prior=prior,
        prior_on=prior and valuation_date(prior),
        results=checks.table["result"].to_list(),
        sections=sections,
        workbook=workbook,
    ).encode()


def _drawn(chart: Any) -> str:
    """To be shown as an image, where no text in it can be taken for markup."""
    return _base64(vl_convert.vegalite_to_svg(chart.to_dict(), allowed_base_urls=[]).encode())


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


LIMITS = ("max_rise", "max_fall", "max_psi", "max_reserve_psi")

MOST_GROUPS = 1_000


def report(
    run: AnyRun,
    out: storage.Location,
    *,
    prior: AnyRun | None = None,
    workbook: storage.Location | None = None,
    by: Grouping | Sequence[Grouping] | None = None,
    sensitivities: Sensitivities | None = None,
    inforce: storage.Location | None = None,
    prior_inforce: storage.Location | None = None,
    **options: Any,
) -> Checks:
    """Write the page to `out`, and its tables to `workbook` too if that is given. Gives the checks.

    `prior` adds the walk and the comparison, and `by` adds contributions. The options are the limits of
    `compare`, and the cluster's.
    """
    limits = {name: limit for name in LIMITS if (limit := options.pop(name, None)) is not None}
    run, prior = as_run(run), None if prior is None else as_run(prior)
    read = [file["location"] for each in (run, prior) if each for file in each.manifest.inputs]
    page = _output(out, "report", (".html", ".htm"), is_report, [*read, *filter(None, [workbook])])
    book = None if workbook is None else _output(workbook, "workbook", (".xlsx",), is_marked, [*read, out])
    if limits and prior is None:
        raise InputError(f"{' and '.join(limits)} can only be judged against a prior run; give one.")
    if sensitivities is not None and sensitivities.digest != run.digest:
        raise InputError("Those sensitivities are of another run.")
    moved: dict[str, Any] = {"inforce": inforce, "prior_inforce": prior_inforce}
    checks = run_checks(run) if prior is None else compare(run, prior, **limits, **moved)

    sections = [
        contents.reserve_section(run),
        contents.distribution_section(run),
        contents.cashflow_section(run),
    ]
    if by is not None:
        try:
            shares = contributions(run, by, inforce=inforce, **options)
            if len(shares) > MOST_GROUPS:
                raise InputError(
                    f"by gives {len(shares):,} groups, over a report's limit of {MOST_GROUPS:,}."
                )
            formats = {name: "" for name in shares.columns if name not in ("rows", "contribution")}
            sections.append(Section("Contributions", [Exhibit("Shares of CTE70", shares, formats=formats)]))
        except InforceMissing as error:
            sections.append(Section("Contributions", notes=[f"This section is left out. {error}"]))
    if sensitivities is not None:
        sections.append(Section("Sensitivities", [sensitivities], sensitivities.chart()))
    if prior is not None:
        try:
            sections.append(contents.walk_section(walk(prior, run, **moved, **options)))
        except InforceMissing as error:
            sections.append(Section("Walk", notes=[f"This section is left out. {error}"]))
    sections += [
        Section("Checks", [checks]),
        contents.control_section(run),
        contents.audit_section(run, prior),
    ]

    tables = workbook_of([section for section in sections if section.exhibits or section.chart is None])
    content = page_of(run, prior, checks, sections, tables)
    page.write(lambda stream: stream.write(content))
    if book:
        book.write(lambda stream: stream.write(tables))
    return checks


def is_report(stream: IO[bytes]) -> bool:
    """Return whether a file is one of these reports, by the policy and title that each starts with."""
    head = stream.read(400)
    return b"default-src 'none'; img-src data:;" in head and b"<title>Reserve report at " in head


def _output(
    out: storage.Location, role: str, suffixes: Sequence[str], signature: Signature, inputs: list[Any]
) -> Output:
    output = Output(out, role, signature, inputs)
    if Path(storage.absolute(out)).suffix.lower() not in suffixes:
        raise InputError(f"{output} must be named like report{suffixes[0]}.")
    output.check()
    return output
