"""Define a set of scenarios, the interface of its sources, and the checks that those sources share.

The checks catch values in the wrong units, while they let through any stress that someone might intend.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError, suggestion
from seriatim.inputs.scenarios import measure
from seriatim.inputs.scenarios.measure import OF_SAMPLE, PAIR, WEIGHT, role_of, rolled_deflators
from seriatim.inputs.scenarios.settings import MAX_MONTHS, ScenarioSettings
from seriatim.io.cells import Kind, Reader
from seriatim.io.faults import Faults, faulty_cells
from seriatim.io.files import locate
from seriatim.io.parts import ROW, Part
from seriatim_kernels.assets.accounts import bond_equivalent_growth
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.products.features.indexing import PRESCRIBED_RETURN
from seriatim_kernels.reserves.cte import Sample

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

BATCH_CELLS = 1_000_000

ONE_YEAR_YIELD = "ust_1y"
YIELD_RANGE = (-0.5, 1.0)  # Every yield lies strictly within this range.
MEDIAN_YIELD_RANGE = (-0.2, 0.3)
HIGHEST_RETURN = 3.0
HIGHEST_USUAL_RETURN = 0.2


def is_yield(series: str) -> bool:
    return series.startswith("ust_")


@dataclass(frozen=True, eq=False, repr=False)
class Scenarios:
    """A set of scenarios. Each series is by [month from 0, position in `ids`]. A weight has one row."""

    ids: NDArray[np.int64]
    series: dict[str, Floats]
    notes: tuple[str, ...] = ()  # These say what was assumed, for the run to print.
    illustrative: bool = False  # The scenarios are known not to be the NAIC's.
    funds: tuple[str, ...] = ()  # These series are returns.
    generator: ScenarioSettings | None = None  # These settings, whose curve is a frame, give the set again.

    @property
    def is_risk_neutral(self) -> bool:
        """Return whether the scenarios are for a price, so that yields, funds and deflators must agree."""
        return DEFLATOR in self.series

    @property
    def sample(self) -> Sample:
        """Return the weights and antithetic pairs, which every statistic over the scenarios needs."""
        return Sample(*(self.series[name][0] if name in self.series else None for name in OF_SAMPLE))

    def held_flat(self, needs: Mapping[str, int], funds: Collection[str]) -> Self:
        """Return the set with each short series extended to the month needed, or itself if none is short.

        Funds earn the last 1-year yield, deflators discount at it, and other series keep their last values.
        """
        longer = {}
        for name, month in needs.items():
            if name in self.series and month >= len(path := self.series[name]):
                later = np.broadcast_to(path[-1], (month + 1 - len(path), path.shape[1]))
                if name in funds or role_of(name) == DEFLATOR:
                    growth = np.ones_like(later) * bond_equivalent_growth(self.series[ONE_YEAR_YIELD][-1], 0)
                    later = growth - 1 if name in funds else later / np.cumprod(growth, axis=0)
                longer[name] = np.vstack([path, later])
        return replace(self, series=self.series | longer) if longer else self

    def __repr__(self) -> str:
        held = ", ".join(f"{name} to month {len(path) - 1}" for name, path in self.series.items())
        return f"<Scenarios: {len(self.ids):,} of {held or 'no series'}>"


class ScenarioSource(ABC):
    """Scenarios that have been opened but not yet read. `series` names the series that they offer."""

    def __init__(self, name: str, series: tuple[str, ...], settings: ScenarioSettings) -> None:
        self.name, self.series, self._settings = name, series, settings

    def files(self) -> list[str]:
        """Return the locations of the user's files."""
        source = self._settings.curve if self._settings.generator else self._settings.path
        return [file.location for file in locate(source)] if isinstance(source, str) else []

    @abstractmethod
    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        """Return each series, checked, through the month needed or the source's last, whichever is sooner."""

    def load(self, needs: Mapping[str, int], funds: Collection[str] = ()) -> Scenarios:
        """Return months 0 to `needs[name]` of each series. The `funds` are returns, with 0 in month 0."""
        if PRESCRIBED_RETURN in needs:  # It is 0 until `load_deterministic` fills it in.
            read = self.load({name: needs[name] for name in needs if name != PRESCRIBED_RETURN}, funds)
            none = np.zeros((needs[PRESCRIBED_RETURN] + 1, len(read.ids)))
            return replace(read, series=read.series | {PRESCRIBED_RETURN: none})
        self._check_needs(needs, funds)
        roles = self._roles()
        wanted = {name: month for name, month in needs.items() if name != DEFLATOR}
        if deflator := self._deflator(roles[DEFLATOR], is_needed=DEFLATOR in needs):
            wanted[deflator] = needs[DEFLATOR]
        read = self._through(wanted, funds, [name for role in OF_SAMPLE for name in roles[role]])

        series, notes = {name: read.series[name] for name in needs if name != DEFLATOR}, read.notes
        for role in OF_SAMPLE:
            if names := [name for name in roles[role] if role == PAIR or measure.varies(read.series[name])]:
                measure.require_plain(self.name, role, names)
                series[role] = measure.per_scenario(
                    f"{self.name}, {names[0]}", read.series[names[0]], read.ids
                )
                notes += (f"The scenarios are weighted by {names[0]}.",) * (role == WEIGHT)
        scenarios = replace(read, series=series, notes=notes, funds=tuple(sorted(funds)))
        if deflator:
            series[DEFLATOR], where = read.series[deflator], f"{self.name}, {deflator},"
            measure.check_deflators(where, series[DEFLATOR], series[ONE_YEAR_YIELD], scenarios.sample)
        elif DEFLATOR in needs:
            if read.illustrative:
                raise InputError(f"{self.name} comes from the Academy generator, so it is not risk-neutral.")
            series[DEFLATOR] = rolled_deflators(series[ONE_YEAR_YIELD][: needs[DEFLATOR]])
        return scenarios

    def _roles(self) -> dict[str, list[str]]:
        """Return the series that may have each role. One that the settings name has no rival."""
        return {
            role: [role]
            if role in self._settings.series
            else [name for name in self.series if role_of(name) == role]
            for role in measure.SPELLINGS
        }

    def _deflator(self, offered: list[str], is_needed: bool) -> str | None:
        """Return the series of deflators to read, if any. Refuse scenarios that do not suit the standard."""
        declared = self._settings.risk_neutral
        if not is_needed and (declared or (offered and declared is None)):
            remedy = "" if self._settings.generator else " If it is real-world, set risk_neutral = false."
            raise InputError(
                f"{self.name} is taken as risk-neutral{f', as it has {offered[0]}' if offered else ''}, and "
                'so gives no reserve. For a price, give each segment standard = "market_consistent".' + remedy
            )
        if not is_needed:
            return None
        if offered := offered or list(filter(measure.DISCOUNT.fullmatch, self.series)):
            measure.require_plain(self.name, DEFLATOR, offered)
            return offered[0]
        if not declared:
            raise InputError(
                f'{self.name} has no {DEFLATOR}, which a price needs. Use generator = "hull_white", or give '
                "scenarios with deflators. If yours are risk-neutral, and funds are expected to earn "
                f"{ONE_YEAR_YIELD}, set risk_neutral = true to discount at that yield."
            )
        return None

    def _through(self, needs: Mapping[str, int], funds: Collection[str], others: Sequence[str]) -> Scenarios:
        """Return the series, extended to the months needed, and the `others` as far as they go."""
        wanted = dict.fromkeys(others, max(needs.values(), default=0)) | dict(needs)
        fund_months = [month for name, month in needs.items() if name in funds]
        if self._settings.extend and fund_months and ONE_YEAR_YIELD in self.series:
            wanted[ONE_YEAR_YIELD] = max(wanted.get(ONE_YEAR_YIELD, 0), *fund_months)
        read = self._read(wanted, funds)

        series = read.series | {name: read.series[name][: month + 1] for name, month in needs.items()}
        short = [name for name, month in needs.items() if len(series[name]) <= month]
        if not short:
            return replace(read, series=series)
        ends = {name: len(series[name]) - 1 for name in short}
        self._check_length({name: needs[name] for name in short}, end := min(ends.values()))
        if ONE_YEAR_YIELD not in read.series and any(name in funds or role_of(name) for name in short):
            raise InputError(f'{self.name} has no {ONE_YEAR_YIELD}, which funds earn under extend = "flat"')
        longer = read.held_flat(needs, funds).series
        series |= {name: longer[name] for name in short}
        extension = (
            f"The scenarios end at month {end:,} and are extended to month {max(needs.values()):,}: "
            "yields stay at their last values, and funds earn the last 1-year yield."
        )
        return replace(read, series=series, notes=(*read.notes, extension))

    def _check_needs(self, needs: Mapping[str, int], funds: Collection[str]) -> None:
        problems = []
        for name in (name for name in needs if name not in (*self.series, DEFLATOR)):
            hint = suggestion(name, self.series)
            if is_yield(name):  # ust_10y is the nearest spelling of ust_1y, but no substitute for it.
                hint = "add it, or say where it is under [scenarios.series]"
            problems.append(f"{self.name} has no series {name}, which the valuation needs: {hint}")
        for name in filter(is_yield, funds):
            problems.append(f"{name} is a Treasury yield, not a fund's return: name a fund of {self.name}")
        for name in (name for name in needs if role_of(name) and (name != DEFLATOR or name in funds)):
            problems.append(
                f"{name} is taken for the scenarios' {role_of(name)}s; rename it if it is not that"
            )
        if (months := max(needs.values(), default=0)) > MAX_MONTHS:
            problems.append(
                f"the valuation needs {months:,} months of scenarios, past the limit of {MAX_MONTHS:,}: "
                "set projection_years to stop sooner"
            )
        if problems:
            raise InputError(*problems)

    def _check_length(self, needs: Mapping[str, int], last: int) -> None:
        months = max(needs.values(), default=0)
        if months > last and not self._settings.extend:
            names = ", ".join(name for name in needs if needs[name] == months)
            raise InputError(
                f"{self.name} ends at month {last:,}, but the valuation needs {months:,} months of {names}. "
                f"Give {-(-months // 12)}-year scenarios, "
                'set extend = "flat" in their table to hold the last yields from there, '
                "or set projection_years at the top of the valuation file to stop sooner"
            )


@dataclass(frozen=True)
class RawRows:
    """Some rows of a scenario file, which are converted to numbers a column at a time."""

    reader: Reader
    cells: pl.DataFrame
    faults: Faults

    def where(self, wanted: Mask) -> Self:
        return replace(self, cells=self.cells.filter(wanted))

    def numbers(self, column: str, may_be_blank: bool = False) -> Floats:
        """Return a column, with NaN and a fault for each cell that is not a number."""
        reader = replace(self.reader, kinds={column: Kind.NUMBER})
        raw = self.cells.select(ROW, column)
        typed = reader.typed(raw)
        values: Floats = typed[column].to_numpy()
        if typed[column].has_nulls():
            unreadable = reader.unreadable(raw, typed)
            self.faults.add(unreadable)
            blank = np.isnan(values) & ~np.isin(raw[ROW].to_numpy(), unreadable["row"].to_numpy())
            self.report(column, values, blank & (not may_be_blank), "is blank; give a number")
        return values

    def report(self, column: str, values: Floats | pl.Series, broken: Mask, problem: str) -> None:
        """Add a fault for each row in which `broken` is true."""
        if broken.any():
            rows = self.cells.select(ROW, pl.Series(column, values, nan_to_null=True)).filter(broken)
            self.faults.add(faulty_cells(rows, column, problem, file=self.reader.file))


def read_batches(part: Part, reader: Reader, columns: Sequence[str], faults: Faults) -> Iterator[RawRows]:
    size = max(BATCH_CELLS // len(columns), 50_000)
    return (RawRows(reader, cells, faults) for cells in part.batches(columns, size))


def impossible_values(name: str, is_fund: bool, values: Floats) -> list[tuple[Mask, str]]:
    """Return, for each rule, which values break it and what to tell the user."""
    if is_fund:
        hint = "give the month's total return as a decimal, such as 0.012 for 1.2%"
        return [
            (values < -1, f"is a return below -100%, so perhaps a percent; {hint}"),
            (values > HIGHEST_RETURN, f"is a return above 300%, so perhaps a percent or an index; {hint}"),
        ]
    if is_yield(name):
        outside = (values <= YIELD_RANGE[0]) | (values >= YIELD_RANGE[1])
        return [(outside, "looks like a percent; give yields as decimals, such as 0.0425 for 4.25%")]
    return []


def check_units(where: str, name: str, is_fund: bool, path: Floats, faults: Faults) -> None:
    """Check a series as a whole, since 0.9 could be one month's return but not every month's."""
    sample = path[:, :1000]
    if is_fund:
        returns = sample[1:]
        enough = len(returns) >= 6 or len(np.unique(returns)) >= 10
        if enough and np.mean(returns > HIGHEST_USUAL_RETURN) > 0.75:
            faults.note(
                f"{where}: a typical monthly return is {np.median(returns):.4g}, so these look like growth "
                "factors or percents; give returns as decimals, such as 0.012 for 1.2% or a factor of 1.012"
            )
    elif is_yield(name) and not MEDIAN_YIELD_RANGE[0] <= np.median(sample) <= MEDIAN_YIELD_RANGE[1]:
        faults.note(
            f"{where}: a typical yield is {np.median(sample):.4g}, so these look like percents; "
            "give yields as decimals, such as 0.0425 for 4.25%"
        )
