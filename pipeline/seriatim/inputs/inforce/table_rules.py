"""The rules about tables: each row must find its keys in them, and a rate for every month that it needs."""

from collections.abc import Iterator
from functools import reduce

import numpy as np
import polars as pl

from seriatim.inputs.assumptions.table import Assumption, stack
from seriatim.inputs.basis import AGE_TABLES, TABLE_KINDS, is_closed
from seriatim.inputs.inforce.categoricals import Categorical, Floats, Mask
from seriatim.inputs.inforce.coverage import last_ages
from seriatim.inputs.inforce.lookups import Integers, RowTables, integers, is_tabled
from seriatim.inputs.inforce.policies import (
    Names,
    Policies,
    key_cells,
    plan_tables,
    policy_month_of,
)
from seriatim.inputs.inforce.violations import Violation
from seriatim.inputs.plans import describe_range
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import Formulas, Node, Phase, needed
from seriatim_kernels.ir.rows import IN_TABLE
from seriatim_kernels.ir.treaties import treaty_keys
from seriatim_kernels.products.term import MONTHS_OF_ARREARS


def missing_keys(policies: Policies, key: str, rows: Mask) -> Iterator[Violation]:
    """Yield those of the rows for whose keys their plan's table has no value at all."""
    tables, _ = plan_tables(policies, key)
    for table in filter(None, dict.fromkeys(tables.values)):
        if (own := rows & tables.where(table.__eq__)).any():
            keys = " and ".join(each.column for each in table.keys)
            problem = f"{table.source} has no value for the policy's {keys}; add it to the table"
            yield Violation(key, own, problem, _described(policies, table, own, {}))


def table_violations(policies: Policies, covered: Mask) -> Iterator[Violation]:
    """Check that the `covered` rows' tables have a valid rate for each month in which they are read."""
    values = policies.numbers
    for key, rule in policies.formulas.inputs.items():
        is_own = is_tabled(policies, key)
        if not (
            is_own or rule.kind in TABLE_KINDS or (rule.not_below and is_tabled(policies, rule.not_below))
        ):
            continue
        start = values["_first_month"]
        if rule.after_years:
            start = np.fmax(start, 12 * values[rule.after_years] - values["_duration"])
        if rule.from_age:
            start = np.fmax(start, 12 * (values[rule.from_age] - values["issue_age"]) - values["_duration"])
        found = RowTables.of(policies, key)
        if Node("compounded", name=key) in policies.formulas.nodes:
            yield from (late := list(_missing_years(found, covered)))
            if late:
                continue
        if rule.kind in TABLE_KINDS:
            yield from _named_table_violations(found, start, covered & (values[key] < IN_TABLE))
        if is_own:
            yield from _own_table_violations(found, start, covered & (values[key] >= IN_TABLE))
        if rule.not_below:
            below = _is_ever_below(found, RowTables.of(policies, rule.not_below), start, covered)
            names = policies.categoricals.get(key, np.array(np.nan))
            yield Violation(key, below, f"cannot be below {rule.not_below}", names)


def _missing_years(found: RowTables, rows: Mask) -> Iterator[Violation]:
    """Check that a table which is compounded has a rate for each calendar year from the first needed."""
    if all(table.rates.shape[3] == 1 for table in found.tables):
        return
    values, since = found.policies.numbers, found.policies.formulas.inputs[found.key].since
    needed_from = np.fmin(np.floor(values[since]) + 1 if since else np.nan, values["_calendar"] // 12)
    rates, first = stack(found.tables)
    is_gap = np.isnan(rates)
    has_gap = (is_gap & ~is_gap.all(axis=3, keepdims=True)).any(axis=(1, 2))
    years = first + np.arange(has_gap.shape[1], dtype=np.float64)
    years[-1] = np.inf  # The last column holds for every later year.
    last_gap = np.where(has_gap, years, 0).max(axis=1).take(integers(found.positions))
    if (late := rows & found.rows & (last_gap >= needed_from)).any():
        problem = (
            "needs a rate for every calendar year from the one shown, with the last carrying on, as in 2037+"
        )
        yield Violation(found.key, late, problem, needed_from)


def _named_table_violations(found: RowTables, start: Floats, rows: Mask) -> Iterator[Violation]:
    policies, key, values = found.policies, found.key, found.policies.numbers
    rule, stop = policies.formulas.inputs[key], _while_alive(policies, key, values["_end_month"])
    if not (rows := rows & (start < stop)).any():
        return
    # Most tables have every age that any row reaches, and then need no search.
    at_issue = values[rule.issue_age or "issue_age"]
    months = np.where(rows, 12 * at_issue + values["_duration"], np.nan)
    youngest, oldest = (
        np.nanmin(months + start, initial=1e6) // 12,
        np.nanmax(months + stop - 1, initial=0) // 12,
    )
    prefix = "" if rule.kind == "table" else AGE_TABLES
    for position, name in enumerate(policies.basis.names(rule.kind)):
        table = policies.rates.get(prefix + name)
        if table is None or not (own := rows & (values[key] == position)).any():
            continue
        if oldest >= len(table) or np.isnan(table[max(int(youngest), 0) : int(oldest) + 1]).any():
            ended = Assumption.of_named(np.insert(table, len(table), np.nan, axis=0))
            alone = found._replace(tables=[ended], positions=np.array(0.0))
            if (has_gap := own & ((gap := _first_gap(alone, start)) < stop)).any():
                yield from _age_violations(rule, name, table, has_gap, alone.cell(gap)[1])
        if rule.kind == "age table" and len(invalid := table[(table < rule.low) | (table > rule.high)]):
            problem = f"holds {invalid[0]:g}, but each of its rates must be {describe_range(rule)}"
            yield Violation(key, own, problem, policies.categoricals[key])


def _age_violations(rule: Input, name: str, table: Floats, rows: Mask, age: Integers) -> Iterator[Violation]:
    kind, column = rule.kind, rule.issue_age or "issue_age"
    first, last = np.flatnonzero(~np.isnan(table).reshape(len(table), -1).all(axis=1))[[0, -1]]
    extent = f"runs from age {first} to {last}" if kind == "table" else f"starts at age {first}"
    problem = f"reaches an age for which table {name} has no rate; it {extent}"
    ages = Categorical.from_codes(np.where(rows, age, 0), "age {}".format)
    outlives = rows & (age >= len(table)) & (kind == "table" and not is_closed(table))
    close = f'close_tables = ["{name}"]'
    hint = f"Use a table that covers the later ages or, if everyone is to die at {last}, write {close}"
    yield Violation(column, outlives, f"{problem}. {hint}", ages)
    is_select = (first <= age) & (age <= last) & (table.ndim == 2)
    yield Violation(column, rows & ~outlives & ~is_select, problem, ages)
    problem = (
        f"reaches a policy year for which table {name} has no select rate, at an age for which it has no "
        "ultimate rate; give ultimate rates with a blank policy_year"
    )
    yield Violation(column, rows & is_select, problem, ages)


def _own_table_violations(found: RowTables, start: Floats, rows: Mask) -> Iterator[Violation]:
    """Check the rows that read a list or a table in their plan."""
    policies, key, values = found.policies, found.key, found.policies.numbers
    formulas, declared = policies.formulas, policies.basis.products[policies.product].inputs[key]
    own = [table for table in found.tables if table.source]
    if not declared.by_policy_year:
        yield from _untimely(found, rows)
    if not formulas.has_cover and any(table.rates.shape[1] > 1 for table in own):
        yield Violation(key, rows, f"cannot vary by attained_age, since {formulas.name} has no issue_age")
    if not any(table.has_gaps for table in own):
        return
    stop = values["_stop_month" if _reads(formulas, formulas.maturity, key) else "_end_month"]
    if _reads(formulas, formulas.opening, key):
        stop = np.maximum(stop, values["_first_month"] + 1)
    gap = _first_gap(found, start)
    if not (has_gap := rows & (gap < _while_alive(policies, key, stop))).any():
        return
    position, age, year, calendar_year = found.cell(gap)
    counted = "year_after" if declared.after_years and declared.kind not in TABLE_KINDS else "policy_year"
    times = {"attained_age": age, counted: np.maximum(year, 0) + 1, "calendar_year": calendar_year}
    owners = np.repeat(np.arange(len(found.tables)), [len(table.rates) for table in found.tables]).take(
        position
    )
    for owner, table in enumerate(found.tables):
        if (own_rows := has_gap & (owners == owner)).any():
            by = {
                name: times[name] for name, size in zip(times, table.rates.shape[1:], strict=True) if size > 1
            }
            problem = (
                f"{table.source} has no value for one {' and '.join(by)} that the policy reaches; add it or, "
                "if the last one carries on, give it a plus sign, as in 10+"
            )
            yield Violation(key, own_rows, problem, _described(policies, table, own_rows, by))


def _untimely(found: RowTables, rows: Mask) -> Iterator[Violation]:
    """Refuse a table by time for an input that events were not written to read anew in each year."""
    key, formulas, values = found.key, found.policies.formulas, found.policies.numbers
    rule, unknown = formulas.inputs[key], np.array(np.nan)
    is_read = key in treaty_keys(formulas.inputs) or any(
        _reads(formulas, phase, key) for phase in formulas.phases[1:]
    )
    if rule.kind == "table" and not is_read:
        yield Violation(key, rows, "must name one of the [mortality_tables]", unknown)
    elif rule.kind not in TABLE_KINDS and not is_read:
        problem = "is read once, when the projection starts, so it cannot vary by year or attained age"
        yield Violation(key, rows, problem, unknown)
    elif key == "expense_inflation":
        problem = "cannot vary over time for a policy that has not been issued"
        yield Violation(key, rows & (values["_first_month"] > 0), problem, unknown)
    elif (
        rule.kind not in TABLE_KINDS
        and "premiums_paid_to" in values
        and _reads(formulas, formulas.opening, key)
    ):
        # Premiums in arrears are collected at the amount that applies today.
        paid_to = policy_month_of("premiums_paid_to", values) - values["_duration"]
        then = np.maximum(paid_to, -MONTHS_OF_ARREARS)
        has_changed = (paid_to < 0) & (found.values(then) != found.values(np.array(0.0)))
        problem = "has changed since the policy's overdue premium fell due; give the row its own value"
        yield Violation(key, rows & has_changed, problem, unknown)


def _while_alive(policies: Policies, key: str, stop: Floats) -> Floats:
    """Return the month at which a table is last needed, as cover on two lives may outlast either one."""
    inputs, values = policies.formulas.inputs, policies.numbers
    lives = {str(rule.issue_age): name for name, rule in inputs.items() if rule.is_second_life}
    if not lives or inputs[key].kind not in TABLE_KINDS:
        return stop
    age = inputs[key].issue_age or "issue_age"
    last_age = last_ages(values[lives.get(age, "mortality_table")], policies.basis, policies.rates)
    months = 12 * (last_age + 1 - values[age if age in lives else "issue_age"]) - values["_duration"]
    return np.asarray(np.minimum(stop, np.maximum(months, values["_first_month"] + 1)))


def _reads(formulas: Formulas, phase: Phase | None, key: str) -> bool:
    results = [*phase.state.values(), *phase.measures.values()] if phase else []
    nodes = (formulas.nodes[index] for index in needed(formulas, results))
    return any(node.name == key and node.source.names_input for node in nodes if not node.operands)


def _yearly_starts(policies: Policies, start: Floats, by_calendar_year: bool) -> list[Floats]:
    """Return months such that, with their anniversaries, they meet every cell that a row passes through."""
    values = policies.numbers
    if not by_calendar_year:
        return [start - (values["_duration"] + start) % 12]
    return [start, *(start + -(values[clock] + start) % 12 for clock in ("_duration", "_calendar"))]


def _first_gap(found: RowTables, start: Floats) -> Floats:
    """Return each row's first month, from `start` on, in which its table has no rate."""
    years = stack(found.tables, "years_to_gap")
    starts = _yearly_starts(found.policies, start, years.rates.shape[3] > 1)
    gaps = [month + 12.0 * years.at(*found.cell(month)) for month in starts]
    return np.asarray(np.maximum(reduce(np.minimum, gaps), start))


def _is_ever_below(found: RowTables, floor: RowTables, start: Floats, rows: Mask) -> Mask:
    """Return whether a row's value is below another input's in any month, where either is from a table."""
    values, below = found.policies.numbers, np.array(False)
    rows = rows & (found.rows | floor.rows) & (values[found.key] != values[floor.key])
    if not rows.any():
        return below
    ours, theirs = (stack(each.tables) if each.tables else None for each in (found, floor))
    if ours and theirs and found.tables == floor.tables:  # Most pairs are in order in every cell.
        pairs = pl.DataFrame(
            {
                name: np.broadcast_to(integers(each.positions), len(found.policies))
                for name, each in (("a", found), ("b", floor))
            }
        ).unique()
        if (
            found.rows.all()
            and floor.rows.all()
            and not any((ours.rates[a] < theirs.rates[b]).any() for a, b in pairs.rows())
        ):
            return below
    is_dated = any(each and each.rates.shape[3] > 1 for each in (ours, theirs))
    for month in _yearly_starts(found.policies, start, is_dated):
        while (pending := rows & (np.maximum(month, start) < values["_end_month"])).any():
            below = below | (pending & (found.values(month, ours) < floor.values(month, theirs)))
            month = month + 12
    return below


def _described(policies: Policies, table: Assumption, rows: Mask, times: dict[str, Integers]) -> Names:
    """Return the keys of each of the rows, such as `risk smoker, policy_year 11`."""
    cells = {key.column: key_cells(policies, key.column) for key in table.keys} | times
    texts = [
        pl.format(f"{name} {{}}", text.str.strip_suffix(".0").fill_null("blank"))
        for name, each in cells.items()
        for text in [
            each.column(pl.String)
            if isinstance(each, Categorical)
            else pl.lit(pl.Series(np.broadcast_to(each, len(policies)), nan_to_null=True)).cast(pl.String)
        ]
    ]
    chosen = pl.DataFrame({"chosen": np.broadcast_to(rows, len(policies))})
    return Categorical.from_column(
        chosen.with_columns(keys=pl.when("chosen").then(pl.concat_str(texts, separator=", "))), "keys"
    )
