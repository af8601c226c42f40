"""Projecting rows of the in-force to totals by segment: what a worker does with a chunk."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError, RunError
from seriatim.execution.environment import MUST_MATCH, environment
from seriatim.inputs import limits
from seriatim.inputs.basis import AGE_TABLES, Basis, Rates
from seriatim.inputs.inforce.categoricals import filled
from seriatim.inputs.inforce.policies import (
    LISTED,
    Policies,
    is_projected,
    policies_by_product,
    policy_month_of,
)
from seriatim.inputs.scenarios import Scenarios
from seriatim.projection.totals import Totals, add_into
from seriatim_kernels.backends.cpu.kernel import NotFiniteError, Pause, project, weighted_sums
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.interpreter import EventError
from seriatim_kernels.ir.measures import CEDED, MEASURES
from seriatim_kernels.ir.rows import COVER, Rows, layout_of

Floats = NDArray[np.float64]

PresentValues = Callable[[Policies, Floats], Floats]
"""Of each of some rows, at these discount factors by month."""


_KEEP_PROFIT, _INTEREST, _SHOCK_LAPSE, _LEVEL_YEARS = (
    f"post_level.{key}" for key in ("keep_profit", "interest", "shock_lapse", "level_years")
)


def without_post_level_profit(policies: Policies, present_values: PresentValues) -> Policies:
    """The rows, of which those that would make a profit all lapse when the level period ends.

    One that is past that already lapses on the valuation date. Each row's test is its own, and on one policy.
    """
    values = policies.numbers
    if _KEEP_PROFIT not in values:
        return policies
    level_months_left = 12 * values[_LEVEL_YEARS] - values["_duration"]
    tested = (values[_KEEP_PROFIT] == 0) & (values["_end_month"] > level_months_left)
    whole = policies.changed(policy_count=np.array(1.0))
    level = whole.changed(_end_month=level_months_left, _stop_month=level_months_left)

    profits = np.zeros(len(policies))
    for interest in np.unique(values[_INTEREST]):
        discount = (1 + interest) ** (-np.arange(limits.MONTHS + 1) / 12)
        chosen = tested & (values[_INTEREST] == interest)
        if len(rows := policies.where(chosen)):
            profits[rows] = present_values(whole.take(rows), discount)
        if len(rows := policies.where(chosen & (level_months_left > 0))):
            profits[rows] -= present_values(level.take(rows), discount)

    gains = profits > 0
    return policies.changed(
        **{_SHOCK_LAPSE: np.where(gains, 1.0, values[_SHOCK_LAPSE])},
        policy_count=np.where(gains & (level_months_left < 0), 0.0, values["policy_count"]),
    )


def measures_for(detail: bool) -> tuple[str, ...]:
    return MEASURES if detail else ("net_cashflow",)


def retained_count(policies: Policies) -> Floats:
    return policies.numbers["policy_count"] * (1 - policies.numbers["quota_share"])


@contextmanager
def naming_the_policy(policies: Policies, scenario: str = "") -> Iterator[None]:
    try:
        yield
    except EventError as error:
        policy = policies.cells["policy_id"][error.row]
        raise InputError(f"For policy {policy} in month {error.month}{scenario}, {error}") from None
    except NotFiniteError as error:
        policy = policies.cells["policy_id"][error.row]
        raise RunError(f"policy {policy} of product {policies.formulas.name}: {error}") from None


@dataclass(frozen=True)
class Model:
    """All that cash flows depend on, beside the rows. Assets and the reserve standard are no part of it."""

    basis: Basis
    rates: Rates
    series: dict[str, Floats]
    scenarios: int
    use_cache: bool = True
    """Whether kernels may come from the compile cache. It is no part of the identity."""

    @classmethod
    def of(cls, basis: Basis, rates: Rates, scenarios: Scenarios, use_cache: bool = True) -> "Model":
        read = {*basis.funds, *(name for product in basis.products for name in product.series)}
        series = {name: scenarios.series[name] for name in sorted(read) if name in scenarios.series}
        return cls(basis, rates, series, len(scenarios.ids), use_cache)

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
        """Net of reinsurance; and the ceded part of what reserves need, for a segment that cedes any."""
        totals: Totals = {}

        def sums(policies: Policies, measures: Sequence[str]) -> dict[str, ExactSums]:
            with naming_the_policy(policies):
                return project(policies.formulas, self.rows(policies), self.scenarios, measures, pause)

        for policies in self.groups(cells):
            found, ceded_share = sums(policies, measures), policies.numbers["quota_share"]
            if (ceded_share > 0).any():
                ceding = policies.changed(quota_share=1 - ceded_share).take(policies.where(ceded_share > 0))
                ceded = sums(ceding, measures_for(detail=False))
                found |= {CEDED[measure]: total for measure, total in ceded.items()}
            add_into(totals, {(policies.segment, measure): total for measure, total in found.items()})
        return totals

    def groups(self, cells: pl.DataFrame) -> Iterator[Policies]:
        """The rows that have something to project, by product and segment, with their inputs resolved.

        These are the contracts' own terms, gross of reinsurance.
        """
        for policies in policies_by_product(cells, self.basis, self.rates):
            projected = is_projected(policies.numbers)
            segments = policies.members.map(lambda member: member.segment)
            for segment in sorted(set(segments.values)):
                if len(rows := policies.where(projected & segments.where(segment.__eq__))):
                    yield policies.take(rows)

    def rows(self, policies: Policies) -> Rows:
        """As every figure projects them: net of reinsurance, and without post-level profit."""
        tested = without_post_level_profit(policies, self._present_values)
        return self.contract_rows(tested.changed(policy_count=retained_count(tested)))

    def _present_values(self, policies: Policies, discount: Floats) -> Floats:
        """Of each row's gross cash flows, summed over the scenarios if they differ."""
        scenarios = self.scenarios if layout_of(policies.formulas).reads_scenarios else 1
        weights = {"net_cashflow": np.broadcast_to(discount[:, None], (len(discount), scenarios))}
        with naming_the_policy(policies):
            rows = self.contract_rows(policies)
            return weighted_sums(policies.formulas, rows, np.arange(scenarios), weights)["net_cashflow"]

    def contract_rows(self, policies: Policies) -> Rows:
        """Return the rows on the contracts' own terms, which takes no projection."""
        formulas, values, on = policies.formulas, policies.numbers, self.basis.valuation_date
        layout = layout_of(formulas)
        cover = {name: values[f"_{name}"] for name in COVER if f"_{name}" in values} | {
            "plan": policies.members.numbers(lambda member: member.plan),
            "issue_age": values["issue_age"] if formulas.has_cover else np.array(0.0),
            "calendar": np.array(12.0 * on.year + on.month - (on.day <= 15)),
        }
        kinds = {key: formulas.inputs[key].kind for key in layout.columns}
        first = {"fund": len(formulas.series), "age table": len(self.basis.tables)}

        def column(key: str) -> Floats:
            if kinds[key] == "date":
                return policy_month_of(key, values)
            # What is still missing is not needed, such as the mode of a premium of 0.
            numbers = filled(values[key] + first[kinds[key]] if kinds[key] in first else values[key], 0)
            return np.where(numbers == LISTED, np.nan, numbers) if key in layout.schedules else numbers

        funds = self.basis.funds if "fund" in kinds.values() else ()
        age_tables = self.basis.age_tables if "age table" in kinds.values() else ()
        return Rows(
            len(policies),
            cover,
            [column(key) for key in layout.columns],
            self._schedules(layout.schedules),
            self._tables([*self.basis.tables, *(AGE_TABLES + name for name in age_tables)]),
            [self.series[name] for name in (*formulas.series, *funds)],
            self.use_cache,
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

    def _tables(self, names: Sequence[str]) -> Floats:
        tables = [self.rates[name] for name in names]
        ages, years = (max((table.shape[axis] for table in tables), default=1) for axis in (0, 1))
        stacked = np.full((len(tables), ages, years), np.nan)
        for position, table in enumerate(tables):
            stacked[position] = np.pad(table, ((0, ages - len(table)), (0, years - table.shape[1])), "edge")
        return stacked
