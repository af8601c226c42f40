"""Putting a report together, and writing it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
from seriatim.valuation.folder import Folder
from seriatim.valuation.options import ClusterOptions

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
    read = {file["location"] for each in (run, prior) if each for file in each.manifest.inputs}
    _require_writable(out, (".html", ".htm"), read)
    if workbook is not None:
        _require_writable(workbook, (".xlsx",), read)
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
    _write(out, page_of(run, prior, checks, sections, tables))
    if workbook is not None:
        _write(workbook, tables)
    return checks


def _require_writable(out: storage.Location, suffixes: Sequence[str], inputs: set[str]) -> None:
    location = storage.absolute(out)
    if Path(location).suffix.lower() not in suffixes:
        raise InputError(f"{storage.redact(out)} must be named like report{suffixes[0]}.")
    if location in inputs:
        raise InputError(f"{storage.redact(out)} is one of the valuation's inputs. Name another file.")


def _write(out: storage.Location, content: bytes) -> None:
    folder, _, name = storage.absolute(out).replace("\\", "/").rpartition("/")
    Folder(folder or "/").write(name, content)
