"""Take scenarios from NumPy arrays, with a row for each scenario and a column for each projection month."""

from collections.abc import Collection, Mapping

import numpy as np

from seriatim.inputs.scenarios.measure import OF_SAMPLE, role_of
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.inputs.scenarios.source import (
    Floats,
    Scenarios,
    ScenarioSource,
    check_units,
    impossible_values,
    is_yield,
)
from seriatim.io.faults import Faults
from seriatim_kernels.esg.rates import TENORS, is_generated


class ScenarioArrays(ScenarioSource):
    """Column t of an array holds the yield that opens month t, or the return that is earned in it."""

    def __init__(self, settings: ScenarioSettings) -> None:
        assert settings.arrays
        super().__init__("scenarios.arrays", tuple(settings.arrays), settings)
        self._arrays: dict[str, Floats] = settings.arrays

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        faults, series, count = Faults(), {}, len(self._arrays[self.series[0]])
        for name, month in needs.items():
            if role_of(name) in OF_SAMPLE:
                series[name] = self._arrays[name].T
                continue
            where, is_fund = f"{self.name}.{name}", name in funds
            months = month + (not is_fund)
            values = self._arrays[name][:, :months]
            if values.shape[1] < months and not self._settings.extend:
                faults.note(
                    f"{where} has {values.shape[1]:,} columns, but the valuation needs {months:,} months. "
                    'Give a row for each scenario and a column for each month, or add "extend": "flat"'
                )
            rules = [(~np.isfinite(values), "is not a number"), *impossible_values(name, is_fund, values)]
            for broken, problem in rules:
                if broken.any():
                    row, column = np.argwhere(broken)[0]
                    cell = f"{where}[{row}, {column}], which is {values[row, column]:g},"
                    faults.note(f"{cell} {problem} ({broken.sum():,} of the values that are needed)")
            if is_yield(name) and _seems_transposed(self._arrays[name]):
                faults.note(
                    f"{where} seems to have a row for each month, as its first row is level; transpose it"
                )
            # A fund's return belongs to the month that it ends, and month 0 has none.
            series[name] = np.ascontiguousarray(np.vstack([np.zeros((int(is_fund), count)), values.T]))
            if not faults:
                check_units(where, name, is_fund, series[name], faults)
        faults.raise_if_any()
        return Scenarios(np.arange(1, count + 1, dtype=np.int64), series, illustrative=self._is_generated())

    def _is_generated(self) -> bool:
        paths = {
            name: self._arrays[name][0] for name in [name for name in TENORS if name in self.series][-3:]
        }
        if len(paths) < 3:
            return False
        months = min(map(len, paths.values()))
        return bool(
            is_generated(np.arange(months * 1.0), {name: path[:months] for name, path in paths.items()})
        )


def _seems_transposed(yields: Floats) -> bool:
    """Return whether the first row alone is level, as the yields of the valuation date are."""
    is_level = np.ptp(yields, axis=1) == 0
    return len(yields) >= 12 and is_level[0] and not is_level[1:].any() and bool(np.ptp(yields[:, 0]) > 0)
