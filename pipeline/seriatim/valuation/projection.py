"""Projecting rows of the in-force to totals by segment: what a worker does with a chunk."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import RunError
from seriatim.execution.environment import MUST_MATCH, environment
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.cover import is_projected
from seriatim.inputs.inforce.membership import with_membership
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.scenarios import Scenarios
from seriatim.valuation.totals import Totals, add_into
from seriatim_kernels.engine.layout import layout_of
from seriatim_kernels.engine.project import NotFiniteError, Pause, project
from seriatim_kernels.engine.rows import Rows
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.formulas.measures import MEASURES

Floats = NDArray[np.float64]


def measures_for(detail: bool) -> tuple[str, ...]:
    return MEASURES if detail else ("net_cashflow",)


@contextmanager
def naming_the_policy(formulas: Formulas, values: pl.DataFrame) -> Iterator[None]:
    try:
        yield
    except NotFiniteError as error:
        raise RunError(
            f"policy {values['policy_id'][error.row]} of product {formulas.name}: {error}"
        ) from None


@dataclass(frozen=True)
class Projection:
    """All that cash flows depend on, beside the rows. Assets and the reserve standard are no part of it."""

    basis: Basis
    rates: Rates
    series: dict[str, Floats]
    scenarios: int

    @classmethod
    def of(cls, basis: Basis, rates: Rates, scenarios: Scenarios) -> "Projection":
        read = {*basis.funds, *(name for product in basis.products for name in product.series)}
        series = {name: scenarios.series[name] for name in sorted(read) if name in scenarios.series}
        return cls(basis, rates, series, len(scenarios.ids))

    def identity(self) -> str:
        engine = [environment()[name] for name in MUST_MATCH]
        digest = hashlib.sha256(
            json.dumps([asdict(self.basis), self.scenarios, engine], default=str, sort_keys=True).encode()
        )
        for name, array in [*self.rates.items(), *self.series.items()]:
            digest.update(repr((name, array.shape)).encode())
            digest.update(np.ascontiguousarray(array, "<f8").data)
        return digest.hexdigest()

    def totals(self, cells: pl.DataFrame, measures: Sequence[str], pause: Pause = lambda: None) -> Totals:
        totals: Totals = {}
        for formulas, values in self.groups(cells):
            with naming_the_policy(formulas, values):
                sums = project(formulas, self.rows(formulas, values), self.scenarios, measures, pause)
            add_into(totals, {(values["_segment"][0], measure): total for measure, total in sums.items()})
        return totals

    def groups(self, cells: pl.DataFrame) -> Iterator[tuple[Formulas, pl.DataFrame]]:
        """The rows that have something to project, by product and segment, with their inputs resolved."""
        members = with_membership(cells, self.basis).with_row_index("_position")
        for policies in policies_by_product(members, self.basis, self.rates):
            values = policies.values.hstack(policies.cells.select("policy_id", "_position"))
            for rows in values.filter(is_projected()).partition_by("_segment"):
                yield policies.formulas, rows

    def rows(self, formulas: Formulas, values: pl.DataFrame) -> Rows:
        layout = layout_of(formulas)
        issue_age = pl.col("issue_age") if formulas.has_cover else pl.lit(0)
        cover = values.select(
            "_plan", "_duration", issue_age, "_last_age", "_first_month", "_end_month", "_stop_month"
        )
        # What is still missing is not needed, such as the mode of a premium of 0.
        inputs = values.select(layout.columns).fill_null(0.0)
        reads_funds = any(rule.kind == "fund" for rule in formulas.inputs.values())
        if reads_funds:
            funds = [key for key, rule in formulas.inputs.items() if rule.kind == "fund"]
            inputs = inputs.with_columns(pl.col(funds) + len(formulas.series))
        return Rows(
            cover.cast(pl.Int64).to_numpy(order="c", writable=True),
            inputs.to_numpy(order="c", writable=True),
            self._schedules(layout.schedules),
            self._tables(),
            [self.series[name] for name in (*formulas.series, *(self.basis.funds if reads_funds else ()))],
        )

    def _schedules(self, keys: Sequence[str]) -> Floats:
        lists = {
            (position, index): value
            for position, plan in enumerate(self.basis.plans)
            for index, key in enumerate(keys)
            if isinstance(value := plan.values.get(key), tuple)
        }
        years = max(map(len, lists.values()), default=1)
        schedules = np.full((len(self.basis.plans), len(keys), years), np.nan)
        for place, values in lists.items():
            schedules[place] = values + values[-1:] * (years - len(values))
        return schedules

    def _tables(self) -> Floats:
        tables = [self.rates[name] for name in self.basis.tables]
        ages, years = (max((table.shape[axis] for table in tables), default=1) for axis in (0, 1))
        stacked = np.full((len(tables), ages, years), np.nan)
        for position, table in enumerate(tables):
            stacked[position, : len(table)] = np.pad(table, ((0, 0), (0, years - table.shape[1])), "edge")
        return stacked
