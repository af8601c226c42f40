"""Generate scenarios from a starting curve: for a valuation, as a frame or as a file."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any, Literal

import numpy as np
import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.scenarios.curves import curve_frame, read_curve
from seriatim.inputs.scenarios.measure import OF_SAMPLE, PAIR
from seriatim.inputs.scenarios.settings import MULTIPLIERS, ScenarioSettings, parse_settings
from seriatim.inputs.scenarios.source import Floats, Scenarios, ScenarioSource
from seriatim.inputs.scenarios.tables import KEYS
from seriatim.io import storage
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.tables import Source
from seriatim.io.writing import Output
from seriatim_kernels.esg.hull_white import DEFLATOR, LONGEST_TENOR, HullWhite, zero_coupon_prices
from seriatim_kernels.esg.paths import SERIES, Academy
from seriatim_kernels.esg.rates import (
    MEAN_REVERSION_POINT,
    TENORS,
    YIELD_FLOOR,
    Curve,
    Points,
    at_tenors,
    is_generated,
)

BATCH_ROWS = 200_000  # A row is one scenario's month, and takes 14 random numbers.
THREADS = min(os.cpu_count() or 1, 4)  # The loops over months hold the GIL, so more would not help.
ROWS_TO_RECOGNISE = 500


def generate_scenarios(
    curve: Source,
    *,
    count: int,
    years: int,
    seed: int,
    curve_date: date | str | None = None,
    mean_reversion_point: float | None = None,
    generator: Literal["academy", "hull_white"] = "academy",
    mean_reversion: float | None = None,
    rate_volatility: float | None = None,
    fund_volatility: Mapping[str, float] | None = None,
    correlations: Mapping[str, Mapping[str, float]] | None = None,
    antithetic: bool | None = None,
    format: FileFormat = DETECT,
) -> pl.DataFrame:
    """Generate Treasury yields and fund returns with the Academy's real-world model, or a risk-neutral one.

    The Academy's scenarios are illustrative. A filing needs the ones that the NAIC publishes.

    Args:
        curve: The starting Treasury curve, as a file or frame with the columns `tenor_years` and `yield`
            in bond-equivalent decimals, or as the daily yields that the Treasury and FRED publish.
        count: The number of scenarios, up to 100,000.
        years: Their length, up to 150 years.
        seed: The seed of the random numbers. More scenarios or years leave the earlier ones unchanged.
        curve_date: The day to take from daily yields. A weekend or holiday gives the business day before.
        mean_reversion_point: The long-run 20-year yield. The default is 0.035.
        generator: "academy", or "hull_white" for risk-neutral scenarios, which take the next five arguments.
        mean_reversion: The speed at which the short rate reverts, per year, such as 0.05.
        rate_volatility: The short rate's annual normal volatility, such as 0.01 for 100 basis points.
        fund_volatility: Each fund's annual lognormal volatility, by the fund's name.
        correlations: Those of each two funds, and any with rates, as in {"us": {"intl": 0.7, "rates": 0.1}}.
        antithetic: Whether each even scenario mirrors the one before it, as it does by default.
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
    generator: Literal["academy", "hull_white"] = "academy",
    mean_reversion: float | None = None,
    rate_volatility: float | None = None,
    fund_volatility: Mapping[str, float] | None = None,
    correlations: Mapping[str, Mapping[str, float]] | None = None,
    antithetic: bool | None = None,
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
    source = _generator(locals())
    if (suffix := PurePath(out).suffix.lower()) not in (".parquet", ".csv"):
        raise InputError(f"{storage.redact(os.fspath(out))}: name a file that ends in .parquet or .csv")
    write = _write_csv if suffix == ".csv" else _write_parquet
    output = Output(out, "set of scenarios", functools.partial(_is_generated_set, suffix), source.files())
    output.write(lambda stream: write(_frames(source), stream))
    return tuple(source.notes)


def regenerate(
    scenarios: Scenarios,
    *,
    curve: Curve | None = None,
    fund_volatility: float = 1.0,
    rate_volatility: float = 1.0,
) -> Scenarios:
    """Generate a run's scenarios again, on the same random numbers.

    Args:
        scenarios: The scenarios of a run that generated them.
        curve: New starting yields by name, such as `ust_1y`. Any other of the ten stays as it is, and a point
            between two of them moves in proportion.
        fund_volatility: A factor on the volatility of the funds' returns.
        rate_volatility: A factor on the volatility of yields.
    """
    if (settings := scenarios.generator) is None:
        raise InputError(
            "This needs a run that generated its scenarios, and this one's came from a file, arrays or an "
            "earlier release. Value the block with a generator under [scenarios]."
        )
    given, factors = dict(settings), (fund_volatility, rate_volatility)
    for key, factor in zip(MULTIPLIERS, factors, strict=True):
        given[key] = float(factor * _or_one(given[key]))
    if curve is not None:
        given["curve"] = curve_frame(_moved(tuple(settings.curve.rows()), curve))
    needs = {name: len(path) - 1 for name, path in scenarios.series.items() if name not in OF_SAMPLE}
    source = GeneratedScenarios(parse_settings(given), DETECT)
    return source.load(needs, [name for name in needs if name in source.funds])


class GeneratedScenarios(ScenarioSource):
    """A source whose scenarios come from the Academy's or the Hull-White generator."""

    def __init__(self, settings: ScenarioSettings, format: FileFormat, on: date | None = None) -> None:
        assert settings.years
        self._count, self.months = settings.count or 0, 12 * settings.years
        curve, self.notes = read_curve(settings.curve, format, settings.curve_date or on)
        self.model: Academy | HullWhite
        if settings.generator == "academy":
            self.model, series = _academy(settings, curve, self.notes), SERIES
        else:
            self.model, series = _hull_white(settings, curve), (*TENORS, DEFLATOR, *settings.funds, PAIR)
        self.funds = [name for name in series if name not in (*TENORS, DEFLATOR, PAIR)]
        super().__init__(f"the generated set (years = {settings.years})", series, settings)

    def batches(self, series: Iterable[str], months: int) -> Iterator[tuple[range, dict[str, Floats]]]:
        """Yield the numbers and paths of a few scenarios at a time."""
        size, names = min(BATCH_ROWS // (months + 1), 5_000), tuple(series)
        batches = [
            range(first, min(first + size, self._count + 1)) for first in range(1, self._count + 1, size)
        ]

        def generate(ids: range) -> tuple[range, dict[str, Floats]]:
            return ids, _paths(self.model, ids, months, names)

        with ThreadPoolExecutor(THREADS) as threads:
            for first in range(0, len(batches), THREADS):
                yield from threads.map(generate, batches[first : first + THREADS])

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        self._check_length({name: month for name, month in needs.items() if name != PAIR}, self.months)
        rows = {name: 1 if name == PAIR else min(month, self.months) + 1 for name, month in needs.items()}
        series = {name: np.empty((count, self._count)) for name, count in rows.items()}
        if series:
            for ids, paths in self.batches(series, max(rows.values()) - 1):
                for name, whole in series.items():
                    whole[:, ids.start - 1 : ids.stop - 1] = paths[name][: len(whole)]
        numbers = np.arange(1, self._count + 1, dtype=np.int64)
        settings = self._settings.model_copy(update={"curve": curve_frame(self.model.curve)})
        is_illustrative = isinstance(self.model, Academy)
        return Scenarios(numbers, series, tuple(self.notes), is_illustrative, generator=settings)


class SixteenScenarios(GeneratedScenarios):
    """Illustrative paths in the patterns of VM-20's exclusion test."""

    model: Academy

    def __init__(self, settings: ScenarioSettings, format: FileFormat, on: date | None = None) -> None:
        super().__init__(settings.model_copy(update={"count": 16}), format, on)

    def batches(self, series: Iterable[str], months: int) -> Iterator[tuple[range, dict[str, Floats]]]:
        yield range(1, 17), self.model.sixteen_paths(months, series)


def _academy(settings: ScenarioSettings, curve: Points, notes: list[str]) -> Academy:
    """Return the Academy's generator, and add what it assumes to the notes."""
    yields = at_tenors(curve)
    if yields["ust_20y"] <= 0:
        raise InputError(
            f"The curve's 20-year yield is {yields['ust_20y']:g}, but the Academy generator "
            "takes its logarithm; give one above 0, or use a scenario file"
        )
    if min(yields.values()) < YIELD_FLOOR:
        notes.append(f"The generator floors yields at {YIELD_FLOOR:.2%}, those of the starting curve too.")
    if (point := settings.mean_reversion_point) is None:
        notes.append(
            f"The 20-year yield reverts to {MEAN_REVERSION_POINT:.2%}, the default mean_reversion_point."
        )
    multipliers = (_or_one(getattr(settings, key)) for key in MULTIPLIERS)
    return Academy(curve, settings.seed or 0, point or MEAN_REVERSION_POINT, *multipliers)


def _hull_white(settings: ScenarioSettings, curve: Points) -> HullWhite:
    assert settings.years and settings.mean_reversion and settings.rate_volatility is not None
    if (impossible := np.isnan(zero_coupon_prices(curve, 12 * settings.years + LONGEST_TENOR))).any():
        raise InputError(
            f"The curve's par yields rise so steeply that money due in {impossible.argmax() // 12 + 1} years "
            "would be worth nothing or less; check them"
        )
    of_funds, of_rates = (_or_one(getattr(settings, key)) for key in MULTIPLIERS)
    return HullWhite(
        curve,
        settings.seed or 0,
        settings.mean_reversion,
        of_rates * settings.rate_volatility,
        tuple((name, of_funds * volatility) for name, volatility in settings.funds.items()),
        tuple(map(tuple, settings.correlation_matrix())),
        antithetic=settings.antithetic is not False,
    )


def _or_one(multiplier: float | None) -> float:
    return 1.0 if multiplier is None else multiplier


def _moved(points: Points, curve: Curve) -> Points:
    """Return the curve with these new yields, and its points between the ten tenors moved in proportion."""
    before, terms = at_tenors(points), list(TENORS.values())
    after = before | dict(curve)
    shifts = [after[name] - before[name] for name in TENORS]
    moved = {term: given + float(np.interp(term, terms, shifts)) for term, given in points}
    return tuple(sorted((moved | {term: after[name] for name, term in TENORS.items()}).items()))


@functools.lru_cache(maxsize=2)
def _paths(model: Academy | HullWhite, ids: range, months: int, series: tuple[str, ...]) -> dict[str, Floats]:
    """Return read-only paths. They are cached, since a notebook uses the same scenarios again and again."""
    paths = model.paths(ids, months, [name for name in series if name != PAIR])
    if PAIR in series and isinstance(model, HullWhite):
        paths[PAIR] = np.broadcast_to([*map(model.draw_of, ids)], (months + 1, len(ids)))
    for path in paths.values():
        path.flags.writeable = False
    return paths


def _generator(arguments: Mapping[str, Any]) -> GeneratedScenarios:
    """Return the generator that the arguments of `generate_scenarios` describe."""
    given = {key: value for key, value in arguments.items() if key in ScenarioSettings.model_fields}
    return GeneratedScenarios(parse_settings(given), arguments["format"])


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
    if rows.columns[: len(TENORS) + 3] == [*KEYS, *TENORS, DEFLATOR] and rows.columns[-1] == PAIR:
        return True
    if rows.schema != pl.Schema(dict.fromkeys(KEYS, pl.Int64) | dict.fromkeys(SERIES, pl.Float64)):
        return False
    yields = {name: rows[name].to_numpy() for name in list(TENORS)[-3:]}
    return bool(is_generated(rows["month"].to_numpy(), yields))
