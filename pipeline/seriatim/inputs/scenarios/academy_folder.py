"""Read the Academy's layout: a file for each series, a row for each scenario and a column for each step."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath

import numpy as np

from seriatim.errors import InputError, suggestion
from seriatim.inputs.scenarios import source
from seriatim.inputs.scenarios.measure import role_of
from seriatim.inputs.scenarios.settings import MAX_SCENARIOS, ScenarioSettings
from seriatim.inputs.scenarios.source import Floats, RawRows, Scenarios, ScenarioSource, is_yield
from seriatim.io import storage
from seriatim.io.cells import Kind, infer_format
from seriatim.io.faults import Faults
from seriatim.io.files import File
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.tables import open_parts, read_header
from seriatim.io.writing import scratch_folder
from seriatim_kernels.esg.paths import SERIES

WORKBOOK_NAMES = {"int": "intl", "intgov": "itgvt"}
MONTHS_IN_STEP = {"monthly": 1, "quarterly": 3, "semiannual": 6, "annual": 12}
STEPS_TO_JUDGE = 60  # This many are enough to tell monthly factors from cumulative ones.


def is_academy_folder(path: str, files: list[File]) -> bool:
    """Return whether a folder has files such as US.csv. A lone small.csv may be just a small file."""
    is_named = any(_series_name(file.name) in (*SERIES, *WORKBOOK_NAMES) for file in files)
    return is_named and files[0].location != storage.absolute(path)


class AcademyFolder(ScenarioSource):
    """A folder of files that have no headers or ids, and give funds as growth factors."""

    def __init__(self, name: str, settings: ScenarioSettings, format: FileFormat, files: list[File]) -> None:
        self._files = _files_by_series(name, files, settings.series)
        super().__init__(name, tuple(self._files), settings)
        self._format = format
        self._cumulative = settings.fund_values == "cumulative"
        self._step = MONTHS_IN_STEP[_step(name, settings)]

    def files(self) -> list[str]:
        return list(dict.fromkeys(file.location for file in self._files.values()))

    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        wanted = dict(needs) or {next(filter(is_yield, self.series), self.series[0]): 0}
        if funds and "us" in self._files:
            wanted.setdefault("us", 0)  # A money fund alone is too smooth to show how factors are given.
        faults, series, shapes = Faults(), {}, {}
        for name, month in wanted.items():
            file = self._files[name]
            header = read_header(file.location, format=self._format, header=False)
            steps = max(-(-month // self._step), 0 if is_yield(name) else STEPS_TO_JUDGE)
            values = self._read_file(name, header[: steps + 1], faults)
            shapes[file.name] = (values.shape[1], len(header))
            if faults:
                continue
            if is_yield(name):
                series[name] = _monthly_yields(values, self._step)
            else:
                _check_factors(file.name, values, self._cumulative, faults)
                series[name] = _monthly_returns(values, self._step, self._cumulative)
            if not faults:
                source.check_units(file.name, name, not is_yield(name), series[name], faults)
        if len(set(shapes.values())) > 1:
            sizes = "; ".join(f"{file} has {rows:,} by {width:,}" for file, (rows, width) in shapes.items())
            faults.note(f"{self.name}: the files differ in rows or columns ({sizes}); take all from one run")
        faults.raise_if_any()

        note = (
            f"The scenarios step {self._step} months at a time. Within a step, yields move in a straight "
            "line and funds grow evenly, so the swings between steps are missed."
        )
        count, _ = next(iter(shapes.values()))
        return Scenarios(np.arange(1, count + 1, dtype=np.int64), series, (note,) if self._step > 1 else ())

    def _read_file(self, name: str, columns: list[str], faults: Faults) -> Floats:
        """Return the first columns of a file, by [step, scenario]."""
        path, format, keep = self._files[name].location, self._format, set(columns)
        with scratch_folder() as staging:
            [part] = open_parts(path, label=name, staging=staging, format=format, header=False, keep=keep)
            if part.rows > MAX_SCENARIOS:
                raise InputError(f"{part.name} has more than the limit of {MAX_SCENARIOS:,} scenarios")
            if not part.rows:
                raise InputError(f"{part.name} has no rows, so no scenarios")
            [reader] = infer_format([part], dict.fromkeys(columns, Kind.NUMBER), self._format)
            batches = source.read_batches(part, reader, columns, faults)
            return np.hstack([self._checked_values(name, batch, columns) for batch in batches])

    def _checked_values(self, name: str, batch: RawRows, columns: list[str]) -> Floats:
        values = np.array([batch.numbers(column) for column in columns])
        for column, cells in zip(columns, values, strict=True):
            if is_yield(name):
                rules = source.impossible_values(name, False, cells)
            elif column == columns[0]:
                problem = "is not 1, as a fund's first column is; remove any header or ids"
                rules = [(abs(cells - 1) > 0, problem)]
            elif self._cumulative:
                rules = [(cells <= 0, "is not above 0, as a cumulative factor is")]
            else:
                rules = [(cells < 0, "is negative; give growth factors, such as 0.98 for a fall of 2%")]
            for broken, problem in rules:
                batch.report(column, cells, broken, problem)
        return values


def _series_name(file: str) -> str:
    return column_name(PurePath(file).name.partition(".")[0])


def _files_by_series(folder: str, files: list[File], mapping: Mapping[str, Sequence[str]]) -> dict[str, File]:
    stems: dict[str, File] = {}
    for file in files:
        if (other := stems.setdefault(_series_name(file.name), file)) is not file:
            raise InputError(f"{folder}: {other.name} and {file.name} are the same series; keep one")
    stems.pop("ust", None)  # UST.csv repeats the yields in another layout.
    found = {short: stems[stem] for stem, short in WORKBOOK_NAMES.items() if stem in stems} | stems
    for name, places in mapping.items():
        if len(places) > 1 or _series_name(places[0]) not in stems:
            hint = suggestion(_series_name(places[0]), stems)
            raise InputError(f"scenarios.series.{name} must name one file of {folder}: {hint}")
        found[name] = stems[_series_name(places[0])]
    for name in filter(role_of, found):
        raise InputError(
            f"{folder}: this layout has no {role_of(name)}s; give one table, with a column {name}"
        )
    if not found:
        raise InputError(f"{folder}: UST.csv is not read; export a file for each tenor, such as UST_1y.csv")
    return found


def _step(folder: str, settings: ScenarioSettings) -> str:
    if settings.fund_values is None:
        raise InputError(
            f"{folder} looks like the Academy's layout, which does not say how funds are given. Under "
            '[scenarios], set fund_values = "monthly" for the growth factors of the 2005 pre-packaged set, '
            'or fund_values = "cumulative", with step, for the wealth factors of the Academy\'s workbook. '
            'If its files have scenario and month columns, set layout = "seriatim" instead'
        )
    if settings.fund_values == "monthly":
        if settings.step not in (None, "monthly"):
            raise InputError(f'scenarios: fund_values = "monthly" cannot go with step = "{settings.step}"')
        return "monthly"
    if settings.step is None:
        raise InputError(
            f"{folder}: the files do not say how far apart their columns are. Under [scenarios], set "
            'step = "monthly", "quarterly", "semiannual" or "annual", as chosen in the Academy\'s workbook'
        )
    return settings.step


def _monthly_yields(yields: Floats, step: int) -> Floats:
    """Return monthly yields, on a straight line from each step's yield to the next."""
    share = (np.arange(step) / step)[:, None]
    between = yields[:-1, None] + share * np.diff(yields, axis=0)[:, None]
    return np.vstack([between.reshape(-1, yields.shape[1]), yields[-1]])


def _monthly_returns(factors: Floats, step: int, cumulative: bool) -> Floats:
    """Return monthly returns that are level within each step, with zeros for month 0."""
    growth = factors[1:] / factors[:-1] if cumulative else factors[1:]
    return np.vstack([np.zeros(factors.shape[1]), np.repeat(growth ** (1 / step) - 1, step, axis=0)])


def _check_factors(file: str, factors: Floats, cumulative: bool, faults: Faults) -> None:
    """Catch a wrong `fund_values`: monthly factors jump around 1, and cumulative ones wander from it."""
    if len(factors) < 9 or factors.size < 60:
        return
    levels = np.log(np.maximum(factors[1:], 0.01))
    movement, distance = np.mean(np.diff(levels, axis=0) ** 2), np.mean(levels**2)
    if cumulative and movement > distance:
        faults.note(f'{file}: these factors look monthly, not cumulative; set fund_values = "monthly"')
    if not cumulative and 0 < movement < 0.4 * distance and distance > 0.03**2:
        faults.note(f'{file}: these factors look cumulative, not monthly; set fund_values = "cumulative"')
