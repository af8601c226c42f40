"""Putting a report together, and writing it."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from seriatim import storage
from seriatim.analysis.checks import Checks, compare, run_checks
from seriatim.analysis.contributing import Grouping, contributions
from seriatim.analysis.exhibit import Exhibit
from seriatim.analysis.movement import walk
from seriatim.analysis.reporting import contents
from seriatim.analysis.reporting.contents import Section
from seriatim.analysis.reporting.page import page_of
from seriatim.analysis.reporting.workbook import workbook_of
from seriatim.analysis.runs import AnyRun, InforceMissing, as_run
from seriatim.analysis.sensitivity import Sensitivities
from seriatim.errors import InputError
from seriatim.valuation.options import ClusterOptions
from seriatim.writing import Output, Signature, is_marked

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
    ClusterOptions.of(options)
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
