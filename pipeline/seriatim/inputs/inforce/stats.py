"""Add up the in-force as it is checked: its control totals, its horizons and its work."""

from collections import Counter, defaultdict
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seriatim.errors import InputError
from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.categoricals import Categorical, Mask, fill_nan
from seriatim.inputs.inforce.cohorts import projections, waiting_base
from seriatim.inputs.inforce.control_totals import control_amounts
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.inforce.policies import FUTURE_YEARS, Policies, improvement_limit, is_projected
from seriatim_kernels.ir.rows import layout_of
from seriatim_kernels.ir.treaties import shares_ceded

MAX_SEGMENTS = 1_000

_SHORTEST_STRIDE, _STRIDES = 32, 20_000  # The work is kept by strides of rows, so its size is bounded.
_MILLIONTHS = 10**6  # Control totals are added as whole numbers, so that their order does not matter.
_SPLIT = 2**34  # A batch's whole numbers are added in two parts, each small enough for floats to add exactly.


class InforceStats:
    """What is kept of the in-force after its check, which is all that planning a run needs."""

    def __init__(self, basis: Basis, all_rows: int = 0) -> None:
        """`all_rows` is the size of the whole in-force, of which these statistics may cover only a part."""
        self.basis, self._stride = basis, max(all_rows // _STRIDES, _SHORTEST_STRIDE)
        self.rows = 0
        self.months: dict[str, int] = {}  # Each segment's cash flows last this long.
        self.products: dict[str, set[int]] = defaultdict(set)  # Each segment has these products.
        self.plans: set[tuple[int, int]] = set()  # These pairs of a plan and a product have rows.
        self.last_months: dict[str, int] = {}  # Each scenario series is read up to this month.
        self.funds: set[str] = set()
        self.ceding: set[str] = set()  # These segments have reinsured rows.
        self.treaties: set[str] = set()
        self.waiting_base = 0  # The standard projection draws withdrawal cohorts for this benefit base.
        self.improvement_limits: dict[int, int] = {}  # These plans have a limit, in years.
        self.hashes: dict[tuple[int, int, int], str] = {}  # A batch's key is its file, offset and length.
        self._totals: dict[tuple[int, bool], Counter[str]] = defaultdict(Counter)
        self._work = [np.zeros((3, 1))]  # Each stride has its rows, and the two sums of `_batch_months`.

    @cached_property
    def _batch_months(self) -> NDArray[np.float64]:
        """Each row's months, counted apart for products that are projected once and by scenario."""
        return np.zeros((2, 2 * BATCH_ROWS))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what `merge` does not read, so that a worker sends back little."""
        return {name: value for name, value in vars(self).items() if name not in ("basis", "_batch_months")}

    def merge(self, later: "InforceStats") -> None:
        """Add the statistics of the rows that follow these."""
        self.rows += later.rows
        self.plans |= later.plans
        self.funds |= later.funds
        self.ceding |= later.ceding
        self.treaties |= later.treaties
        self.waiting_base += later.waiting_base
        self.improvement_limits |= later.improvement_limits
        self.hashes |= later.hashes
        self._work += later._work[1:]
        for ours, theirs in (self.months, later.months), (self.last_months, later.last_months):
            ours |= {name: max(month, ours.get(name, 0)) for name, month in theirs.items()}
        for segment, products in later.products.items():
            self.products[segment] |= products
        for group, totals in later._totals.items():
            self._totals[group].update(totals)
        self._require_few_segments()

    def add(self, policies: Policies, at_fault: Mask) -> None:
        """Add one product's rows of the current batch. Rows at fault add only their plans and segments."""
        # A row that has no month to project may still cede a reserve.
        shares = shares_ceded(policies.formulas.inputs, policies.numbers)
        cedes = (policies.numbers["policy_count"] > 0) & (sum(shares.values()) > 0)
        for row in sorted(policies.classification.values):
            if cedes.any() and (cedes & policies.classification.where(row.__eq__)).any():
                self.ceding.add(row.segment)
            self.plans.add((row.plan, row.product))
            self.products[row.segment].add(row.product)
            self.months.setdefault(row.segment, 0)
            if FUTURE_YEARS in policies.numbers and (limit := improvement_limit(row, self.basis)):
                self.improvement_limits[row.plan] = limit
        self._require_few_segments()
        if not at_fault.all():
            valid = policies.take(policies.where(~at_fault)) if at_fault.any() else policies
            self._add_control_totals(valid)
            if (projected := is_projected(valid.numbers)).any():
                self._add_work(valid, projected)

    def end_batch(self, rows: int) -> None:
        starts = np.arange(0, rows, self._stride)
        months = np.add.reduceat(self._batch_months[:, :rows], starts, axis=1)
        self._work.append(np.vstack([np.diff(starts, append=rows), months]))
        self._batch_months[:, :rows] = 0
        self.rows += rows

    def cells_so_far(self, scenarios: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return row counts along the in-force, and the policy months times scenarios up to each."""
        rows, months_once, months_by_scenario = np.hstack(self._work).cumsum(axis=1)
        return rows, months_once + scenarios * months_by_scenario

    def control_totals(self, cut_short_only: bool = False) -> dict[str, dict[str, float]]:
        """Return each plan's rows, policies and amounts, with each amount times its row's count."""
        by_plan: dict[str, Counter[str]] = defaultdict(Counter)
        for (plan, cut_short), totals in sorted(self._totals.items()):
            if cut_short or not cut_short_only:
                by_plan[self.basis.plans[plan].name].update(totals)
        return {
            plan: {name: total if name == "rows" else total / _MILLIONTHS for name, total in totals.items()}
            for plan, totals in by_plan.items()
        }

    def _require_few_segments(self) -> None:
        if len(self.months) > MAX_SEGMENTS:
            raise InputError(f"The in-force has more than the limit of {MAX_SEGMENTS:,} segments.")

    def _add_control_totals(self, policies: Policies) -> None:
        values, rows = policies.numbers, len(policies)
        cut_short = Categorical.from_codes(values["_cut_short"], bool)
        groups = policies.classification.map(lambda row: row.plan).zip(cut_short)
        for group, total in groups.sums(np.array(1.0), rows):
            self._totals[group]["rows"] += int(total)
        amounts = control_amounts(policies.formulas.inputs, partial(opening_value, policies))
        for name, amount in amounts.items():
            millionths = np.rint(amount * _MILLIONTHS)
            high = np.floor(millionths * (1 / _SPLIT))
            for part, unit in ((high, _SPLIT), (millionths - high * _SPLIT, 1)):
                for group, total in groups.sums(part, rows):
                    self._totals[group][name] += int(total) * unit

    def _add_work(self, policies: Policies, projected: Mask) -> None:
        formulas, values = policies.formulas, policies.numbers
        segments = policies.classification.map(lambda row: row.segment)
        stops = np.where(projected, values["_stop_month"], 0)
        for segment, stop in segments.maxima(stops):
            self.months[segment] = max(self.months[segment], int(stop))
        for treaty, shares in shares_ceded(formulas.inputs, values).items():
            if np.any(projected & (shares > 0)):
                self.treaties.add(treaty)
        for key in (key for key, rule in formulas.inputs.items() if rule.kind == "fund"):
            codes = fill_nan(values[key] + 1, 0)  # Code 0 is for the rows without a fund.
            funds = Categorical.from_codes(codes, [None, *self.basis.funds].__getitem__)
            for fund, end in funds.maxima(np.where(projected, values["_end_month"], -1)):
                if fund is not None and end >= 0:
                    self.funds.add(fund)
                    self.last_months[fund] = max(self.last_months.get(fund, 0), int(end))
        self.waiting_base += waiting_base(policies)
        for series in formulas.series:
            self.last_months[series] = max(self.last_months.get(series, 0), int(stops.max()) - 1)
        months = fill_nan(np.maximum(stops - values["_first_month"], 0), 0) * projections(policies)
        self._batch_months[int(layout_of(formulas).reads_scenarios)][policies.positions] = months
