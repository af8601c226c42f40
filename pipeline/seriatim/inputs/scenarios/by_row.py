"""Tables with one row for each scenario and month: our own layout, and that of the NAIC's GOES."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from seriatim.errors import InputError
from seriatim.inputs.faults import Faults
from seriatim.inputs.reading import FileFormat, Kind, Part, open_parts, settle
from seriatim.inputs.reading.locating import locate
from seriatim.inputs.scenarios.cells import Batch, batches
from seriatim.inputs.scenarios.grid import Grid
from seriatim.inputs.scenarios.settings import ScenarioSettings
from seriatim.inputs.scenarios.source import Floats, Scenarios, ScenarioSource
from seriatim.inputs.scenarios.units import check_units, impossible_values
from seriatim.scratch import scratch_folder

KEYS = ("scenario", "month")

Columns = dict[str, tuple[str, ...]]
"""For each key and series, the columns that add up to it."""


class ScenarioTable(ScenarioSource):
    def __init__(self, name: str, settings: ScenarioSettings, format: FileFormat, columns: Columns) -> None:
        super().__init__(
            name, tuple(series for series in columns if series not in KEYS), bool(settings.extend)
        )
        self._settings, self._format, self._columns = settings, format, columns

    def files(self) -> list[str]:
        source = self._settings.path
        return [file.location for file in locate(source)] if isinstance(source, str) else []

    def _check_step(self, last_month: int) -> None:
        """A column called month can be taken at its word."""

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        keys = [self._columns[key][0] for key in KEYS]
        columns = list(dict.fromkeys([*keys, *(column for name in needs for column in self._columns[name])]))
        faults, grid = Faults(), Grid(self.name, *keys)
        with scratch_folder() as staging:
            parts = self._open(columns, staging)
            readers = settle(parts, dict.fromkeys(columns, Kind.NUMBER), self._format)
            for part, reader in zip(parts, readers, strict=True):
                for batch in batches(part, reader, keys, faults):
                    grid.survey(batch)
            faults.raise_if_any()
            self._check_step(grid.last_month)

            series = {
                name: np.zeros((min(month, grid.last_month) + 1, len(grid.ids)))
                for name, month in needs.items()
            }
            for part, reader in zip(parts, readers, strict=True):
                for batch in batches(part, reader, columns, faults):
                    months, positions = grid.place(batch)
                    for name, path in series.items():
                        wanted = (months >= int(name in funds)) & (months < len(path))
                        values = self._values(batch.where(wanted), name, name in funds)
                        path[months[wanted], positions[wanted]] = values

        grid.check_gaps(first_month=int(all(name in funds for name in needs)), faults=faults)
        faults.raise_if_any()
        for name, path in series.items():
            check_units(
                f"{self.name}, column {' + '.join(self._columns[name])}", name, name in funds, path, faults
            )
        faults.raise_if_any()
        return Scenarios(grid.ids, series)

    def _open(self, columns: list[str], staging: Path) -> list[Part]:
        expected = {column for sources in self._columns.values() for column in sources}
        parts = open_parts(
            self._settings.path,
            label=self.name,
            staging=staging,
            expect=expected,
            format=self._format,
            keep=columns,
        )
        if problems := [
            f"{part.name}: has no column {', '.join(absent)}; give every scenario file the same columns"
            for part in parts
            if (absent := [column for column in columns if column not in part.columns])
        ]:
            raise InputError(*problems[:20])
        if not any(part.rows for part in parts):
            raise InputError(f"{self.name}: has no rows, so no scenarios")
        return parts

    def _values(self, batch: Batch, name: str, is_fund: bool) -> Floats:
        first, *others = map(batch.numbers, self._columns[name])
        values: Floats = sum(others, start=first)
        for broken, problem in impossible_values(name, is_fund, values):
            batch.report(" + ".join(self._columns[name]), values, broken, problem)
        return values
