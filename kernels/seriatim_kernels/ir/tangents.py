"""The tangents of a kernel's arrays, found by comparing the same rows before and after a slight move.

Only the inputs are compared, and nothing is projected, so whatever can shock rows can differentiate them.
"""

import pickle
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import numpy as np

from seriatim_kernels.ir.derivatives import differentiated, tangent_name
from seriatim_kernels.ir.graph import Formulas, Node
from seriatim_kernels.ir.rows import IN_TABLE, Floats, Lookup, Rows, layout_of

LAST_BITS = 1e-14
"""A value that changes by less than this share has only been rounded differently."""


@dataclass(frozen=True)
class Direction:
    """The changes in some rows' arrays, in the form of `Rows`. What does not change is left out."""

    columns: dict[str, Floats] = field(default_factory=dict)
    tables: dict[str, Lookup] = field(default_factory=dict)
    series: dict[int, Floats] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.columns or self.series)

    @classmethod
    def between(cls, formulas: Formulas, rows: Rows, moved: Rows, scale: float) -> Self | None:
        """Return the changes times `scale`, or None if anything has changed but amounts, rates and series."""
        if any((rows.cover[name] != moved.cover[name]).any() for name in rows.cover):
            return None
        found, rules = cls(), formulas.inputs.values()
        # The back end reads these to find a table's cell, and no rule differentiates that.
        of_tables = {key for rule in rules for key in (rule.after_years, rule.since, rule.for_years)}
        for key, old, new in zip(layout_of(formulas).columns, rows.inputs, moved.inputs, strict=True):
            old, new = np.broadcast_arrays(old, new)
            table, other = rows.tables.get(key), moved.tables.get(key)
            if formulas.inputs[key].kind != "number" or key in of_tables:
                if (old != new).any() or (table and other and not _are_equal(table, other)):
                    return None
                continue
            listed = (old >= IN_TABLE) & bool(table)
            column = np.where(listed, 0, _change(old, new, scale))
            if table or other:
                if not (table and other) or (listed != (new >= IN_TABLE)).any():
                    return None
                # Plans that shared a table may have one each afterwards, so tables are compared in pairs.
                pairs, position = np.unique([old[listed], new[listed]], axis=1, return_inverse=True)
                before, after = (pairs - IN_TABLE).astype(int)
                rates = _change(table.rates[before], other.rates[after], scale)
                if rates.any():
                    column[listed], found.tables[key] = IN_TABLE + position, table._replace(rates=rates)
            if column.any():
                found.columns[key] = column
        for at, (old, new) in enumerate(zip(rows.series, moved.series, strict=True)):
            if old is not new and (old != new).any():
                found.series[at] = _change(old, new, scale)
        return found

    def is_like(self, other: "Direction") -> bool:
        """Return whether each row's inputs move about as far in both. A limit may cut the other short."""
        sizes = [(self._size(key), other._size(key)) for key in self.columns | other.columns]
        return all(((own / 100 <= others) & (others <= 1.5 * own)).all() for own, others in sizes)

    def _size(self, key: str) -> Floats:
        column = self.columns.get(key, np.zeros(()))
        if key not in self.tables:
            return abs(column)
        by_table = abs(self.tables[key].rates).sum(axis=(1, 2, 3))
        return np.where(
            column < IN_TABLE, abs(column), by_table[np.maximum(column - IN_TABLE, 0).astype(int)]
        )

    def sources(self, formulas: Formulas) -> frozenset[Node]:
        """Return the nodes that read what changes."""
        named = formulas.series
        funds_move = any(at >= len(named) for at in self.series)
        return frozenset(
            node
            for node in formulas.nodes
            if node.input in self.columns
            or (node.operation == "series" and named.index(node.name) in self.series)
            or (node.operation == "total_return" and funds_move)
        )


def with_tangents(
    formulas: Formulas, rows: Rows, directions: Sequence[Direction], measures: Collection[str]
) -> tuple[Formulas, Rows]:
    """Return the formulas that give the tangents of these measures, and the arrays that they read."""
    sources = tuple(each.sources(formulas) for each in directions)
    extended = _differentiated(pickle.dumps(formulas), sources, tuple(measures))
    columns = dict(zip(layout_of(formulas).columns, rows.inputs, strict=True))
    named, tables = dict(zip(formulas.series, rows.series, strict=False)), dict(rows.tables)
    # The funds follow the named series, of which there are now more.
    first_fund, funds = len(named), list(rows.series[len(named) :])
    fund_keys = [key for key in columns if formulas.inputs[key].kind == "fund"]
    columns |= {key: columns[key] + len(extended.series) - first_fund for key in fund_keys}
    for number, direction in enumerate(directions):
        columns |= {tangent_name(number, key): column for key, column in direction.columns.items()}
        tables |= {tangent_name(number, key): table for key, table in direction.tables.items()}
        named |= {
            tangent_name(number, name): direction.series[at]
            for at, name in enumerate(formulas.series)
            if at in direction.series
        }
        if any(at >= first_fund for at in direction.series):
            columns |= {tangent_name(number, key): columns[key] + len(funds) for key in fund_keys}
            funds += [
                direction.series.get(at, 0 * rows.series[at]) for at in range(first_fund, len(rows.series))
            ]
    inputs = [columns[key] for key in layout_of(extended).columns]
    series = [*(named[name] for name in extended.series), *funds]
    tables = {key: table for key, table in tables.items() if key in extended.inputs}
    return extended, replace(rows, inputs=inputs, tables=tables, series=series)


@lru_cache(maxsize=64)
def _differentiated(
    pickled: bytes, sources: tuple[frozenset[Node], ...], measures: tuple[str, ...]
) -> Formulas:
    """Every chunk needs the same formulas, which are pickled so that they can be a key."""
    return differentiated(pickle.loads(pickled), sources, measures)


def _change(old: Floats, new: Floats, scale: float) -> Floats:
    return np.where(abs(new - old) > LAST_BITS * abs(old), (new - old) * scale, 0)


def _are_equal(one: Lookup, other: Lookup) -> bool:
    return one.rates is other.rates or np.array_equal(one.rates, other.rates, equal_nan=True)
