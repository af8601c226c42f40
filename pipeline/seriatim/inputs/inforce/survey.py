"""What the in-force adds up to: control totals, horizons, and where the work lies."""

from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs import limits
from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.categoricals import Mask, categorical, filled
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.policies import FUTURE_YEARS, Policies, is_projected, is_under_vm20
from seriatim_kernels.ir.rows import layout_of

STRIDE = 32
"""Work is remembered for this many rows together, to keep the survey small."""

_MILLIONTHS = 10**6  # control totals are added as whole numbers, since sums of floats vary from run to run
_HALF = 2**34  # split here, the whole numbers of a batch are small enough for floats to add exactly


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
        self.hashes: dict[tuple[int, int, int], str] = {}
        """The `content_hash` of each batch, by its file, offset and rows."""
        self.improving_under_vm20: set[int] = set()
        """The plans that have mortality improvement and rows in a vm20 segment."""
        self._totals: dict[tuple[int, bool], Counter[str]] = defaultdict(Counter)
        self._batch_months = np.zeros((2, 2 * BATCH_ROWS))
        self._marks = [np.zeros((3, 1))]

    def add(self, policies: Policies, at_fault: Mask) -> None:
        """Take in one product's rows of the current batch. Those at fault only tell of their segments."""
        for plan, product, segment in sorted(policies.members.values):
            self.plans.add((plan, product))
            self.products[segment].add(product)
            self.months.setdefault(segment, 0)
        if FUTURE_YEARS in policies.numbers:
            limited = (member for member in policies.members.values if is_under_vm20(member, self.basis))
            self.improving_under_vm20.update(member.plan for member in limited)
        if len(self.months) > limits.SEGMENTS:
            raise InputError(f"The in-force has more than the limit of {limits.SEGMENTS:,} segments.")
        if not at_fault.all():
            sound = policies.take(policies.where(~at_fault)) if at_fault.any() else policies
            self._add_totals(sound)
            if (projected := is_projected(sound.numbers)).any():
                self._add_work(sound, projected)

    def end_batch(self, rows: int) -> None:
        starts = np.arange(0, rows, STRIDE)
        so_far = np.add.reduceat(self._batch_months[:, :rows], starts, axis=1).cumsum(axis=1)
        self._marks.append(self._marks[-1][:, -1:] + np.vstack([np.minimum(starts + STRIDE, rows), so_far]))
        self._batch_months[:, :rows] = 0
        self.rows += rows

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

    def _add_totals(self, policies: Policies) -> None:
        values, rows = policies.numbers, len(policies)
        groups = policies.members.map(lambda member: member.plan).beside(
            categorical(bool, values["_cut_short"])
        )
        for group, total in groups.totals(np.array(1.0), rows):
            self._totals[group]["rows"] += int(total)
        count = values["policy_count"]
        amounts = {
            "policies": count,
            "face_amount": count * values["face_amount"],
            "account_value": count * values["account_value"] if "account_value" in values else np.array(0.0),
        }
        for name, amount in amounts.items():
            millionths = np.rint(filled(amount, 0) * _MILLIONTHS)
            high = np.floor(millionths * (1 / _HALF))
            for part, unit in ((high, _HALF), (millionths - high * _HALF, 1)):
                for group, total in groups.totals(part, rows):
                    self._totals[group][name] += int(total) * unit

    def _add_work(self, policies: Policies, projected: Mask) -> None:
        formulas, values = policies.formulas, policies.numbers
        segments = policies.members.map(lambda member: member.segment)
        stops = np.where(projected, values["_stop_month"], 0)
        for segment, stop in segments.largest(stops):
            self.months[segment] = max(self.months[segment], int(stop))
        if (ceded := values["quota_share"] > 0).any():
            for segment, any_ceded in segments.largest(np.where(ceded & projected, 1.0, 0.0)):
                if any_ceded:
                    self.ceding.add(segment)
        for key in (key for key, rule in formulas.inputs.items() if rule.kind == "fund"):
            funds = categorical([None, *self.basis.funds].__getitem__, filled(values[key] + 1, 0))
            for fund, end in funds.largest(np.where(projected, values["_end_month"], -1)):
                if fund is not None and end >= 0:
                    self.funds.add(fund)
                    self._reads(fund, int(end))
        for series in formulas.series:
            self._reads(series, int(stops.max()) - 1)
        by_scenario = layout_of(formulas).reads_scenarios
        months = np.maximum(stops - values["_first_month"], 0)
        self._batch_months[int(by_scenario)][policies.positions] = filled(months, 0)

    def _reads(self, series: str, month: int) -> None:
        self.last_rows[series] = max(self.last_rows.get(series, 0), month)
