"""Generate a whole set of scenarios, as a frame or as a file."""

import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from seriatim import storage
from seriatim.errors import InputError
from seriatim.inputs.reading import FileFormat, Source
from seriatim.inputs.reading.format import DETECT
from seriatim.inputs.scenarios.by_row import KEYS
from seriatim.inputs.scenarios.generated import GeneratedScenarios
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.writing import Output
from seriatim_kernels.academy import SERIES, TENORS
from seriatim_kernels.academy.rates import is_generated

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
