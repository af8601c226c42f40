"""Generate a whole set of scenarios, as a frame or as a file."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from seriatim.errors import InputError, suggestion
from seriatim.inputs.scenarios.academy_folder import WORKBOOK_NAMES, AcademyFolder, series_name
from seriatim.inputs.scenarios.generated import GeneratedScenarios
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.inputs.scenarios.source import ScenarioSource
from seriatim.inputs.scenarios.tables import KEYS, Columns, GoesTable, ScenarioTable, goes_columns
from seriatim.io import storage
from seriatim.io.files import File, locate
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.headers import column_name
from seriatim.io.tables import Source, read_header
from seriatim.io.writing import Output
from seriatim_kernels.esg.paths import SERIES
from seriatim_kernels.esg.rates import TENORS, is_generated


def open_scenarios(settings: ScenarioSettings, format: FileFormat = DETECT) -> ScenarioSource:
    """Find which series are on offer, reading no more than a header or the generator's curve."""
    if settings.generator:
        return GeneratedScenarios(settings, format)
    if not isinstance(settings.path, str):
        if settings.layout == "academy":
            raise InputError('scenarios: layout = "academy" is for a folder of files, not a frame')
        return _open_table("the scenario frame", settings, format)
    name, files = PurePath(storage.redact(settings.path)).name, locate(settings.path)
    if settings.layout == "academy" or (settings.layout is None and _named_by_series(files, settings.path)):
        return AcademyFolder(name, settings, format, files)
    return _open_table(name, settings, format)


def _named_by_series(files: list[File], path: str) -> bool:
    """Files such as US.csv and UST_1y.csv. One file called small.csv may be just a small file."""
    named = [file for file in files if series_name(file.name) in (*SERIES, *WORKBOOK_NAMES)]
    return bool(named) and files[0].location != storage.absolute(path)


def _open_table(name: str, settings: ScenarioSettings, format: FileFormat) -> ScenarioTable:
    mapped = {series: tuple(map(column_name, places)) for series, places in settings.series.items()}
    expected = [*KEYS, "scen", "time", *SERIES, *(column for places in mapped.values() for column in places)]
    header = read_header(settings.path, label=name, expect=expected, format=format)
    is_goes = settings.layout == "goes" or (settings.layout is None and {"scen", "time"} <= set(header))
    columns: Columns = goes_columns(header) if is_goes else {column: (column,) for column in (*KEYS, *header)}
    columns |= mapped

    problems = [
        f"scenarios.series.{series}: {name} has no column {column}; {suggestion(column, header)}"
        for series, places in mapped.items()
        for column in places
        if column not in header
    ]
    problems += [f"scenarios.series.{key} must name one column" for key in KEYS if len(columns[key]) > 1]
    if absent := [columns[key][0] for key in KEYS if key not in mapped and columns[key][0] not in header]:
        problems.append(
            f"{name}: has no column {' or '.join(absent)}, among {', '.join(header[:8])}"
            f"{', ...' if len(header) > 8 else ''}. Give one row for each scenario and month, and rename "
            'those columns or map them under [scenarios.series]; for Academy files, set layout = "academy"'
        )
    if settings.fund_values:
        problems.append(
            f"scenarios.fund_values is for the Academy's folders, and {name} holds returns: remove it"
        )
    if settings.step not in (None, "monthly"):
        problems.append(
            f"scenarios.step: only the Academy's folders may be {settings.step}; give monthly rows"
        )
    if problems:
        raise InputError(*problems)
    return (GoesTable if is_goes else ScenarioTable)(name, settings, format, columns)


ROWS_TO_RECOGNISE = 500


def generate_scenarios(
    curve: Source,
    *,
    count: int,
    years: int,
    seed: int,
    mean_reversion_point: float | None = None,
    format: FileFormat = DETECT,
) -> pl.DataFrame:
    """Academy scenarios from a curve of tenor_years and yield: one row for each scenario and month."""
    generator = _generator(
        format, curve=curve, count=count, years=years, seed=seed, mean_reversion_point=mean_reversion_point
    )
    return pl.concat(_frames(generator))


def write_scenarios(
    curve: Source,
    *,
    count: int,
    years: int,
    seed: int,
    out: storage.Location,
    mean_reversion_point: float | None = None,
    format: FileFormat = DETECT,
) -> tuple[str, ...]:
    """Write those scenarios as Parquet or CSV, whole or not at all. Returns notes on what was assumed."""
    generator = _generator(
        format, curve=curve, count=count, years=years, seed=seed, mean_reversion_point=mean_reversion_point
    )
    formats = {".parquet": (_write_parquet, _first_parquet_rows), ".csv": (_write_csv, _first_csv_rows)}
    if (suffix := PurePath(out).suffix.lower()) not in formats:
        raise InputError(f"{storage.redact(os.fspath(out))}: name a file that ends in .parquet or .csv")
    write, first_rows = formats[suffix]

    def is_ours(stream: IO[bytes]) -> bool:
        try:
            rows = first_rows(stream)
        except (ValueError, StopIteration, pl.exceptions.PolarsError):
            return False
        if rows.schema != pl.Schema(dict.fromkeys(KEYS, pl.Int64) | dict.fromkeys(SERIES, pl.Float64)):
            return False
        yields = {name: rows[name].to_numpy() for name in list(TENORS)[-3:]}
        return bool(is_generated(rows["month"].to_numpy(), yields))

    output = Output(out, "set of scenarios", is_ours, inputs=generator.files())
    output.write(lambda stream: write(_frames(generator), stream))
    return tuple(generator.notes)


def _generator(format: FileFormat, **given: Any) -> GeneratedScenarios:
    try:
        settings = ScenarioSettings(generator="academy", **given)
    except ValidationError as invalid:
        problems = (
            ": ".join([*map(str, error["loc"]), error["msg"].removeprefix("Value error, ")])
            for error in invalid.errors()
        )
        raise InputError(*problems) from None
    return GeneratedScenarios(settings, format)


def _frames(generator: GeneratedScenarios) -> Iterator[pl.DataFrame]:
    months = np.arange(generator.months + 1)
    for ids, paths in generator.batches(generator.series, generator.months):
        keys = {"scenario": np.repeat(ids, len(months)), "month": np.tile(months, len(ids))}
        yield pl.DataFrame(keys | {name: path.T.ravel() for name, path in paths.items()})


def _write_parquet(frames: Iterator[pl.DataFrame], stream: IO[bytes]) -> None:
    import pyarrow.parquet as pq

    first = next(frames)
    with pq.ParquetWriter(stream, first.to_arrow().schema, use_dictionary=["scenario", "month"]) as writer:
        for frame in chain([first], frames):
            writer.write_table(frame.to_arrow())


def _first_parquet_rows(stream: IO[bytes]) -> pl.DataFrame:
    import pyarrow.parquet as pq

    return pl.DataFrame(next(pq.ParquetFile(stream).iter_batches(ROWS_TO_RECOGNISE)))


def _first_csv_rows(stream: IO[bytes]) -> pl.DataFrame:
    return pl.read_csv(b"".join(islice(stream, ROWS_TO_RECOGNISE)), infer_schema_length=None)


def _write_csv(frames: Iterator[pl.DataFrame], stream: IO[bytes]) -> None:
    for position, frame in enumerate(frames):
        stream.write(frame.write_csv(include_header=position == 0).encode())
