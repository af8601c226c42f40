"""The commands that ask questions of a run."""

from typing import Annotated, Literal

import typer
from typer import Option

import seriatim
from seriatim.cli.console import show, wants_progress
from seriatim.cli.valuation import (
    Device,
    Inforce,
    MaxConcurrency,
    RunFolder,
    Scheduler,
    ValuationFile,
    Workers,
)
from seriatim.io.storage import redact

PriorInforce = Annotated[str | None, Option(metavar="PATH", help="Where the prior in-force has moved to.")]
Prior = Annotated[str, Option(metavar="DIR", help="The prior run's folder.")]
Exits = Annotated[str | None, Option(metavar="FILE", help="Each leaver's policy_id and reason.")]
MaxRise = Annotated[float | None, Option(help="The most that a reserve may rise: 0.1 is 10%.")]
MaxFall = Annotated[float | None, Option(help="The most that a reserve may fall.")]
MaxPsi = Annotated[float | None, Option(help="The highest stability index of an in-force column.")]
MaxReservePsi = Annotated[float | None, Option(help="The highest stability index of the scenario reserves.")]


def trace(
    folder: RunFolder,
    scenario: Annotated[list[int], Option(metavar="N", help="A scenario's number. Repeat it for more.")],
    policy: Annotated[list[str] | None, Option(metavar="ID", help="A policy's id. Repeat it too.")] = None,
    assets: Annotated[str | None, Option(metavar="SEGMENT", help="Show this segment's assets.")] = None,
    deterministic: Annotated[
        bool, Option("--deterministic", help="Use the deterministic scenarios.")
    ] = False,
    basis: Annotated[Literal["company", "prescribed"], Option(help="The assumptions to apply.")] = "company",
    csv: Annotated[bool, Option("--csv", help="Print CSV, with every digit.")] = False,
    inforce: Inforce = None,
) -> None:
    """Show every named quantity of some policies, or a segment's assets, month by month."""
    import polars as pl

    from seriatim.display import table
    from seriatim.io.faults import spreadsheet_text

    scenarios = scenario[0] if len(scenario) == 1 else scenario
    asked: dict[str, object]
    if policy and not assets:
        policies = policy[0] if len(policy) == 1 else policy
        asked = {"policy": policies}
        months = seriatim.trace(
            folder, policies, scenarios, basis=basis, deterministic=deterministic, inforce=inforce
        )
    elif assets and not policy and basis == "company":
        asked = {"segment": assets}
        months = seriatim.trace_assets(folder, assets, scenarios, deterministic=deterministic)
    else:
        raise seriatim.InputError("Give either --policy or --assets. Only a policy takes --basis.")

    def shown(cell: float | str | None) -> str:
        return f"{cell + 0:.10g}" if isinstance(cell, int | float) else cell or ""

    if csv:
        text = months.with_columns(spreadsheet_text(pl.col(pl.String)).name.keep()).write_csv().rstrip()
    else:
        text = "\n".join(table(months.columns, [list(map(shown, row)) for row in months.iter_rows()]))
    show(text, asked | {"scenario": scenarios, "rows": months.to_dicts()})


def estimate(
    valuation: ValuationFile,
    sample: Annotated[int | None, Option(help="The rows to draw; by default, 6,000.")] = None,
    seed: Annotated[int, Option(help="Another seed draws another sample.")] = 0,
    workers: Workers = None,
    scheduler: Scheduler = None,
    max_concurrency: MaxConcurrency = None,
    device: Device = "cpu",
) -> None:
    """Quick mode: estimate the reserve from a sample of the policies. Nothing is written."""
    show(seriatim.estimate(**locals(), progress=wants_progress()))


def walk(
    current: RunFolder,
    prior: Prior,
    exits: Exits = None,
    inforce: Inforce = None,
    prior_inforce: PriorInforce = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    max_concurrency: MaxConcurrency = None,
    device: Device = "cpu",
) -> None:
    """Explain why the reserve moved since a prior run."""
    show(seriatim.walk(**locals(), progress=wants_progress()))


def compare(
    run: RunFolder,
    prior: Prior,
    max_rise: MaxRise = None,
    max_fall: MaxFall = None,
    max_psi: MaxPsi = None,
    max_reserve_psi: MaxReservePsi = None,
    inforce: Inforce = None,
    prior_inforce: PriorInforce = None,
) -> None:
    """Check a run against a prior one. The exit status is 1 if a limit is breached."""
    checks = seriatim.compare(**locals())
    show(checks)
    raise typer.Exit(not checks.passed)


def report(
    run: RunFolder,
    out: Annotated[str, Option(metavar="FILE.html", help="The page to write.")],
    prior: Annotated[str | None, Option(metavar="DIR", help="Add the walk from this run.")] = None,
    workbook: Annotated[str | None, Option(metavar="FILE.xlsx", help="Write the tables here too.")] = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMN", help="Add contributions by this.")] = None,
    margins: Annotated[bool, Option(help="Project again to show each margin's effect.")] = True,
    max_rise: MaxRise = None,
    max_fall: MaxFall = None,
    max_psi: MaxPsi = None,
    max_reserve_psi: MaxReservePsi = None,
    exits: Exits = None,
    inforce: Inforce = None,
    prior_inforce: PriorInforce = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    max_concurrency: MaxConcurrency = None,
    device: Device = "cpu",
) -> None:
    """Write a run's report as one HTML file. The exit status is 1 if a check in it failed."""
    checks = seriatim.report(**locals(), progress=wants_progress())
    files = [redact(file) for file in (out, workbook) if file]
    lines = [f"Wrote {' and '.join(files)}", checks.title, *checks.notes]
    show("\n".join(lines), {"files": files} | checks.summary())
    raise typer.Exit(not checks.passed)
