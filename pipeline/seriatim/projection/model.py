"""The model, which turns rows of the in-force into cash flows.

`Model.totals` is where a chunk meets the kernel: it groups the rows by product and segment, turns each group
into arrays, and has the back end project them with the product's formulas.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError, RunError
from seriatim.inputs.assumptions.table import stack
from seriatim.inputs.basis import MAX_MONTHS, TABLE_KINDS, Basis, Rates
from seriatim.inputs.inforce.categoricals import fill_nan
from seriatim.inputs.inforce.cohorts import split_into_cohorts
from seriatim.inputs.inforce.lookups import RowTables, is_tabled
from seriatim.inputs.inforce.policies import (
    Policies,
    is_projected,
    policies_by_product,
    policy_month_of,
    with_plan_and_segment,
)
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.standard_projection import prescribed_series
from seriatim.projection.totals import CEDED, NET, Totals, TotalsByBasis, add_into
from seriatim.runtime.environment import Device, environment, source_hash
from seriatim.runtime.worker import begin_phase, stop_if_cancelled
from seriatim_kernels.backends import EventError, NotFiniteError, get_backend
from seriatim_kernels.dsl.inputs import POST_LEVEL_ROLES
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.graph import ROLLED_MONTHS
from seriatim_kernels.ir.measures import (
    CASH_VALUE,
    CEDED_PREFIX,
    FOR_RESERVES,
    NET_CASHFLOW,
    YEAR_END_ACCOUNT,
    detail_measures,
    hedge_targets,
)
from seriatim_kernels.ir.rows import COVER, IN_TABLE, Floats, Rows, layout_of
from seriatim_kernels.ir.treaties import shares_ceded, treaty_measures, with_treaties

PROJECTION_CODE = (
    "seriatim.inputs.assumptions.labels",
    "seriatim.inputs.assumptions.table",
    "seriatim.inputs.basis",
    "seriatim.inputs.inforce.categoricals",
    "seriatim.inputs.inforce.cohorts",
    "seriatim.inputs.inforce.coverage",
    "seriatim.inputs.inforce.lookups",
    "seriatim.inputs.inforce.policies",
    "seriatim.inputs.standard_projection",
    "seriatim.projection.model",
    "seriatim.projection.passes",
    "seriatim.projection.prescribed",
    "seriatim.projection.totals",
    "seriatim_kernels.backends",
    "seriatim_kernels.dsl.inputs",
    "seriatim_kernels.dsl.policy",
    "seriatim_kernels.dsl.state",
    "seriatim_kernels.exact",
    "seriatim_kernels.ir.graph",
    "seriatim_kernels.ir.interpreter",
    "seriatim_kernels.ir.measures",
    "seriatim_kernels.ir.operations",
    "seriatim_kernels.ir.resume",
    "seriatim_kernels.ir.rows",
    "seriatim_kernels.ir.simplify",
    "seriatim_kernels.ir.treaties",
    "seriatim_kernels.products.features.prescribed_tables",
    "seriatim_kernels.products.standard_projection",
    "seriatim_kernels.reserves.prescribed",
    "seriatim_kernels.reserves.standards",
)
"""Only an edit to this code can change a chunk's totals, so only such an edit invalidates a checkpoint.

The products and their recording are not listed, because the formulas that they give are hashed as data.
"""


@dataclass(frozen=True)
class Weights:
    """The weights that add a policy's measures, over months and scenarios, into one figure.

    A present value, a cash value and a share of the tail are all such figures.
    """

    scenarios: NDArray[np.intp]
    """Only the scenarios at these positions are projected."""
    by_measure: Mapping[str, Floats]
    """Each measure has its weights by period and scenario."""

    def of(self, measure: str, periods: int) -> Floats:
        """Return a measure's weights, or zeros for this many periods if it has none."""
        return self.by_measure.get(measure, np.zeros((periods, len(self.scenarios))))


CASH_VALUE_TODAY = Weights(np.zeros(1, np.intp), {CASH_VALUE: np.ones((1, 1))})

PolicyFigures = Mapping[str, Mapping[str, Weights]]
"""Each named figure has its weights by segment. A row of a segment that is left out gets 0."""


@dataclass(frozen=True)
class Model:
    """Everything but the rows that cash flows depend on: products, assumptions, tables and scenarios."""

    basis: Basis
    rates: Rates
    series: dict[str, Floats]
    """These are the scenario columns that the products read, each by month and scenario."""
    scenarios: int
    use_cache: bool = True
    """This says whether kernels may come from the compile cache. It is no part of the identity."""

    @classmethod
    def of(cls, basis: Basis, rates: Rates, scenarios: Scenarios, use_cache: bool = True) -> Self:
        read = {*basis.funds, *(name for product in basis.products for name in product.series)}
        series = {name: scenarios.series[name] for name in sorted(read) if name in scenarios.series}
        series |= prescribed_series(scenarios) if basis.prescribed_segments else {}
        return cls(basis, rates, series, len(scenarios.ids), use_cache)

    def totals(self, frame: pl.DataFrame, measures: Sequence[str], *, ceded: bool = False) -> TotalsByBasis:
        """Project the rows, and return their totals net of reinsurance and, if asked, the `ceded` part."""
        totals: TotalsByBasis = {NET: {}}
        for policies in self.groups(frame):
            targets = [name for name in hedge_targets([policies.formulas]) if name in measures]
            of_treaties = [CEDED_PREFIX + name for name in (NET_CASHFLOW, *targets) if ceded]
            sums = project_rows(policies, self.rows(policies), self.scenarios, [*measures, *of_treaties])
            parts = {name: sums.pop(CEDED_PREFIX + name, None) for name in (*FOR_RESERVES, *targets)}
            add_into(totals[NET], {(policies.segment, name): each for name, each in sums.items()})
            if ceded and parts[NET_CASHFLOW]:
                add_into(totals.setdefault(CEDED, {}), _while_ceded(policies, parts))
        return totals

    def policy_figures(self, frame: pl.DataFrame, figures: PolicyFigures) -> pl.DataFrame:
        """Project the rows, and return each one's `policy_id`, `plan`, `segment` and figures, in order."""
        found = {name: np.zeros(len(frame)) for name in figures}
        for policies in self.groups(frame):
            rows = self.rows(policies)
            for name, by_segment in figures.items():
                if weights := by_segment.get(policies.segment):
                    found[name][policies.positions] += _weighted_sums(policies, rows, weights)
        classified = with_plan_and_segment(frame, self.basis)
        plans = pl.Series([plan.name for plan in self.basis.plans]).gather(classified["_plan"])
        return classified.select("policy_id", plan=plans, segment="_segment").hstack(pl.DataFrame(found))

    def measures(self, detail: bool) -> tuple[str, ...]:
        """Return the monthly measures that a run totals, with or without detail."""
        in_detail = *detail_measures(self.basis.products), *treaty_measures(self.basis.treaties)
        return (
            tuple(dict.fromkeys(in_detail)) if detail else (NET_CASHFLOW, *hedge_targets(self.basis.products))
        )

    def identity(self, device: Device = "cpu") -> str:
        """Return a hash that changes with anything, other than the rows, that can change their totals."""
        engine = [source_hash(*PROJECTION_CODE), environment()["numba"], environment()["llvmlite"], device]
        plans = tuple(replace(plan, values=dict(plan.plain_values)) for plan in self.basis.plans)
        basis = asdict(replace(self.basis, plans=plans))
        settings = json.dumps([basis, self.scenarios, engine], default=str, sort_keys=True)
        digest = hashlib.sha256(settings.encode())
        for name, array in [*self.rates.items(), *self.series.items()]:
            digest.update(repr((name, array.shape)).encode())
            digest.update(np.ascontiguousarray(array, "<f8").data)
        return digest.hexdigest()

    def in_segments(self, frame: pl.DataFrame, segments: Collection[str]) -> pl.DataFrame:
        """Return those of the rows that belong to these segments."""
        return frame.filter(with_plan_and_segment(frame, self.basis)["_segment"].is_in(list(segments)))

    def groups(self, frame: pl.DataFrame) -> Iterator[Policies]:
        """Yield the groups of rows to project. A row is in several if its withdrawals have cohorts."""
        for policies in self.whole_groups(frame):
            yield from split_into_cohorts(policies)

    def whole_groups(self, frame: pl.DataFrame) -> Iterator[Policies]:
        """Yield the rows that have something to project, by product and segment, with their inputs resolved.

        Their formulas are net of the treaties to which any of the group's rows cedes.
        """
        for policies in policies_by_product(frame, self.basis, self.rates):
            projected = is_projected(policies.numbers)
            segments = policies.classification.map(lambda row: row.segment)
            for segment in sorted(set(segments.values)):
                if len(rows := policies.where(projected & segments.where(segment.__eq__))):
                    own = policies.take(rows)
                    treaties = shares_ceded(own.formulas.inputs, own.numbers)
                    yield replace(own, formulas=with_treaties(own.formulas, treaties))

    def rows(self, policies: Policies) -> Rows:
        """Return the kernel's arrays for the rows, without post-level profit."""
        if policies.formulas.with_role("keep post-level profit"):
            gross = replace(policies, formulas=self.basis.formulas(policies.product))
            policies = self._without_post_level_profit(gross)
        return self.contract_rows(policies)

    def contract_rows(self, policies: Policies) -> Rows:
        """Return the kernel's arrays for the rows on the contracts' own terms, without projecting them."""
        formulas, values = policies.formulas, policies.numbers
        cover = {name: values[f"_{name}"] for name in COVER if f"_{name}" in values} | {
            "plan": policies.classification.numbers(lambda row: row.plan),
            "issue_age": values["issue_age"] if formulas.has_cover else np.array(0.0),
        }
        columns, tables, series = [], {}, self.basis.series_read(formulas)
        for key in layout_of(formulas).columns:
            kind, numbers = formulas.inputs[key].kind, values[key]
            if kind == "date":
                numbers = policy_month_of(key, values)
            elif kind == "fund":
                numbers = numbers + len(formulas.series)
            elif kind in TABLE_KINDS or is_tabled(policies, key):
                found = RowTables.of(policies, key)
                tables[key] = stack(found.tables)
                numbers = (
                    found.positions if kind in TABLE_KINDS else fill_nan(IN_TABLE + found.positions, numbers)
                )
            columns.append(
                fill_nan(numbers, 0)
            )  # What is missing is not needed, as a premium of 0 has no mode.
        return Rows(
            len(policies), cover, columns, tables, [self.series[name] for name in series], self.use_cache
        )

    def _without_post_level_profit(self, policies: Policies) -> Policies:
        """Return the rows, of which those that would make a profit after their level period lapse at its end.

        VM-20 section 9.D.6 lets no term policy count that profit, though losses stay. A row that is past its
        level period lapses on the valuation date. Each row is tested alone, and for one policy.
        """
        values = policies.numbers
        keys = {role: key for role in POST_LEVEL_ROLES for key in policies.formulas.with_role(role)}
        interest, shock_lapse = values[keys["post-level interest"]], keys["shock lapse"]
        level_months_left = 12 * values[keys["level period"]] - values["_duration"]
        tested = (values[keys["keep post-level profit"]] == 0) & (values["_end_month"] > level_months_left)
        if ROLLED_MONTHS in values:  # A rolled row that is past its level period has had its test.
            tested = tested & ~((values[ROLLED_MONTHS] > 0) & (level_months_left < 0))
        whole = policies.with_numbers(policy_count=np.array(1.0))
        level = whole.with_numbers(_end_month=level_months_left, _stop_month=level_months_left)
        has_level_part = level_months_left > 0
        if policies.formulas.maturity:
            # What the last level month owes falls in the next, by which time everyone has lapsed.
            level = whole.with_numbers(**{shock_lapse: np.array(1.0)})
            has_level_part = level_months_left >= 0

        profits = np.zeros(len(policies))
        for rate in np.unique(interest):
            discount = (1 + rate) ** (-np.arange(MAX_MONTHS + 1) / 12)
            chosen = tested & (interest == rate)
            if len(rows := policies.where(chosen)):
                profits[rows] = self._present_values(whole.take(rows), discount)
            if len(rows := policies.where(chosen & has_level_part)):
                profits[rows] -= self._present_values(level.take(rows), discount)

        gains = profits > 0
        return policies.with_numbers(
            **{shock_lapse: np.where(gains, 1.0, values[shock_lapse])},
            policy_count=np.where(gains & (level_months_left < 0), 0.0, values["policy_count"]),
        )

    def _present_values(self, policies: Policies, discount: Floats) -> Floats:
        """Return the present value of each row's gross cash flows, summed over any scenarios that differ."""
        scenarios = self.scenarios if layout_of(policies.formulas).reads_scenarios else 1
        weights = {NET_CASHFLOW: np.broadcast_to(discount[:, None], (len(discount), scenarios))}
        return _weighted_sums(policies, self.contract_rows(policies), Weights(np.arange(scenarios), weights))


def project_rows(
    policies: Policies, rows: Rows, scenarios: int, measures: Sequence[str]
) -> dict[str, ExactSums]:
    """Run the kernel on one group's arrays, for those of the measures that its formulas have."""
    measures = [name for name in measures if name in policies.formulas.monthly.measures]
    with naming_the_policy(policies):
        return get_backend().project(policies.formulas, rows, scenarios, measures, _between_slices)


def _while_ceded(policies: Policies, parts: Mapping[str, ExactSums | None]) -> Totals:
    """End the ceded totals with the last ceded row, so that their length does not depend on the chunks."""
    is_ceded = sum(shares_ceded(policies.formulas.inputs, policies.numbers).values()) > 0
    months = int(np.max(policies.numbers["_stop_month"] * is_ceded))
    periods = dict.fromkeys(parts, months) | {YEAR_END_ACCOUNT: (months + 11) // 12, CASH_VALUE: 1}
    return {
        (policies.segment, name): ExactSums(sums.coarse[: periods[name]], sums.fine[: periods[name]])
        for name, sums in parts.items()
        if sums
    }


@contextmanager
def naming_the_policy(policies: Policies, scenario: str = "") -> Iterator[None]:
    """Surround a call of the kernel, and turn its failure on a row into a message that names the policy.

    On a worker, the time until the first slice of rows counts as compiling, which holds back deadlines.
    """
    begin_phase("compile")
    try:
        yield
    except EventError as error:
        policy = policies.frame["policy_id"][error.row]
        raise InputError(f"For policy {policy} in month {error.month}{scenario}, {error}") from None
    except NotFiniteError as error:
        policy = policies.frame["policy_id"][error.row]
        raise RunError(f"policy {policy} of product {policies.formulas.name}: {error}") from None
    begin_phase("read")


def _weighted_sums(policies: Policies, rows: Rows, weights: Weights) -> Floats:
    with naming_the_policy(policies):
        formulas, scenarios = policies.formulas, weights.scenarios
        sums = get_backend().weighted_sums(formulas, rows, scenarios, weights.by_measure, _between_slices)
    return np.asarray(sum(sums.values()))


def _between_slices() -> None:
    """Count the time as the kernel's, and stop if cancelled. It is called before each slice of rows."""
    begin_phase("kernel")
    stop_if_cancelled()
