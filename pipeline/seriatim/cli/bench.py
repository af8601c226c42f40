"""The command that measures throughput."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

import seriatim
from seriatim.cli.valuation import Scheduler
from seriatim.errors import InputError

CHART_FORMATS = (".png", ".svg", ".pdf")


def _sweep(text: str) -> object:
    return Option(metavar="N,N,...", help=text, show_default=False)


def bench(
    workload: Annotated[str, Argument(help="annuity, withdrawal, life, universal or term.")] = "annuity",
    policies: Annotated[int | None, Option(help="Rows in the block; for each worker, if weak.")] = None,
    scenarios: int = 1000,
    years: Annotated[int | None, Option(help="Years to project.")] = None,
    workers: Annotated[str, _sweep("Threads to use.")] = "",
    chunk_rows: Annotated[str, _sweep("Rows in a chunk.")] = "",
    max_concurrency: Annotated[str, _sweep("Most chunks in flight.")] = "",
    scaling: Literal["strong", "weak"] = "strong",
    scheduler: Scheduler = None,
    folder: Annotated[Path | None, Option(help="Where workers can read the in-force from.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    chart: Annotated[Path | None, Option(metavar="FILE.png", help="Also draw it: png, svg or pdf.")] = None,
    performance_report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Dask's, of the last run.")
    ] = None,
) -> None:
    """Measure throughput on a synthetic block, for each combination of the swept options."""
    from seriatim.io.scratch import scratch_folder
    from seriatim.io.writing import MARK, Output, is_marked

    if chart and chart.suffix not in CHART_FORMATS:
        raise InputError(f"--chart must end in one of {', '.join(CHART_FORMATS)}.")
    picture = Output(chart, "chart", is_marked) if chart else None
    if picture:
        picture.check()
    result = seriatim.bench(
        workload,
        policies=policies,
        scenarios=scenarios,
        years=years,
        workers=_numbers(workers),
        chunk_rows=_numbers(chunk_rows),
        max_concurrency=_numbers(max_concurrency),
        scaling=scaling,
        scheduler=scheduler,
        folder=folder,
        performance_report=performance_report,
    )
    print(json.dumps(result.to_dict(), indent=1) if as_json else result)
    if chart and picture:
        with scratch_folder() as scratch:
            result.chart().save(drawn := scratch / chart.name)
            picture.write(lambda stream: stream.write(drawn.read_bytes() + MARK))


def _numbers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",") if text]
    except ValueError:
        raise BadParameter(f"{text} is not a list of whole numbers, such as 1,2,4") from None
