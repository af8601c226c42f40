"""Scenarios from the Academy generator."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from seriatim.inputs.reading import FileFormat
from seriatim.inputs.reading.locating import locate
from seriatim.inputs.scenarios.curve import read_curve
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.inputs.scenarios.source import Floats, Scenarios, ScenarioSource
from seriatim_kernels.academy import MEAN_REVERSION_POINT, SERIES, generate_paths
from seriatim_kernels.academy.sixteen import sixteen_paths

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
