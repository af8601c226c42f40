"""Check a table that a plan gives for an input, and index it by its keys."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs.assumptions.labels import comparable_label, is_ultimate
from seriatim.inputs.assumptions.reader import TableReference, read_keyed
from seriatim.inputs.assumptions.table import Assumption, Key
from seriatim.inputs.mortality.layouts import KEY_HEADERS, require_death_rates
from seriatim.inputs.mortality.rates import implausible
from seriatim.inputs.mortality.table import CLOSING_AGE, OLDEST_AGE
from seriatim.io.cells import Kind, Reader
from seriatim.io.faults import Faults, Rule, faulty_cells
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.parsers import shifted
from seriatim_kernels.dsl.inputs import LARGEST_AMOUNT, TREATY_ROLES, Input
from seriatim_kernels.ir.rows import Floats

MAX_CELLS = 10_000_000

_TIME_KEYS = {
    "attained_age": (0, OLDEST_AGE),
    "policy_year": (1, OLDEST_AGE),
    "completed_years": (0, OLDEST_AGE),
    "year_after": (1, OLDEST_AGE),
    "calendar_year": (1800, 2400),
}
"""These keys change as a policy is projected. A band that passes one's last value is open."""

_YEAR_KEYS = ("policy_year", "completed_years", "year_after")  # These count along the same axis.
_LIKE_TIME = {
    "policy_year": "|".join(KEY_HEADERS[key] for key in ("policy_year", "duration")),
    "attained_age": KEY_HEADERS["attained_age"] + "|curr(ent)?_?age",
    "calendar_year": "cal(endar)?_?y(ea)?r",
}
_MONTHLY = r"(^|_)(month(s|ly)?|mths?)(_|$)"

_FIXED = ("face_amount", "policy_count", "quota_share", "net_premium_reserve")  # The engine reads these.


class _Axis(NamedTuple):
    """A key's number of levels, and those that each row of the table covers: from `start` until `stop`."""

    size: int
    start: NDArray[np.intp]
    stop: NDArray[np.intp]
    origin: int = 0  # On an axis of time, level 0 stands for this age or year.


def load_assumption(
    key: str, reference: TableReference, inputs: Mapping[str, Input], format: FileFormat, allowed: str
) -> Assumption | tuple[float, ...]:
    """Return the table for an input, or a list if the reference has no keys. `allowed` gives its range."""
    rule = inputs[key]
    if not reference.by and not rule.by_policy_year:
        raise InputError('a table needs its keys, as in { file = "rates.csv", by = ["risk", "policy_year"] }')
    _check_keys(key, inputs, reference.by)
    _check_headers(reference, inputs, rule)
    keyed = reference if reference.by else reference.model_copy(update={"by": ("policy_year",)})
    rows = _in_the_inputs_unit(read_keyed(keyed, key.rpartition(".")[2], format), reference, rule)
    years = next((name for name in keyed.by if name in _YEAR_KEYS), "policy_year")
    rows = _with_ultimate(rows, years) if years in keyed.by else rows
    _require_in_range(rows, reference.column or key, rule, allowed)
    if not reference.by:
        return _as_list(rows)

    rows = rows.drop_nulls("value")
    kinds = {name.replace(".", "_"): each.kind for name, each in inputs.items()}
    for name in (name for name in reference.by if kinds.get(name) == "flag"):
        flags = Reader("", {name: Kind.FLAG}).typed(rows)[name].cast(pl.Float64)
        rows = rows.with_columns(flags.alias(f"{name}_low"), (flags + 1).alias(f"{name}_high"))
    numeric = [name for name in reference.by if kinds.get(name) in ("number", "whole", "flag")]
    Faults().require(rows, _label_rules(reference.by, numeric))
    if rule.kind == "table":
        _check_mortality(rows, reference, years)
    if not reference.unit:
        _refuse_likely_percents(rows, rule)
    return _indexed(rows, reference.by, numeric, years, closes=rule.kind == "table")


def _check_keys(key: str, inputs: Mapping[str, Input], by: Sequence[str]) -> None:
    rule, group = inputs[key], key.rpartition(".")[0]
    lives = [
        each.issue_age
        for name, each in inputs.items()
        if each.is_second_life and name.rpartition(".")[0] == group
    ]
    if group and lives and ("issue_age" in by or ("attained_age" in by and not rule.issue_age)):
        second = str(lives[0]).replace(".", "_")
        raise InputError(f"would be read at the first life's age; key it by {second} and policy_year")
    if "age" in by:
        raise InputError(
            'age could be either age; write by = ["attained_age"] or ["issue_age"], '
            'and name its header, as in columns = { attained_age = "age" }'
        )
    for name in (
        name for name, each in inputs.items() if each.kind == "date" and name.replace(".", "_") in by
    ):
        raise InputError(
            f'cannot be by a date; work out its year under [derived], as in year = "year({name})"'
        )
    if key.replace(".", "_") in by:
        raise InputError(f"a table of {key} cannot also be by it")
    for name, (meant, pattern) in product(by, _LIKE_TIME.items()):
        if name not in (meant, *inputs) and re.fullmatch(pattern, name):
            raise InputError(
                f"{name} would be an in-force column, which never advances. Write {meant} in by, with "
                f'columns = {{ {meant} = "{name}" }}. If it is fixed for each policy, choose another name'
            )
    if len(counts := [name for name in by if name in _YEAR_KEYS]) > 1:
        raise InputError(f"{' and '.join(counts)} count the same years; keep one")
    times = [name for name in by if name in _TIME_KEYS]
    is_fixed = (
        rule.kind == "whole" or key in _FIXED or rule.zero_before_issue or rule.part_of or rule.invested_in
    )
    if times and (is_fixed or rule.role in TREATY_ROLES) and not rule.by_policy_year:
        raise InputError(f"has one value for the life of a policy, so it cannot vary by {times[0]}")
    counts_from = rule.after_years if rule.kind in ("number", "whole") else None
    if counts_from and counts and "year_after" not in by:
        raise InputError(
            f"counts its years from the end of {counts_from}, so key it by year_after, which is 1 in the "
            'first of them. To keep the table\'s header, write columns = { year_after = "policy_year" }'
        )
    if "year_after" in by and not counts_from:
        raise InputError("counts its years from issue, so key it by policy_year and not by year_after")


def _check_headers(reference: TableReference, inputs: Mapping[str, Input], rule: Input) -> None:
    """Refuse a header that shows the table to be in months or in thousands, which no setting converts."""
    if reference.ultimate_age:
        raise InputError("ultimate_age is for a select table under [mortality_tables]; name the table there")
    for key, header in reference.columns.items():
        if key in _TIME_KEYS and re.search(_MONTHLY, column_name(header)):
            raise InputError(f"{key} counts years, but its header {header} seems to count months")
        if key in inputs and re.search(r"(^|_)(000s?|thousands)$", column_name(header)):
            raise InputError(
                f"{header} is in thousands, but {key} is not; key it by a [derived] column that is"
            )
    if re.search("annual|a year", rule.meaning) and re.search(_MONTHLY, column_name(reference.column or "")):
        raise InputError(f"is for a year, but the header {reference.column} seems to be for a month")


def _in_the_inputs_unit(rows: pl.DataFrame, reference: TableReference, rule: Input) -> pl.DataFrame:
    """Undo the unit for an input that is itself per 1,000, as its meaning says. An amount has no unit."""
    is_share = pl.col("_is_percent") | (reference.unit not in (None, "decimal"))
    if "per 1,000" in rule.meaning.replace("per 1000", "per 1,000"):
        return rows.with_columns(
            value=pl.when(is_share).then(shifted(pl.col("value"), -3)).otherwise("value")
        )
    if rule.kind == "number" and rule.high == LARGEST_AMOUNT and len(rows.filter(is_share)):
        raise InputError(
            "is an amount for each policy, so a rate in percent or per 1,000 would not be multiplied by "
            "anything. Give the amounts themselves, in the table or in an in-force column"
        )
    return rows


def _with_ultimate(rows: pl.DataFrame, key: str) -> pl.DataFrame:
    """Give a label such as `Ult` the years after the last that any row of the table numbers."""
    low, high = pl.col(f"{key}_low"), pl.col(f"{key}_high")
    ultimate = pl.when(pl.col(key).is_in(list(filter(is_ultimate, rows[key].drop_nulls().unique()))))
    return rows.with_columns(
        ultimate.then(high.filter(high.is_finite()).max().ceil()).otherwise(low).alias(f"{key}_low"),
        ultimate.then(math.inf).otherwise(high).alias(f"{key}_high"),
    )


def _require_in_range(rows: pl.DataFrame, header: str, rule: Input, allowed: str) -> None:
    value, (low, high) = pl.col("value"), (0, 1) if rule.kind == "table" else (rule.low, rule.high)
    is_invalid = ~value.is_between(low, high) | ((value % 1 != 0) & (rule.kind == "whole"))
    problem = f'must be {allowed}; if the table has another unit, write unit = "percent" or "per 1000"'
    Faults().require(
        rows.select("_file", "_row", value.alias(header), _is_invalid=is_invalid),
        [(header, pl.col("_is_invalid"), problem)],
    )


def _check_mortality(rows: pl.DataFrame, reference: TableReference, years: str) -> None:
    """Judge a mortality table in a plan as a named one is judged, by its header and the size of its rates."""
    file, by = rows["_file"][0], reference.by
    require_death_rates(file, reference.column or "q")
    if "attained_age" in by:
        age = pl.col("attained_age_low")
    elif "issue_age" in by and years in by:
        age = pl.col("issue_age_low") + pl.col(f"{years}_low") - _TIME_KEYS[years][0]
        if rows[f"{years}_high"].is_infinite().any():
            raise InputError(
                f"{file}: the ultimate rate of each issue age would hold for life, and not rise with age. "
                "Name a select and ultimate table under [mortality_tables], or key this one by attained_age"
            )
    else:
        return
    by_age = rows.group_by(age.clip(0).cast(pl.Int64).alias("_age")).agg(pl.col("value").max())
    if problem := implausible(dict(by_age.rows()), reference.unit):
        raise InputError(f"{file}: {problem}")


def _refuse_likely_percents(rows: pl.DataFrame, rule: Input) -> None:
    """Refuse rates that are in range but unlikely. One year may stand out, as a first commission does."""
    rates = rows.filter(~pl.col("_is_percent"), pl.col("value") != 0)["value"].abs()
    large = rates >= (rule.percent_from or math.inf)
    if large.any() and (large.all() or not rule.by_policy_year):
        rate = rates.filter(large)[0]
        raise InputError(
            f"{rows['_file'][0]}: {rate:g} means {100 * rate:g}%, which is unlikely. If the table is in "
            'percent, write unit = "percent"; if the rate is meant, write unit = "decimal"'
        )


def _as_list(rows: pl.DataFrame) -> tuple[float, ...]:
    rows = rows.sort("policy_year_low", nulls_last=True)
    for year, row in enumerate(rows.iter_rows(named=True), 1):
        at = f"{row['_file']}, row {row['_row']}"
        if row["policy_year_low"] != year or year + 1 < row["policy_year_high"] < math.inf:
            raise InputError(
                f"{at}: policy year {year} was expected; count from 1, with each year once, or give the "
                'table\'s keys, as in by = ["risk", "policy_year"]'
            )
        if row["value"] is None:
            raise InputError(f"{at}: the value is blank; fill it in, or end the table before it")
    return tuple(rows["value"])


def _label_rules(by: Sequence[str], numeric: Sequence[str]) -> Iterator[Rule]:
    for name in by:
        label, low, high = pl.col(name), pl.col(f"{name}_low"), pl.col(f"{name}_high")
        yield (
            name,
            label.is_null(),
            "is blank; unmerge any merged cells and fill in every row, and remove any totals",
        )
        if name in numeric or name in _TIME_KEYS:
            problem = (
                "is not a number or a band such as 0-39 or 40+; remove any totals and notes, and type a band "
                "as text if a spreadsheet has made it a date"
            )
            yield name, label.is_not_null() & low.is_null(), problem
        if name in _TIME_KEYS:
            first, last = _TIME_KEYS[name]
            is_fractional = pl.any_horizontal(
                end.is_finite() & ((end - end.round()).abs() > 1e-6) for end in (low, high)
            )
            is_outside = (low.is_finite() & ~low.ceil().is_between(first, last)) | (high <= first)
            problem = f"must be in whole numbers, counted from {first} up to {last}"
            hint = "; years that count from 0 are completed_years" * (name == "policy_year")
            yield name, is_fractional | is_outside, problem + hint


def _indexed(
    rows: pl.DataFrame, by: Sequence[str], numeric: Sequence[str], years: str, closes: bool
) -> Assumption:
    """Return the table with each of its bands spread over the cells that it covers."""
    source = rows["_file"][0]
    fixed = [_fixed_key(rows, name, name in numeric) for name in by if name not in _TIME_KEYS]
    names = "attained_age", years, "calendar_year"
    times = [_time_axis(rows, name) if name in by else _single_level(len(rows)) for name in names]
    levels, shape = [axis.size for _, axis in fixed], [axis.size for axis in times]
    _require_few(source, math.prod(levels))

    origins, cells = np.arange(len(rows)), np.zeros(len(rows), np.int64)
    for axis in [*(axis for _, axis in fixed), *times]:
        widths = (axis.stop - axis.start)[origins]
        _require_few(source, int(widths.sum()))
        within = np.arange(widths.sum()) - np.repeat(np.cumsum(widths) - widths, widths)
        cells = np.repeat(cells * axis.size + axis.start[origins], widths) + within
        origins = np.repeat(origins, widths)
    if len(repeated := np.unique(origins[pl.Series(cells).is_duplicated().to_numpy()])):
        _refuse_repeats(rows[repeated], by)

    used, positions = np.unique(cells // math.prod(shape), return_inverse=True)
    _require_few(source, len(used) * math.prod(shape))
    rates = np.full((len(used), *shape), np.nan)
    rates.reshape(len(used), -1)[positions, cells % math.prod(shape)] = rows["value"].to_numpy()[origins]
    combinations = np.full(levels, -1, np.int32)
    combinations.put(used, np.arange(len(used)))
    if closes:
        _close(rates)
    return Assumption(rates, times[2].origin, tuple(key for key, _ in fixed), combinations, source)


def _fixed_key(rows: pl.DataFrame, name: str, is_numeric: bool) -> tuple[Key, _Axis]:
    """Return a key and its axis. Its labels are bands if they all can be, and one holds many numbers."""
    low, high = rows[f"{name}_low"].to_numpy(), rows[f"{name}_high"].to_numpy()
    labels = {label: comparable_label(label) for label in rows[name].unique()}
    if is_numeric or (not np.isnan(low).any() and (np.nextafter(low, np.inf) < high).any()):
        edges = np.unique([low, high])
        start, stop = (np.searchsorted(edges, ends, "right") for ends in (low, high))
        levels = dict(
            sorted(
                {
                    (labels[label], level)
                    for label, level in pl.DataFrame([rows[name], pl.Series(start)]).unique().rows()
                }
            )
        )
        return Key(name, levels, tuple(edges.tolist())), _Axis(len(edges) + 1, start, stop)
    levels = {label: level for level, label in enumerate(sorted(set(labels.values())), 1)}
    start = rows[name].replace_strict({label: levels[each] for label, each in labels.items()}).to_numpy()
    return Key(name, levels), _Axis(len(levels) + 1, start, start + 1)


def _time_axis(rows: pl.DataFrame, name: str) -> _Axis:
    """Return an axis whose last level stands for all later years, as a calendar's first does for earlier."""
    first, last = _TIME_KEYS[name]
    start, stop = (np.ceil(rows[f"{name}_{end}"].to_numpy()) for end in ("low", "high"))
    stop[stop > last] = np.inf
    ends = [int(end) for end in np.unique([start, stop]) if np.isfinite(end)] or [first]
    origin = ends[0] - 1 if name == "calendar_year" else first
    size = ends[-1] - origin + 1
    start, stop = ((each - origin).clip(0, size).astype(np.intp) for each in (start, stop))
    return _Axis(size, start, stop, origin)


def _single_level(rows: int) -> _Axis:
    return _Axis(1, np.zeros(rows, np.intp), np.ones(rows, np.intp))


def _close(rates: Floats) -> None:
    """Make death certain from the last age of each mortality table that covers the whole of life."""
    for table in rates:
        last_age = np.flatnonzero(~np.isnan(table).all(axis=(1, 2)))[-1]
        if last_age >= CLOSING_AGE or (last_age and np.nanmin(table[last_age]) == 1):
            table[last_age:] = 1


def _require_few(source: str, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{source}: its keys span more than the limit of {MAX_CELLS:,} cells; use fewer")


def _refuse_repeats(rows: pl.DataFrame, by: Sequence[str]) -> None:
    problem = (
        f"more than one value has the same {' and '.join(by)}. Remove the repeats, end each band before the "
        "next starts, or tell the rows apart with by or where"
    )
    faults = Faults()
    faults.add(faulty_cells(rows, "", problem, value=pl.concat_str(by, separator=", ")))
    faults.raise_if_any()
