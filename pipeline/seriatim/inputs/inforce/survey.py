"""What the in-force adds up to: control totals, horizons, and where the work lies."""

from collections import Counter, defaultdict

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs import limits
from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.cover import is_projected
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.policies import Policies
from seriatim_kernels.engine.layout import layout_of

STRIDE = 32
"""Work is remembered for this many rows together, to keep the survey small."""

OLD_AGE = 95
"""A table that ends before this is likely meant for children or workers, not for the whole of life."""

_MILLIONTHS = 10**6  # control totals are added as whole numbers, since sums of floats vary from run to run


class Survey:
    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        self.rows = 0
        self.months: dict[str, int] = {}
        """By segment, how many months its cash flows run for."""
        self.products: dict[str, set[int]] = defaultdict(set)
        """By segment."""
        self.plans: set[tuple[int, int]] = set()
        """Each plan that has rows, with their product."""
        self.last_rows: dict[str, int] = {}
        """By scenario column, the last month that the projection reads."""
        self.funds: set[str] = set()
        self.ceding: set[str] = set()
        """The segments that have reinsured rows."""
        self.closed_early: Counter[str] = Counter()
        """By table that ends at a young age, the rows whose cover it cuts off."""
        self._totals: dict[tuple[int, bool], Counter[str]] = defaultdict(Counter)
        self._batch_months = np.zeros((2, 2 * BATCH_ROWS))
        self._marks = [np.zeros((3, 1))]

    def add(self, policies: Policies, sound: pl.Series) -> None:
        """Take in one product's rows of the current batch. Those at fault only tell of their segments."""
        formulas = policies.formulas
        for plan, segment in policies.values.select("_plan", "_segment").unique().iter_rows():
            self.plans.add((plan, policies.product))
            self.products[segment].add(policies.product)
            self.months.setdefault(segment, 0)
        if len(self.months) > limits.SEGMENTS:
            raise InputError(f"The in-force has more than the limit of {limits.SEGMENTS:,} segments.")
        values = policies.values.with_columns(policies.cells["_position"]).filter(sound)
        self._add_totals(values)

        values = values.filter(is_projected())
        if values.is_empty():
            return
        for segment, stop in values.group_by("_segment").agg(pl.max("_stop_month")).iter_rows():
            self.months[segment] = max(self.months[segment], int(stop))
        self.ceding.update(values["_segment"].filter(values["quota_share"] > 0).unique())
        for key in (key for key, rule in formulas.inputs.items() if rule.kind == "fund"):
            for fund, end in values.drop_nulls(key).group_by(key).agg(pl.max("_end_month")).iter_rows():
                self.funds.add(self.basis.funds[int(fund)])
                self._reads(self.basis.funds[int(fund)], int(end))
        for series in formulas.series:
            self._reads(series, int(values["_stop_month"].to_numpy().max()) - 1)
        if formulas.has_cover:
            last_age = pl.col("issue_age") + (pl.col("_duration") + pl.col("_end_month") - 1) // 12
            closed = values.filter(last_age == pl.col("_last_age"), pl.col("_last_age") < OLD_AGE)
            for table, rows in closed["mortality_table"].value_counts().iter_rows():
                self.closed_early[self.basis.tables[int(table)]] += rows
        by_scenario = layout_of(formulas).lanes > 1
        months = (values["_stop_month"] - values["_first_month"]).to_numpy()
        self._batch_months[int(by_scenario), values["_position"].to_numpy()] = months

    def end_batch(self, cells: pl.DataFrame) -> None:
        ends = np.append(np.arange(STRIDE, len(cells), STRIDE), len(cells))
        so_far = np.cumsum(self._batch_months[:, : len(cells)], axis=1)[:, ends - 1]
        self._marks.append(self._marks[-1][:, -1:] + np.vstack([ends, so_far]))
        self._batch_months[:] = 0
        self.rows += len(cells)

    def cells_so_far(self, scenarios: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Row counts along the in-force, and the cells projected up to each."""
        rows, months_once, months_by_scenario = np.hstack(self._marks)
        return rows, months_once + scenarios * months_by_scenario

    def control_totals(self, cut_short_only: bool = False) -> dict[str, dict[str, float]]:
        """By plan: rows, and policies, face amount and account value with each row times its count."""
        by_plan: dict[str, Counter[str]] = defaultdict(Counter)
        for (plan, cut_short), totals in sorted(self._totals.items()):
            if cut_short or not cut_short_only:
                by_plan[self.basis.plans[plan].name].update(totals)
        return {
            plan: {name: total if name == "rows" else total / _MILLIONTHS for name, total in totals.items()}
            for plan, totals in by_plan.items()
        }

    def _add_totals(self, values: pl.DataFrame) -> None:
        count = pl.col("policy_count")
        account = pl.col("account_value") if "account_value" in values.columns else pl.lit(0)
        amounts = {
            "policies": count,
            "face_amount": count * pl.col("face_amount"),
            "account_value": count * account,
        }
        totals = values.group_by("_plan", "_cut_short").agg(
            rows=pl.len(),
            **{
                name: (amount * _MILLIONTHS).round().cast(pl.Int128).sum() for name, amount in amounts.items()
            },
        )
        for row in totals.iter_rows(named=True):
            self._totals[row.pop("_plan"), bool(row.pop("_cut_short"))].update(row)

    def _reads(self, series: str, month: int) -> None:
        self.last_rows[series] = max(self.last_rows.get(series, 0), month)
