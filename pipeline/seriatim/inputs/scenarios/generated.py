"""Scenarios from the Academy generator."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.inputs.scenarios.source import Floats, Scenarios, ScenarioSource
from seriatim.io import storage
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.files import locate
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source, read_table
from seriatim_kernels.esg.paths import SERIES, generate_paths, sixteen_paths
from seriatim_kernels.esg.rates import MEAN_REVERSION_POINT, TENORS, YIELD_FLOOR

COLUMNS = dict.fromkeys(["tenor_years", "yield"], Kind.NUMBER)

LONGEST_TENOR = 100

YIELD_RANGE = (-0.05, 0.25)


def read_curve(source: Source, format: FileFormat) -> tuple[dict[str, float], list[str]]:
    """The yield at each of the generator's tenors, and notes on any that the curve did not give."""
    faults = Faults()
    rows = read_table(source, COLUMNS, label="the curve", required=COLUMNS, faults=faults, format=format)
    faults.raise_if_any()
    if rows.is_empty():
        name = storage.redact(source) if isinstance(source, str) else "the curve"
        raise InputError(f"{name}: has no rows; give a tenor_years and a yield in each")
    _check_rows(rows, faults)

    tenors, yields = rows.sort("tenor_years").select(*COLUMNS).to_numpy().T
    curve = {name: float(np.interp(tenor, tenors, yields)) for name, tenor in TENORS.items()}
    if curve["ust_20y"] <= 0:
        raise InputError(
            f"{rows['_file'][0]}: the 20-year yield is {curve['ust_20y']:g}, but the Academy generator "
            "takes its logarithm; give one above 0, or use a scenario file"
        )
    notes = []
    if absent := [f"{tenor:g}" for tenor in TENORS.values() if tenor not in tenors]:
        notes.append(
            f"The curve has no yield at {', '.join(absent)} years: "
            "it is taken as straight between its tenors, and flat beyond them."
        )
    if min(curve.values()) < YIELD_FLOOR:
        notes.append(f"The generator floors yields at {YIELD_FLOOR:.2%}, those of the starting curve too.")
    return curve, notes


def _check_rows(rows: pl.DataFrame, faults: Faults) -> None:
    tenor, rate = pl.col("tenor_years"), pl.col("yield")
    rules = [
        ("tenor_years", tenor.is_null(), "is blank; give the tenor"),
        (
            "tenor_years",
            (tenor <= 0) | (tenor > LONGEST_TENOR),
            "is not a tenor in years, such as 0.25 or 30",
        ),
        ("tenor_years", tenor.is_not_null() & tenor.is_duplicated(), "is given more than once; keep one"),
        ("yield", rate.is_null(), "is blank; give the yield, or remove the row"),
        (
            "yield",
            ~rate.is_between(*YIELD_RANGE),
            "looks like a percent; write 4.25% as 0.0425 or with its %",
        ),
    ]
    faults.add_violations(rows, rules)
    faults.raise_if_any()


BATCH_ROWS = 250_000  # scenario-months at a time; each takes 14 random numbers


class GeneratedScenarios(ScenarioSource):
    def __init__(self, settings: ScenarioSettings, format: FileFormat) -> None:
        assert settings.years
        super().__init__(f"the generated set (years = {settings.years})", SERIES, bool(settings.extend))
        self._count, self._seed, self.months = settings.count or 0, settings.seed or 0, 12 * settings.years
        self._curve_source = settings.curve
        self._curve, self.notes = read_curve(settings.curve, format)
        self._mean_reversion_point = settings.mean_reversion_point or MEAN_REVERSION_POINT
        if settings.mean_reversion_point is None:
            self.notes.append(
                f"The 20-year yield reverts to {MEAN_REVERSION_POINT:.2%}, the default mean_reversion_point."
            )

    def files(self) -> list[str]:
        return (
            [file.location for file in locate(self._curve_source)]
            if isinstance(self._curve_source, str)
            else []
        )

    def batches(self, series: Iterable[str], months: int) -> Iterator[tuple[range, dict[str, Floats]]]:
        """The numbers and paths of a few scenarios at a time."""
        size = min(BATCH_ROWS // (months + 1), 5_000)
        curve, names = tuple(self._curve.items()), tuple(series)
        for first in range(1, self._count + 1, size):
            ids = range(first, min(first + size, self._count + 1))
            yield ids, _paths(curve, ids, months, self._seed, self._mean_reversion_point, names)

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        self._check_length(needs, self.months)
        series = {name: np.empty((min(month, self.months) + 1, self._count)) for name, month in needs.items()}
        if series:
            for ids, paths in self.batches(series, max(map(len, series.values())) - 1):
                for name, whole in series.items():
                    whole[:, ids.start - 1 : ids.stop - 1] = paths[name][: len(whole)]
        numbers = np.arange(1, self._count + 1, dtype=np.int64)
        return Scenarios(numbers, series, tuple(self.notes), illustrative=True)


@functools.lru_cache(maxsize=2)
def _paths(
    curve: tuple[tuple[str, float], ...],
    ids: range,
    months: int,
    seed: int,
    mean_reversion_point: float,
    series: tuple[str, ...],
) -> dict[str, Floats]:
    """A notebook values a block on the same scenarios again and again. Nothing else decides the paths."""
    paths = generate_paths(dict(curve), ids, months, seed, mean_reversion_point, series)
    for path in paths.values():
        path.flags.writeable = False
    return paths


class SixteenScenarios(GeneratedScenarios):
    """Illustrative paths in the patterns of VM-20's exclusion test."""

    def __init__(self, settings: ScenarioSettings, format: FileFormat) -> None:
        super().__init__(settings.model_copy(update={"count": 16}), format)

    def batches(self, series: Iterable[str], months: int) -> Iterator[tuple[range, dict[str, Floats]]]:
        yield range(1, 17), sixteen_paths(self._curve, months, self._mean_reversion_point, series)
