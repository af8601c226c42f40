"""Catch values in the wrong units, while letting through any stress that someone might mean."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError, suggestion
from seriatim.io.faults import Faults

Floats = NDArray[np.float64]


MAX_SCENARIOS = 100_000

MAX_YEARS = 150

MAX_MONTHS = 12 * MAX_YEARS

ONE_YEAR_YIELD = "ust_1y"


def is_yield(series: str) -> bool:
    return series.startswith("ust_")


@dataclass(frozen=True, eq=False, repr=False)
class Scenarios:
    """Each series by [month from 0, scenario], in the order of `ids`. `notes` are for the run to print."""

    ids: NDArray[np.int64]
    series: dict[str, Floats]
    notes: tuple[str, ...] = ()
    illustrative: bool = False
    """Whether they are known not to be the NAIC's, as those from Seriatim's generator are."""

    def __repr__(self) -> str:
        held = ", ".join(f"{name} to month {len(path) - 1}" for name, path in self.series.items())
        return f"<Scenarios: {len(self.ids):,} of {held or 'no series'}>"


class ScenarioSource(ABC):
    """Scenarios that are opened but not yet read. `series` holds the names on offer."""

    def __init__(self, name: str, series: tuple[str, ...], extend: bool) -> None:
        self.name = name
        self.series = series
        self._extend = extend

    @abstractmethod
    def files(self) -> list[str]:
        """The locations of the user's files."""

    @abstractmethod
    def _read(self, needs: Mapping[str, int], funds: Collection[str]) -> Scenarios:
        """Checked values of each series, through the month needed or the source's last, if that is sooner."""

    def load(self, needs: Mapping[str, int], funds: Collection[str] = ()) -> Scenarios:
        """Rows 0 to `needs[name]` of each series. Those in `funds` are monthly returns, with 0 in row 0."""
        self._check_needs(needs, funds)
        wanted = dict(needs)
        fund_months = [month for name, month in needs.items() if name in funds]
        if self._extend and fund_months and ONE_YEAR_YIELD in self.series:
            wanted[ONE_YEAR_YIELD] = max(wanted.get(ONE_YEAR_YIELD, 0), *fund_months)
        read = self._read(wanted, funds)

        series = {name: read.series[name][: month + 1] for name, month in needs.items()}
        short = [name for name, month in needs.items() if len(series[name]) <= month]
        if not short:
            return replace(read, series=series)
        last = len(series[short[0]]) - 1
        self._check_length(needs, last)
        for name in short:
            held = self._last_monthly_yield(read) if name in funds else series[name][last]
            series[name] = np.vstack([series[name], np.broadcast_to(held, (needs[name] - last, len(held)))])
        extension = (
            f"The scenarios end at month {last:,} and are extended to month {max(needs.values()):,}: "
            "yields stay at their last values, and funds earn the last 1-year yield."
        )
        return replace(read, series=series, notes=(*read.notes, extension))

    def _last_monthly_yield(self, read: Scenarios) -> Floats:
        if ONE_YEAR_YIELD not in read.series:
            raise InputError(f'{self.name} has no {ONE_YEAR_YIELD}, which funds earn under extend = "flat"')
        monthly: Floats = (1 + read.series[ONE_YEAR_YIELD][-1] / 2) ** (1 / 6) - 1
        return monthly

    def _check_needs(self, needs: Mapping[str, int], funds: Collection[str]) -> None:
        problems = [
            f"{self.name} has no series {name}, which the valuation needs: {self._hint(name)}"
            for name in needs
            if name not in self.series
        ]
        problems += [
            f"{name} is a Treasury yield, not a fund's monthly return: name a fund of {self.name}"
            for name in funds
            if is_yield(name)
        ]
        if (months := max(needs.values(), default=0)) > MAX_MONTHS:
            problems.append(
                f"the valuation needs {months:,} months of scenarios, past the limit of {MAX_MONTHS:,}: "
                "set projection_years to stop sooner"
            )
        if problems:
            raise InputError(*problems)

    def _hint(self, name: str) -> str:
        # ust_10y is the nearest spelling of ust_1y, but no substitute for it.
        if is_yield(name):
            return "add it, or say where it is under [scenarios.series]"
        return suggestion(name, self.series)

    def _check_length(self, needs: Mapping[str, int], last: int) -> None:
        months = max(needs.values(), default=0)
        if months > last and not self._extend:
            names = ", ".join(name for name in needs if needs[name] == months)
            raise InputError(
                f"{self.name} ends at month {last:,}, but the valuation needs {months:,} months of {names}. "
                f"Give {-(-months // 12)}-year scenarios, "
                'set extend = "flat" in their table to hold the last yields from there, '
                "or set projection_years at the top of the valuation file to stop sooner"
            )


YIELD_RANGE = (-0.5, 1.0)  # for any one month, exclusive

USUAL_YIELD_RANGE = (-0.2, 0.3)  # for the median

HIGHEST_RETURN = 3.0

HIGHEST_USUAL_RETURN = 0.2


def impossible_values(name: str, is_fund: bool, values: Floats) -> list[tuple[NDArray[np.bool_], str]]:
    """The values that break each rule, and what to tell the user."""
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
    """Judge a series as a whole, since 0.9 could be one month's return but not every month's."""
    sample = path[:, :1000]
    if is_fund:
        returns = sample[1:]
        enough = len(returns) >= 6 or len(np.unique(returns)) >= 10
        if enough and np.mean(returns > HIGHEST_USUAL_RETURN) > 0.75:
            faults.note(
                f"{where}: a typical monthly return is {np.median(returns):.4g}, so these look like growth "
                "factors or percents; give returns as decimals, such as 0.012 for 1.2% or a factor of 1.012"
            )
    elif is_yield(name) and not USUAL_YIELD_RANGE[0] <= np.median(sample) <= USUAL_YIELD_RANGE[1]:
        faults.note(
            f"{where}: a typical yield is {np.median(sample):.4g}, so these look like percents; "
            "give yields as decimals, such as 0.0425 for 4.25%"
        )
