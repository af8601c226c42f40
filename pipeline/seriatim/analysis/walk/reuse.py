"""The totals of a walk's steps. A segment is projected only if no totals at hand fit its rows and model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from seriatim.analysis.revaluation import Conditions, Revaluation, revalue, with_totals
from seriatim.analysis.staging import StagedRows
from seriatim.analysis.walk.experience import GIVEN_RESERVES
from seriatim.inputs.inforce.policies import policies_by_product, with_plan_and_segment
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.projection.model import Model
from seriatim.projection.totals import Totals, TotalsByBasis, add_bases_into
from seriatim.runs.run import Run
from seriatim.runtime.executor import Executor
from seriatim.standards.reserves import Segments
from seriatim_kernels.exact import ExactSums
from seriatim_kernels.ir.measures import CASH_VALUE, YEAR_END_ACCOUNT


class Projected(NamedTuple):
    """A step has its conditions and, by segment, all that its `stochastic` and `filed` totals depend on."""

    conditions: Conditions
    stochastic: Mapping[str, object]
    filed: Mapping[str, object]

    @classmethod
    def of(
        cls, conditions: Conditions, rows: Sequence[StagedRows], stats: InforceStats, markets: Run
    ) -> Self:
        """Describe some rows under conditions whose scenarios are those of the run `markets`."""
        hashes, models = _row_hashes(conditions.model, rows), _identities(conditions, stats)
        stochastic = {name: (model, hashes[name, False]) for name, model in models.items()}
        filed = {
            name: (stochastic[name], hashes[name, True], markets, segment)
            for name, segment in conditions.segments.items()
        }
        return cls(conditions, stochastic, filed)

    async def revalued(
        self, executor: Executor, rows: Sequence[StagedRows], known: Sequence[Self]
    ) -> Revaluation:
        """Return the figures of these rows, and project only the segments that no known totals fit."""
        totals, stale = _reused(known, self, "stochastic", "totals_by_basis")
        filed, refiled = _reused(known, self, "filed", "filed_totals")
        conditions = replace(self.conditions, totals_by_basis=totals, filed_totals=filed)
        return await revalue(executor, conditions, rows, stale=stale, refiled=refiled)

    async def as_run_without(self, executor: Executor, run: Run, rows: Sequence[StagedRows]) -> Self:
        """Take a run's totals less those of some of its rows, which is sound because totals are exact."""
        whole, segments = Conditions.of(run), self.conditions.segments
        blank = replace(whole, totals_by_basis={}, filed_totals={})
        part = await with_totals(executor, blank, rows, stale=whole.segments)

        def less(all_rows: TotalsByBasis, some: TotalsByBasis) -> TotalsByBasis:
            return {basis: _trimmed(all_rows.get(basis, {}), each, segments) for basis, each in some.items()}

        totals = less(whole.totals_by_basis, part.totals_by_basis)
        filed = less(whole.filed_totals, part.filed_totals)
        return self._replace(conditions=replace(self.conditions, totals_by_basis=totals, filed_totals=filed))


def _row_hashes(model: Model, sources: Sequence[StagedRows]) -> Counter[tuple[str, bool]]:
    """Hash each segment's resolved inputs, in any row order. Its given reserves have a hash of their own."""
    hashes = Counter[tuple[str, bool]]()
    for source in sources:
        for policies in policies_by_product(source.read(0, source.rows), model.basis, model.rates):
            own = {key: np.broadcast_to(each, len(policies)) for key, each in policies.numbers.items()}
            given = pl.selectors.by_name(GIVEN_RESERVES, require_all=False)
            rows = with_plan_and_segment(policies.frame, model.basis).select(
                "policy_id", "_plan", "_segment", given
            )
            rows = rows.with_columns(pl.DataFrame(own)).filter(pl.col("policy_count") > 0)
            for is_given, columns in {False: ~given, True: given | pl.selectors.by_name("policy_id")}.items():
                sums = rows.group_by("_segment").agg(
                    pl.struct(columns).hash().cast(pl.Int128).sum().alias("hash")
                )
                hashes.update({(name, is_given): total for name, total in sums.rows()})
    return hashes


def _identities(conditions: Conditions, stats: InforceStats) -> dict[str, str]:
    """Return the identity of each segment's model, with only the scenario months that the segment reads."""
    model = conditions.model

    @cache
    def identity(products: frozenset[int], months: int) -> str:
        formulas = [model.basis.products[each] for each in products]
        names = {name for each in formulas for name in model.basis.series_read(each)}
        read = {name: min(stats.last_months.get(name, -1), months) + 1 for name in names}
        if any(each.prescribed for each in formulas):  # The model has made its further series.
            read |= dict.fromkeys(model.series.keys() - conditions.scenarios.series.keys(), 1)
        return replace(
            model, series={name: path[: read.get(name, 0)] for name, path in model.series.items()}
        ).identity()

    return {
        name: identity(frozenset(stats.products[name]), each.months)
        for name, each in conditions.segments.items()
    }


def _reused(
    known: Sequence[Projected], wanted: Projected, kind: str, field: str
) -> tuple[TotalsByBasis, list[str]]:
    """Return the known totals of one kind that fit the wanted segments, and the segments that none fit."""
    found: TotalsByBasis = {}
    missing = dict(getattr(wanted, kind))
    for each in known:
        fitting = {name for name, key in missing.items() if getattr(each, kind).get(name) == key}
        for basis, totals in getattr(each.conditions, field).items():
            add_bases_into(found, {basis: {key: sums for key, sums in totals.items() if key[0] in fitting}})
        missing = {name: key for name, key in missing.items() if name not in fitting}
    return found, list(missing)


def _trimmed(whole: Totals, part: Totals, segments: Segments) -> Totals:
    """Return totals less a part, and without the later periods that only the part had reached."""
    left = whole | {key: whole[key] + ExactSums(-sums.coarse, -sums.fine) for key, sums in part.items()}
    trimmed = {}
    for (name, measure), sums in left.items():
        if segment := segments.get(name):
            is_yearly, is_opening = measure.endswith(YEAR_END_ACCOUNT), measure.endswith(CASH_VALUE)
            periods = segment.years + 1 if is_yearly else 1 if is_opening else segment.months
            trimmed[name, measure] = ExactSums(sums.coarse[:periods], sums.fine[:periods])
    return trimmed
