"""Generate scenarios from a starting curve: for a valuation, as a frame or as a file."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from seriatim.errors import InputError
from seriatim.inputs.scenarios.curves import read_curve
from seriatim.inputs.scenarios.settings import GENERATOR_KEYS, GENERATOR_OPTIONS, ScenarioSettings
from seriatim.inputs.scenarios.source import Floats, Scenarios, ScenarioSource
from seriatim.inputs.scenarios.tables import KEYS
from seriatim.io import storage
from seriatim.io.faults import validation_problems
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.tables import Source
from seriatim.io.writing import Output
from seriatim_kernels.esg.paths import SERIES, generate_paths, sixteen_paths
from seriatim_kernels.esg.rates import MEAN_REVERSION_POINT, TENORS, is_generated

BATCH_ROWS = 200_000  # A row is one scenario's month, and takes 14 random numbers.
THREADS = min(os.cpu_count() or 1, 4)  # The loops over months hold the GIL, so more would not help.
ROWS_TO_RECOGNISE = 500

_Curve = tuple[tuple[str, float], ...]  # Unlike a dict of tenors and yields, this can be the key of a cache.


def generate_scenarios(
    curve: Source,
    *,
    count: int,
    years: int,
    seed: int,
    curve_date: date | str | None = None,
    mean_reversion_point: float | None = None,
    format: FileFormat = DETECT,
) -> pl.DataFrame:
    """Generate Treasury yields and fund returns with the American Academy of Actuaries' model.

    The scenarios are illustrative. A filing needs the ones that the NAIC publishes.

    Args:
        curve: The starting Treasury curve, as a file or frame with the columns `tenor_years` and `yield`
            in bond-equivalent decimals, or as the daily yields that the Treasury and FRED publish.
        count: The number of scenarios, up to 100,000.
        years: Their length, up to 150 years.
        seed: The seed of the random numbers. More scenarios or years leave the earlier ones unchanged.
        curve_date: The day to take from daily yields. A weekend or holiday gives the business day before.
        mean_reversion_point: The long-run 20-year yield. The default is 0.035.
        format: How to read a curve file that is ambiguous.

    Returns:
        A frame with a row for each `scenario` and `month`, and a column for each yield and fund. It can be
        given as a valuation's `scenarios`.

    Examples:
        >>> curve = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.041, 0.048]})
        >>> scenarios = seriatim.generate_scenarios(curve, count=10, years=2, seed=1)
        >>> scenarios.height, scenarios["ust_1y"][0]
        (250, 0.041)
    """
    return pl.concat(_frames(_generator(locals())))


def write_scenarios(
    curve: Source,
    *,
    count: int,
    years: int,
    seed: int,
    out: storage.Location,
    curve_date: date | str | None = None,
    mean_reversion_point: float | None = None,
    format: FileFormat = DETECT,
) -> tuple[str, ...]:
    """Write the scenarios of `generate_scenarios` to a file, without holding them all in memory.

    The arguments other than `out` are those of `generate_scenarios`.

    Args:
        out: The path or URL of a .parquet or .csv file. It appears whole or not at all, and replaces only
            an earlier set of generated scenarios.

    Returns:
        Notes on what was assumed, such as the tenors that were interpolated.

    Examples:
        >>> curve = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.041, 0.048]})
        >>> notes = seriatim.write_scenarios(curve, count=10, years=2, seed=1, out="generated.parquet")
        >>> pl.read_parquet("generated.parquet").height
        250
    """
    generator = _generator(locals())
    if (suffix := PurePath(out).suffix.lower()) not in (".parquet", ".csv"):
        raise InputError(f"{storage.redact(os.fspath(out))}: name a file that ends in .parquet or .csv")
    write = _write_csv if suffix == ".csv" else _write_parquet
    output = Output(out, "set of scenarios", functools.partial(_is_generated_set, suffix), generator.files())
    output.write(lambda stream: write(_frames(generator), stream))
    return tuple(generator.notes)


class GeneratedScenarios(ScenarioSource):
    def __init__(self, settings: ScenarioSettings, format: FileFormat, on: date | None = None) -> None:
        assert settings.years
        super().__init__(f"the generated set (years = {settings.years})", SERIES, settings)
        self._count, self._seed, self.months = settings.count or 0, settings.seed or 0, 12 * settings.years
        self._curve, self.notes = read_curve(settings.curve, format, settings.curve_date or on)
        self._mean_reversion_point = settings.mean_reversion_point or MEAN_REVERSION_POINT
        if settings.mean_reversion_point is None:
            default = f"{MEAN_REVERSION_POINT:.2%}, the default mean_reversion_point"
            self.notes.append(f"The 20-year yield reverts to {default}.")

    def batches(self, series: Iterable[str], months: int) -> Iterator[tuple[range, dict[str, Floats]]]:
        """Yield the numbers and paths of a few scenarios at a time."""
        size = min(BATCH_ROWS // (months + 1), 5_000)
        curve, names = tuple(self._curve.items()), tuple(series)
        batches = [
            range(first, min(first + size, self._count + 1)) for first in range(1, self._count + 1, size)
        ]

        def generate(ids: range) -> tuple[range, dict[str, Floats]]:
            return ids, _paths(curve, ids, months, self._seed, self._mean_reversion_point, names)

        with ThreadPoolExecutor(THREADS) as threads:
            for first in range(0, len(batches), THREADS):
                yield from threads.map(generate, batches[first : first + THREADS])

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        self._check_length(needs, self.months)
        series = {name: np.empty((min(month, self.months) + 1, self._count)) for name, month in needs.items()}
        if series:
            for ids, paths in self.batches(series, max(map(len, series.values())) - 1):
                for name, whole in series.items():
                    whole[:, ids.start - 1 : ids.stop - 1] = paths[name][: len(whole)]
        numbers = np.arange(1, self._count + 1, dtype=np.int64)
        return Scenarios(numbers, series, tuple(self.notes), illustrative=True)


class SixteenScenarios(GeneratedScenarios):
    """Illustrative paths in the patterns of VM-20's exclusion test."""

    def __init__(self, settings: ScenarioSettings, format: FileFormat, on: date | None = None) -> None:
        super().__init__(settings.model_copy(update={"count": 16}), format, on)

    def batches(self, series: Iterable[str], months: int) -> Iterator[tuple[range, dict[str, Floats]]]:
        yield range(1, 17), sixteen_paths(self._curve, months, self._mean_reversion_point, series)


@functools.lru_cache(maxsize=2)
def _paths(
    curve: _Curve, ids: range, months: int, seed: int, mean_reversion_point: float, series: tuple[str, ...]
) -> dict[str, Floats]:
    """Return read-only paths. They are cached, since a notebook uses the same scenarios again and again."""
    paths = generate_paths(dict(curve), ids, months, seed, mean_reversion_point, series)
    for path in paths.values():
        path.flags.writeable = False
    return paths


def _generator(arguments: Mapping[str, Any]) -> GeneratedScenarios:
    """Return the generator that the arguments of `generate_scenarios` describe."""
    given = {key: arguments[key] for key in (*GENERATOR_KEYS, *GENERATOR_OPTIONS)}
    try:
        settings = ScenarioSettings.model_validate(given | {"generator": "academy"})
    except ValidationError as error:
        raise InputError(*validation_problems(error, ScenarioSettings)) from None
    return GeneratedScenarios(settings, arguments["format"])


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


def _is_generated_set(suffix: str, stream: IO[bytes]) -> bool:
    """Return whether a file's first rows are the generator's, so that it may be replaced."""
    import pyarrow.parquet as pq

    try:
        if suffix == ".csv":
            rows = pl.read_csv(b"".join(islice(stream, ROWS_TO_RECOGNISE)), infer_schema_length=None)
        else:
            rows = pl.DataFrame(next(pq.ParquetFile(stream).iter_batches(ROWS_TO_RECOGNISE)))
    except (ValueError, StopIteration, pl.exceptions.PolarsError):
        return False
    if rows.schema != pl.Schema(dict.fromkeys(KEYS, pl.Int64) | dict.fromkeys(SERIES, pl.Float64)):
        return False
    yields = {name: rows[name].to_numpy() for name in list(TENORS)[-3:]}
    return bool(is_generated(rows["month"].to_numpy(), yields))
