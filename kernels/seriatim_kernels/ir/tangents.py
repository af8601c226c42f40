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
    sizes: dict[str, Floats] = field(default_factory=dict)  # Each row's input or table moves this far.

    def __bool__(self) -> bool:
        return bool(self.columns or self.series)

    @classmethod
    def between(cls, formulas: Formulas, rows: Rows, moved: Rows, scale: float) -> Self | None:
        """Return the changes times `scale`, or None if anything has changed but amounts, rates and series."""
        if any((rows.cover[name] != moved.cover[name]).any() for name in rows.cover):
            return None
        found, rules, layout = cls(), formulas.inputs.values(), layout_of(formulas)
        # The back end itself reads these, to find a table's cell or to compound it, so they have no tangent.
        opaque = {key for rule in rules for key in (rule.after_years, rule.since, rule.for_years)}
        opaque.update(layout.compounded)
        for key, old, new in zip(layout.columns, rows.inputs, moved.inputs, strict=True):
            old, new = np.broadcast_arrays(old, new)
            table, other, kind = rows.tables.get(key), moved.tables.get(key), formulas.inputs[key].kind
            if (old == new).all() and _are_equal(table, other):
                continue
            first = 0 if kind == "age table" else IN_TABLE
            listed = (old >= first) & bool(table)
            if kind not in ("number", "age table") or (listed != (new >= first) & bool(other)).any():
                return None
            column = np.where(listed, 0, _change(old, new, scale))
            size = np.array(abs(column))
            if table and other:
                # Plans that shared a table may have one each afterwards, so tables are compared in pairs.
                pairs, position = np.unique([old[listed], new[listed]], axis=1, return_inverse=True)
                before, after = (pairs - first).astype(int)
                rates = _change(table.rates[before], other.rates[after], scale)
                size[listed] = np.nansum(abs(rates), axis=(1, 2, 3))[position]
                if size[listed].any():
                    column[listed], found.tables[key] = first + position, table._replace(rates=rates)
            if size.any():
                if key in opaque:
                    return None
                found.columns[key], found.sizes[key] = column, size
        for at, (old, new) in enumerate(zip(rows.series, moved.series, strict=True)):
            if old is not new and (old != new).any():
                found.series[at] = _change(old, new, scale)
        return found

    def is_like(self, other: "Direction") -> bool:
        """Return whether each row's inputs move about as far in both. A limit may cut the other short."""
        sizes = [(self.sizes.get(key, 0), other.sizes.get(key, 0)) for key in self.sizes | other.sizes]
        return all(np.all((own / 100 <= others) & (others <= 1.5 * own)) for own, others in sizes)

    def sources(self, formulas: Formulas) -> frozenset[Node]:
        """Return the nodes that read what changes."""
        named = formulas.series
        funds_move = any(at >= len(named) for at in self.series)
        return frozenset(
            node
            for node in formulas.nodes
            if (node.name in self.columns and node.source.names_input)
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
    return np.where(np.isclose(new, old, LAST_BITS, 0), 0, (new - old) * scale)  # A table's gap stays NaN.


def _are_equal(one: Lookup | None, other: Lookup | None) -> bool:
    if not (one and other):
        return one is other
    return one.rates is other.rates or np.array_equal(one.rates, other.rates, equal_nan=True)
