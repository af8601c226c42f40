"""The commands that check, value and verify a block, and that make its inputs or measure its speed."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, BadParameter, Option

import seriatim
from seriatim.cli.console import command_line, import_engine, show, tell, wants_progress
from seriatim.errors import InputError
from seriatim.io.storage import redact

ValuationFile = Annotated[str, Argument(metavar="VALUATION.toml", help="A valuation file.")]
RunFolder = Annotated[str, Argument(metavar="DIR", help="A run folder.")]
Inforce = Annotated[str | None, Option(metavar="PATH", help="Where the in-force has moved to.")]
Detail = Annotated[bool, Option("--detail", help="Keep every cash flow by month and scenario.")]
Workers = Annotated[int | None, Option(help="Threads of the local cluster; by default, every core.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask scheduler instead.")]
MaxConcurrency = Annotated[int | None, Option(help="Most chunks in flight; by default, what fits.")]
Patience = Annotated[float, Option(help="Seconds to wait on a silent worker or scheduler.")]
Device = Annotated[Literal["cpu", "cuda"], Option(help="Where the kernels run; cuda is an NVIDIA GPU.")]

CHART_FORMATS = (".png", ".svg", ".pdf")


def init(
    extract: Annotated[str, Argument(metavar="EXTRACT", help="The in-force: a file, folder or pattern.")],
    out: Annotated[str, Option(metavar="FILE.toml", help="A new file to write.")] = "valuation.toml",
    sheet: Annotated[str | None, Option(help="The workbook's sheet that holds the in-force.")] = None,
) -> None:
    """Draft a valuation file for an extract, with its column map and what is left for you to decide."""
    path = seriatim.init(**locals())
    show(f"Wrote {path}", {"file": path})
    tell(f"Settle each line marked DECIDE, then run: {command_line(['seriatim', 'check', path])}")


def value(
    valuation: ValuationFile,
    out: Annotated[str, Option(metavar="DIR", help="The run folder; an unfinished one is resumed.")],
    detail: Detail = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run of other inputs.")] = False,
    chunk_rows: Annotated[int | None, Option(help="Rows in a chunk; by default, seconds of work.")] = None,
    chunk_scenarios: Annotated[int | None, Option(help="Scenarios in a chunk.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    max_concurrency: MaxConcurrency = None,
    semaphore: Annotated[str | None, Option(metavar="NAME", help="Share --max-concurrency by name.")] = None,
    patience: Patience = 60,
    device: Device = "cpu",
) -> None:
    """Project a block over its scenarios, and give its reserves."""
    import_engine()
    show(seriatim.value(**locals(), progress=wants_progress()))


def check(
    valuation: ValuationFile,
    detail: Detail = False,
    rejects: Annotated[str | None, Option(metavar="FILE.csv", help="List the rows at fault here.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    patience: Patience = 60,
) -> None:
    """Check the inputs without projecting, and give control totals and the work ahead."""
    import_engine(projects=False)
    show(seriatim.check(**locals()))


def verify(
    location: RunFolder,
    recompute: Annotated[bool, Option("--recompute", help="Also project every chunk again.")] = False,
    sample: Annotated[int | None, Option(help="Project only this many, chosen at random.")] = None,
    inforce: Inforce = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    max_concurrency: MaxConcurrency = None,
    patience: Patience = 60,
    device: Device = "cpu",
) -> None:
    """Check a run's hashes, and rebuild its reserve from its checkpoints."""
    import_engine()
    show(seriatim.verify(**locals(), progress=wants_progress()))


def demo(
    context: typer.Context,
    out: Annotated[str, Option(metavar="DIR", help="The example folder.")] = "seriatim-demo",
) -> None:
    """Write an editable example folder, then value it."""
    if context.invoked_subcommand is None:
        import_engine()
        from seriatim.examples.demo import file_to_value

        show(seriatim.demo(out, progress=wants_progress()))
        again = ["seriatim", "value", file_to_value(out), "--out", Path(out, "run"), "--overwrite"]
        tell(f"\nEdit {Path(out, 'valuation.toml')}, then run: {command_line(again)}")


def scenarios(
    curve: Annotated[
        str, Option(metavar="FILE", help="Treasury curve: tenor_years and yield, or daily yields.")
    ],
    count: Annotated[int, Option(help="Number of scenarios.")],
    years: Annotated[int, Option(help="Length of each scenario.")],
    seed: Annotated[int, Option(help="The same seed gives the same scenarios.")],
    out: Annotated[str, Option(metavar="FILE", help="File to write, ending in .parquet or .csv.")],
    date: Annotated[
        str | None, Option(metavar="YYYY-MM-DD", help="The day to take from daily yields.")
    ] = None,
    mean_reversion_point: Annotated[
        float | None, Option(help="Long-run 20-year yield, as a decimal.", show_default="0.035")
    ] = None,
    generator: Annotated[
        Literal["academy", "hull_white"],
        Option(help="hull_white is risk-neutral, and takes the options below."),
    ] = "academy",
    mean_reversion: Annotated[float | None, Option(help="Speed of the short rate's reversion.")] = None,
    rate_volatility: Annotated[float | None, Option(help="Normal volatility of the short rate.")] = None,
    fund_volatility: Annotated[
        list[str] | None, Option(metavar="us=0.18", help="Repeat for each fund.")
    ] = None,
    correlation: Annotated[
        list[str] | None,
        Option(metavar="us.intl=0.7", help="Repeat for each two funds, or a fund and rates."),
    ] = None,
    antithetic: Annotated[bool | None, Option(help="Draw mirrored pairs.", show_default="on")] = None,
) -> None:
    """Generate Treasury yields and fund returns, either real-world or risk-neutral."""
    notes = seriatim.write_scenarios(
        curve,
        count=count,
        years=years,
        seed=seed,
        out=out,
        curve_date=date,
        mean_reversion_point=mean_reversion_point,
        generator=generator,
        mean_reversion=mean_reversion,
        rate_volatility=rate_volatility,
        fund_volatility=_table_of(fund_volatility),
        correlations=_table_of(correlation),
        antithetic=antithetic,
    )
    for note in notes:
        tell(note)
    written = {"scenarios": count, "years": years, "file": redact(out), "notes": list(notes)}
    show(f"Wrote {count:,} scenarios of {years} years to {redact(out)}", written)


def _table_of(options: list[str] | None) -> dict[str, Any] | None:
    """Return the table whose lines are these options, as a valuation file would write them."""
    try:
        return tomllib.loads("\n".join(options)) if options else None
    except tomllib.TOMLDecodeError:
        raise seriatim.InputError(f"{', '.join(options or [])}: give each once, as NAME=DECIMAL.") from None


def bench(
    workload: Annotated[
        str, Argument(help="A valuation file, or one of annuity, withdrawal, life, universal and term.")
    ] = "annuity",
    policies: Annotated[int | None, Option(help="Rows in the block; for each worker, if weak.")] = None,
    scenarios: Annotated[int | None, Option(help="Number of scenarios.", show_default="1000")] = None,
    years: Annotated[int | None, Option(help="Years to project.")] = None,
    workers: Annotated[str, Option(metavar="N,N,...", help="Threads to use.")] = "",
    chunk_rows: Annotated[str, Option(metavar="N,N,...", help="Rows in a chunk.")] = "",
    max_concurrency: Annotated[str, Option(metavar="N,N,...", help="Most chunks in flight.")] = "",
    scaling: Annotated[Literal["strong", "weak"], Option(help="If weak, rows grow with threads.")] = "strong",
    scheduler: Scheduler = None,
    folder: Annotated[Path | None, Option(help="A folder that the workers share.")] = None,
    chart: Annotated[Path | None, Option(metavar="FILE.png", help="Also draw it: png, svg or pdf.")] = None,
    performance_report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also save Dask's report of the last run.")
    ] = None,
    device: Device = "cpu",
) -> None:
    """Measure throughput on your block or a synthetic one, for each combination of the swept options."""
    options = dict(locals())
    from seriatim.io.writing import MARK, Output, is_marked, scratch_folder

    del options["chart"]
    if chart and chart.suffix not in CHART_FORMATS:
        raise InputError(f"--chart must end in one of {', '.join(CHART_FORMATS)}.")
    if picture := chart and Output(chart, "chart", is_marked):
        picture.check()
    options |= {name: _numbers(options[name]) for name in ("workers", "chunk_rows", "max_concurrency")}
    show(result := seriatim.bench(**options, progress=wants_progress()))
    if chart and picture:
        with scratch_folder() as scratch:
            result.chart().save(drawn := scratch / chart.name)
            picture.write(lambda stream: stream.write(drawn.read_bytes() + MARK))


def _numbers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",") if text]
    except ValueError:
        raise BadParameter(f"{text} is not a list of whole numbers, such as 1,2,4.") from None
