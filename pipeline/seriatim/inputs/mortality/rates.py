"""Arrange the rows of an assumption table by attained age, and refuse those that would be misread."""

import math
from itertools import product
from statistics import median

import polars as pl

from seriatim.errors import InputError, listed
from seriatim.inputs.assumptions.labels import is_ultimate
from seriatim.inputs.assumptions.reader import TableReference, read_keyed
from seriatim.inputs.mortality.layouts import AGE, DURATION
from seriatim.inputs.mortality.table import (
    CLOSING_AGE,
    LAST_YEAR,
    OLDEST_AGE,
    ByCalendarYear,
    Select,
    Ultimate,
    missing_ages,
)
from seriatim.io.faults import Faults, faulty_cells
from seriatim.io.format import FileFormat
from seriatim_kernels.ir.rows import FIRST_YEAR

AGES_TO_JUDGE = 15  # A table with fewer different rates may be made up for a test, so its size is not judged.
LONG_SELECT = 10  # Over this many years, ageing outweighs selection, so the rates show the ultimate age.

_VALUE, _AGE, _YEAR = pl.col("value"), pl.col("_age"), pl.col("_year")
_CALENDAR = pl.col("_calendar_year")


class RateRows:
    """A table's rates, each with its attained `_age` and its policy `_year`, which is null if ultimate."""

    def __init__(self, layout: TableReference, format: FileFormat, *, is_mortality: bool) -> None:
        self._layout, self._is_mortality, self._faults = layout, is_mortality, Faults()
        self._ages = next(key for key in ("issue_age", "attained_age", AGE) if key in layout.by)
        self._years = next((key for key in ("policy_year", DURATION) if key in layout.by), None)
        # A plain table may mix 2% with 0.02. In others, a cell without the sign may have lost it.
        is_plain = not layout.unit and layout.column in ("q", "rate")
        reference = layout.model_copy(update={"unit": "decimal"}) if is_plain else layout
        self._rows = read_keyed(reference, "q" if is_mortality else "rate", format)
        self._file: str = self._rows["_file"][0]
        self._drop_margins()
        self._set_policy_years()
        self._set_ages()
        self._check_values()

    def by_calendar_year(self) -> ByCalendarYear:
        if self._years:
            raise InputError(f"{self._file} is by both policy year and calendar year; give one or the other")
        return {(age, year): rate for age, year, rate in self._rows.select(_AGE, _CALENDAR, _VALUE).rows()}

    def by_policy_year(self) -> tuple[Ultimate, Select]:
        rates = self._rows.select(_AGE, _YEAR, _VALUE).rows()
        ultimate = {age: rate for age, year, rate in rates if year is None}
        select = {(age, year): rate for age, year, rate in rates if year is not None}
        if self._ages == AGE and (sign := _sign_of_issue_ages(ultimate, select)):
            if not ultimate and max(select)[0] > CLOSING_AGE:  # These are too old to be issue ages.
                last = self._select_years
                raise InputError(
                    f"{self._file} has no ultimate rates, and so nothing for policy year {last + 1}. If "
                    f"those of year {last} are ultimate, leave their policy_year blank. If the table is "
                    'select only, say which age it is by, as in by = ["attained_age", "policy_year"]'
                )
            raise InputError(
                f"{self._file}: age must be the attained age, but the rates seem to be listed by issue age, "
                f'since {sign}. Write {{ file = "{self._file}", by = ["issue_age", "policy_year"] }}, '
                "or the same with attained_age if they are by attained age"
            )
        if gaps := missing_ages({age for age, _, _ in rates}):
            raise InputError(f"{self._file} has no rate for ages {gaps}; give a row for every single age")
        if gaps := missing_ages(set(ultimate)):
            raise InputError(f"{self._file} has no ultimate rate for ages {gaps}; give one for every age")
        if self._ages == "issue_age":  # Otherwise, the ultimate rate would fill the gap.
            cells = product({age - year + 1 for age, year in select}, range(1, self._select_years + 1))
            for issue_age, year in sorted(cells):
                if (age := issue_age + year - 1) in ultimate and (age, year) not in select:
                    raise InputError(
                        f"{self._file} has no rate for issue age {issue_age} in policy year {year}"
                    )
        by_age = {age: rate for (age, _), rate in select.items()} | ultimate
        if self._is_mortality and (problem := implausible(by_age, self._layout.unit)):
            raise InputError(f"{self._file}: {problem}")
        return ultimate, select

    def _drop_margins(self) -> None:
        """Drop footnotes, and the blanks beyond the ends of a grid's row or of one of several columns."""
        is_filled = _VALUE.is_not_null()
        is_inside = (is_filled.cum_sum() > 0) & (is_filled.cum_sum(reverse=True) > 0)
        if self._layout.across:
            is_inside = is_inside.over("_file", "_row")
        elif self._layout.column in ("q", "qx", "rate"):
            is_inside |= pl.col(f"{self._ages}_low").is_not_null()
        self._rows = self._rows.filter(is_inside)

    def _set_policy_years(self) -> None:
        self._rows = self._rows.with_columns(_year=pl.lit(None, pl.Int64), _calendar_year=pl.lit(0))
        if "calendar_year" in self._layout.by and not self._is_mortality:
            problem = f"is not a calendar year from {FIRST_YEAR} to {LAST_YEAR}; is it a policy_year?"
            self._expand("calendar_year", "_calendar_year", FIRST_YEAR, LAST_YEAR, problem)
        if not (key := self._years):
            return
        label, low, high = _parts_of(key)
        labels = self._rows[key].drop_nulls().unique()
        is_final = (
            label.is_null() | label.is_in(list(filter(is_ultimate, labels))) | high.eq_missing(math.inf)
        )
        first = 0 if key == DURATION and self._rows[f"{key}_low"].min() == 0 else 1
        ultimate, self._rows = self._rows.filter(is_final), self._rows.filter(~is_final)
        self._expand(
            key, "_year", first, OLDEST_AGE, "is not a policy year counted from 1, or blank for ultimate"
        )
        select = self._rows.with_columns(_YEAR + 1 - first)
        self._select_years: int = select.select(_YEAR.max()).item() or 0
        self._rows = pl.concat([select, ultimate])
        gaps = missing_ages({0, *select["_year"]})
        follows = low.is_null() | (low == self._select_years + first)
        self._require((key, _YEAR.is_null() & ~follows, "does not follow on from the last select year"))
        if gaps:
            raise InputError(f"{self._file} has no rates for policy years {gaps}")

    def _set_ages(self) -> None:
        key = self._ages
        offset = self._years_since_issue() if key == "issue_age" else pl.lit(0)
        label, low, high = _parts_of(key)
        self._require((key, label.is_null(), "is blank; give the age"))
        # A life table's 0-1, 1-2 and so on are single ages.
        starts = self._rows[f"{key}_low"].drop_nulls().unique()
        is_interval = (high.floor() == low + 1) & (high > low + 1) & (low + 1).is_in(starts.implode())
        self._rows = self._rows.with_columns(
            pl.when(is_interval).then(low + 1).otherwise(high).alias(f"{key}_high")
        )
        if self._is_mortality:
            is_band = high.is_finite() & (high.ceil() - low.clip(0) > 1)
            problem = "is a band, whose rate may be for all its years together; give a table by single ages"
            self._require((key, is_band, problem))
        self._expand(key, "_age", 0, OLDEST_AGE, f"is not a whole age from 0 to {OLDEST_AGE}")
        if key == "issue_age":
            issue_ages = self._rows.filter(_YEAR.is_not_null()).select(_AGE + offset - _YEAR + 1)
            if gaps := missing_ages(set(issue_ages.to_series())):
                raise InputError(
                    f"{self._file} has no select rates for issue ages {gaps}; give every single age"
                )
        self._rows = self._rows.with_columns(_AGE + offset).filter(_AGE <= OLDEST_AGE)

    def _years_since_issue(self) -> pl.Expr:
        """Return what to add to each row's issue age to give the attained age of its rate."""
        if not self._years:
            raise InputError(
                f"{self._file} has no column age, and its issue ages have no policy_year. If they are "
                'attained ages, write by = ["attained_age"] and name their header under columns'
            )
        is_select = _YEAR.is_not_null()
        select, ultimate = self._rows.filter(is_select), self._rows.filter(~is_select)
        if "attained_age" in self._layout.by:  # A grid's attained age is that of its ultimate rate.
            pairs = zip(_parts_of("issue_age"), _parts_of("attained_age"), strict=True)
            self._rows = self._rows.with_columns(pl.when(is_select).then(a).otherwise(b) for a, b in pairs)
        elif len(ultimate) and self._ultimate_follows(select, ultimate):
            return _YEAR.fill_null(self._select_years + 1) - 1
        return _YEAR.fill_null(1) - 1

    def _ultimate_follows(self, select: pl.DataFrame, ultimate: pl.DataFrame) -> bool:
        """Return whether an ultimate rate is for the age after its row's select years, or for its own."""
        if self._layout.ultimate_age:
            return self._layout.ultimate_age == "after select"
        last = select.filter(_YEAR.eq(self._select_years)).join(ultimate, on="issue_age")
        falls = 4 * (last["value_right"] < last["value"]).sum() > len(last)
        own, others = (set(rows["issue_age_low"].drop_nulls()) for rows in (select, ultimate))
        is_labelled = self._is_mortality and not ultimate[str(self._years)].has_nulls()
        is_shown = self._select_years >= LONG_SELECT or not ultimate[f"{self._years}_low"].has_nulls()
        if is_labelled and is_shown and not falls and (self._layout.across or own == others):
            return True
        # Ultimate rates in rows of their own, which go on to later ages, are by attained age.
        runs_on = max(others, default=0) > max(own, default=0)
        if not self._layout.across and runs_on and (falls or min(others) > min(own, default=0)):
            return False
        raise InputError(
            f"{self._file}: an ultimate rate could be for the age that follows its row's select years, as in "
            'most published tables, or for the row\'s own age. Write ultimate_age = "after select" or '
            'ultimate_age = "own" beside the file'
        )

    def _expand(self, key: str, into: str, least: int, most: int, problem: str) -> None:
        """Give each whole number of a key's band a row. A band with no upper end has only its first."""
        _, low, high = _parts_of(key)
        start = pl.when(low.is_infinite()).then(least).otherwise(low)
        stop = pl.when(high.is_infinite()).then(start.ceil() + 1).otherwise(high.ceil())
        is_whole = (start - start.floor() < 1e-9) & (start >= least) & (stop <= most + 1)
        self._require((key, ~is_whole.fill_null(False), problem))
        numbers = pl.int_ranges(start.ceil().cast(pl.Int64), stop.cast(pl.Int64))
        self._rows = self._rows.with_columns(numbers.alias(into)).explode(into)

    def _check_values(self) -> None:
        layout = self._layout
        is_repeated = pl.struct(_AGE, _YEAR, _CALENDAR).is_duplicated()
        years = self._rows.get_column("calendar_year", default=pl.Series()).unique(maintain_order=True)
        if len(years) and self._rows.select(pl.col("calendar_year_high").max() < FIRST_YEAR).item():
            raise InputError(f"{self._file}: its years are not calendar years; head the column policy_year")
        if self._is_mortality and len(years) > 1:
            raise InputError(
                f"{self._file} has a table for each of {len(years)} years ({listed(years, 2)} {years[-1]}); "
                f'choose one, as in where = {{ "{layout.columns["calendar_year"]}" = {years[-1]} }}'
            )
        repeated = 'has more than one rate; choose one sex or class, as in where = { sex = "m" }'
        rules = [("value", _VALUE.is_null(), "is blank; give the rate"), (self._ages, is_repeated, repeated)]
        if not layout.unit and 2 * self._rows["_is_percent"].sum() > len(self._rows):
            lacks_sign = ~pl.col("_is_percent") & ~_VALUE.is_in([0.0, 1.0])
            rules.append(("value", lacks_sign, "has no percent sign, though most cells do; add it"))
        if self._is_mortality:
            units = 'if the rates are per 1,000 or percents, write unit = "per 1000" or unit = "percent"'
            rules += [
                ("value", _VALUE < 0, "is negative; give a probability from 0 to 1"),
                ("value", _VALUE > 1, f"is above 1; {units}"),
            ]
        self._require(*rules)

    def _require(self, *rules: tuple[str, pl.Expr, str]) -> None:
        """Refuse the rows that break any rule, under the header that the file gives the column."""
        headers = self._layout.columns | {"value": self._layout.column or "value"}
        for key, broken, problem in rules:
            rows = self._rows.filter(broken).unique(["_file", "_row", key], maintain_order=True)
            self._faults.add(faulty_cells(rows, headers.get(key, key), problem, value=pl.col(key)))
        self._faults.raise_if_any()


def _parts_of(key: str) -> tuple[pl.Expr, pl.Expr, pl.Expr]:
    """Return a key's label, and the start and the end of its band."""
    return pl.col(key), pl.col(f"{key}_low"), pl.col(f"{key}_high")


def implausible(by_age: Ultimate, unit: str | None) -> str | None:
    """Return why rates that are all from 0 to 1 are still not probabilities of death, if they are not."""
    last_age, typical = max(by_age), median(by_age.values())
    if len(set(by_age.values())) < AGES_TO_JUDGE or unit == "decimal":
        return None
    if typical > 0.5 and by_age[min(by_age)] > by_age[last_age]:
        return "the rates are high and fall with age, as probabilities of survival do; give those of death"
    if unit is None and typical > 0.05 and last_age < 70 and by_age[last_age] < 1:
        return (
            f"a typical rate is {typical:g} at ages up to {last_age}, which is too high for a probability. "
            'Write unit = "per 1000" or "percent" beside the file or, if they are probabilities, "decimal"'
        )
    if unit and last_age >= 90 and max(by_age.values()) <= 0.01:
        return (
            f'no rate is above 1% even at age {last_age}, so they are not in {unit}; write unit = "decimal"'
        )
    return None


def _sign_of_issue_ages(ultimate: Ultimate, select: Select) -> str | None:
    """Return the reason to think that the ages of the select rates are issue ages, if there is one."""
    if not select:
        return None
    first_year, last_year = min(year for _, year in select), max(year for _, year in select)
    last_rates = {age: rate for (age, year), rate in select.items() if year == last_year}
    # A grid by attained age may be filled in at every age. Its rates then run into that age's ultimate rate.
    above = [rate > ultimate[age] for age, rate in last_rates.items() if age in ultimate]
    rises = sum(rate > select.get((age, first_year), rate) for age, rate in last_rates.items())
    meets_ultimate = bool(above) and not (2 * sum(above) > len(above) and 2 * rises > len(last_rates))
    if meets_ultimate and max(last_rates) >= CLOSING_AGE:  # These are too old to be issue ages.
        return None
    age, year = min(select, key=lambda cell: cell[0] - cell[1])
    if age < year - 1:
        return f"no one is aged {age} in policy year {year}"
    # Unless it was filled in, each policy year's rates start a year of age later.
    if first_year == last_year or min(last_rates) > min(age for age, _ in select):
        return None
    return f"policy years {first_year} and {last_year} both start at age {min(last_rates)}"
