"""Generate a whole set of scenarios, as a frame or as a file."""

import os
import uuid
from collections.abc import Iterator
from itertools import chain
from pathlib import PurePath
from typing import IO, Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from seriatim import storage
from seriatim.errors import InputError
from seriatim.inputs.reading import FileFormat, Source
from seriatim.inputs.reading.format import DETECT
from seriatim.inputs.scenarios.generated import GeneratedScenarios
from seriatim.inputs.scenarios.settings import ScenarioSettings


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
    shown = storage.redact(os.fspath(out))
    write = {".parquet": _write_parquet, ".csv": _write_csv}.get(PurePath(out).suffix.lower())
    filesystem, path = storage.resolve(out)
    if write is None or filesystem.isdir(path):
        raise InputError(f"{shown}: name a file that ends in .parquet or .csv")
    if storage.absolute(out) in generator.files():
        raise InputError(f"{shown} is the curve: write the scenarios to another file")

    folder, _, name = path.rpartition("/")
    draft = f"{folder}/.{name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        if not storage.is_remote(out):
            filesystem.makedirs(folder or "/", exist_ok=True)
        with filesystem.open(draft, "wb") as stream:
            write(_frames(generator), stream)
        filesystem.mv(draft, path)
    except OSError as error:
        raise InputError(storage.redact(f"{shown} cannot be written: {error}")) from None
    finally:
        if filesystem.exists(draft):
            filesystem.rm_file(draft)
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


def _write_csv(frames: Iterator[pl.DataFrame], stream: IO[bytes]) -> None:
    for position, frame in enumerate(frames):
        stream.write(frame.write_csv(include_header=position == 0).encode())
