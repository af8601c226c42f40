"""The commands that value a block, and check and verify a valuation."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import seriatim
from seriatim.cli.console import command_line
from seriatim.cli.starting import importing

ValuationFile = Annotated[str, Argument(metavar="VALUATION.toml", show_default=False)]
RunFolder = Annotated[str, Argument(metavar="DIR", help="A run folder.", show_default=False)]
Detail = Annotated[bool, Option("--detail", help="Keep every cash flow by month and scenario.")]
Workers = Annotated[int | None, Option(help="Threads of the local cluster; by default, every core.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask scheduler instead.")]
MaxConcurrency = Annotated[int | None, Option(help="Most chunks in flight; by default, what fits.")]
Patience = Annotated[float, Option(help="Seconds to wait on a silent worker or scheduler.")]
Log = Annotated[Literal["text", "json"] | None, Option(help="Log each chunk, instead of a progress bar.")]


def value(
    valuation: ValuationFile,
    out: Annotated[str, Option(metavar="DIR", help="The run folder; an unfinished one is resumed.")],
    detail: Detail = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run of other inputs.")] = False,
    chunk_rows: Annotated[int | None, Option(help="Rows in a chunk; by default, seconds of work.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    max_concurrency: MaxConcurrency = None,
    semaphore: Annotated[str | None, Option(metavar="NAME", help="Share that cap with other runs.")] = None,
    patience: Patience = 60,
    log: Log = None,
) -> None:
    """Project a block over its scenarios, and give its stochastic reserve."""
    with importing():
        from seriatim import value
    if log:
        seriatim.show_events(log)
    run = value(
        valuation,
        out,
        detail=detail,
        overwrite=overwrite,
        chunk_rows=chunk_rows,
        workers=workers,
        scheduler=scheduler,
        max_concurrency=max_concurrency,
        semaphore=semaphore,
        patience=patience,
        progress=not log,
    )
    print(run)


def check(
    valuation: ValuationFile,
    detail: Detail = False,
    rejects: Annotated[str | None, Option(metavar="FILE.csv", help="List the rows at fault here.")] = None,
) -> None:
    """Check the inputs without projecting, and give control totals and the work ahead."""
    with importing():
        from seriatim import check
    print(check(valuation, detail=detail, rejects=rejects))


def verify(
    folder: RunFolder,
    recompute: Annotated[bool, Option("--recompute", help="Also project every chunk again.")] = False,
    sample: Annotated[int | None, Option(help="Project only this many, chosen at random.")] = None,
    inforce: Annotated[str | None, Option(metavar="PATH", help="Where the in-force has moved to.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    max_concurrency: MaxConcurrency = None,
    patience: Patience = 60,
    log: Log = None,
) -> None:
    """Check a run's hashes, and rebuild its reserve from its checkpoints."""
    with importing():
        from seriatim import verify
    if log:
        seriatim.show_events(log)
    cluster: dict[str, Any] = {
        "workers": workers,
        "scheduler": scheduler,
        "max_concurrency": max_concurrency,
        "patience": patience,
        "progress": not log,
    }
    print(verify(folder, recompute=recompute, sample=sample, inforce=inforce, **cluster))


def demo(
    context: typer.Context,
    out: Annotated[str, Option(metavar="DIR", help="The example folder.")] = "seriatim-demo",
) -> None:
    """Write an editable example folder, then value it."""
    if context.invoked_subcommand is None:
        print(seriatim.demo(out))
        valuation = Path(out, "valuation.toml")
        again = command_line(["seriatim", "value", valuation, "--out", Path(out, "run"), "--overwrite"])
        print(f"\nEdit {valuation}, then run: {again}")
