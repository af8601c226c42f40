"""The blocks that lie between two runs: some rows, on one run's markets, assumptions or model."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from seriatim.analysis.runs import policies_in
from seriatim.inputs.basis import AGE_TABLES, Basis, Rates
from seriatim.inputs.inforce.breach import rows_at_fault
from seriatim.inputs.inforce.cover import is_projected
from seriatim.inputs.inforce.extract import content_hash
from seriatim.inputs.inforce.rules import cover_breaches, input_breaches
from seriatim.inputs.plans import Plan
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.source import ONE_YEAR_YIELD
from seriatim.inputs.segments import SegmentBasis, with_yields
from seriatim.valuation.projection import Projection
from seriatim.valuation.run import Run
from seriatim_kernels import ProductError
from seriatim_kernels.assets import monthly_growth
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.formulas.record import record
from seriatim_kernels.products import BUILT_IN


@dataclass(frozen=True)
class Mix:
    """Which run each ingredient is taken from."""

    date: Run
    markets: Run
    assumptions: Run
    model: Run
    assets: Run

    def basis(self) -> Basis:
        """With only the plans that both the assumptions and the model have."""
        on, assumed, model, markets = (
            run.record.projection.basis for run in (self.date, self.assumptions, self.model, self.markets)
        )
        modelled = {plan.name.casefold(): plan for plan in model.plans}
        products = list(model.products)

        def mixed(plan: Plan, other: Plan) -> Plan:
            if plan.product is not None and other.product is not None:
                own = assumed.products[plan.product]
                if _differ_only_in_features(own, model.products[other.product]):
                    products.extend([] if own in products else [own])
                    return replace(plan, product=products.index(own))
            declared = assumed.products if plan.product is None else [assumed.products[plan.product]]
            # An input that only the other model has is part of that model.
            extra = {k: v for k, v in other.values.items() if not any(k in each.inputs for each in declared)}
            return replace(plan, product=other.product, features=other.features, values=extra | plan.values)

        plans = [
            mixed(plan, other) for plan in assumed.plans if (other := modelled.get(plan.name.casefold()))
        ]
        return replace(
            assumed,
            valuation_date=on.valuation_date,
            new_business=on.new_business,
            products=tuple(products),
            plans=tuple(plans),
            tables=tuple(name for name in self.rates() if not name.startswith(AGE_TABLES)),
            age_tables=tuple(
                name.removeprefix(AGE_TABLES) for name in self.rates() if name.startswith(AGE_TABLES)
            ),
            funds=markets.funds,
        )

    def rates(self) -> Rates:
        """The assumptions' tables, and any that only the other run has."""
        rates = dict(self.assumptions.record.projection.rates)
        names = {name.casefold() for name in rates}
        for other in (self.date, self.model):
            rates |= {
                name: q for name, q in other.record.projection.rates.items() if name.casefold() not in names
            }
        return rates

    def can_value(self, cells: pl.DataFrame) -> pl.Series:
        """For each row, whether its plan, tables, funds and series are all here."""
        basis, rates = self.basis(), self.rates()
        sound = np.zeros(len(cells), bool)
        for policies in policies_in(cells, basis, rates):
            if self.markets.record.scenarios.series.keys() >= set(policies.formulas.series):
                breaches = [*input_breaches(policies, basis, True), *cover_breaches(policies, basis, rates)]
                sound[policies.cells["_position"].to_numpy()] = ~rows_at_fault(breaches)
        return pl.Series(sound)


class Bridge:
    """Rows on a mix, as `value` would have set them up."""

    def __init__(self, mix: Mix, cells: pl.DataFrame) -> None:
        self.cells, basis, rates = cells, mix.basis(), mix.rates()
        months: dict[str, int] = {}
        needs: dict[str, int] = {}
        kept = mix.markets.record.scenarios
        # A run keeps only the yields that it needed, so assets that need others change with the markets.
        own = {
            name: each
            for name, each in mix.assets.manifest.segments.items()
            if kept.series.keys() >= {*each.yields}
        }
        known = mix.markets.manifest.segments | own
        for policies in policies_in(cells, basis, rates):
            values = policies.values[policies.where(is_projected(policies.numbers))]
            for name, stop in values.group_by("_segment").agg(pl.max("_stop_month")).iter_rows():
                months[name] = max(months.get(name, 0), int(stop))
                known.setdefault(name, SegmentBasis(policies.formulas.standard, None, 0.0, None, 0, 0))
                for series in policies.formulas.series:
                    needs[series] = max(needs.get(series, 0), int(stop) - 1)
            for key in (key for key, rule in policies.formulas.inputs.items() if rule.kind == "fund"):
                for fund, end in values.drop_nulls(key).group_by(key).agg(pl.max("_end_month")).iter_rows():
                    needs[basis.funds[int(fund)]] = max(needs.get(basis.funds[int(fund)], 0), int(end))

        self.segments: dict[str, SegmentBasis] = {}
        for name, count in sorted(months.items()):
            years = -(-count // 12)
            self.segments[name] = replace(
                known[name], months=count, years=min(years, basis.projection_years or years)
            )
        needs = with_yields(needs, self.segments)
        self.has_other_assets = bool(months.keys() & (mix.assets.manifest.segments.keys() - own.keys()))

        short = {name: month for name, month in needs.items() if month >= len(kept.series[name])}
        longer = {name: _held_flat(kept, name, month, name in basis.funds) for name, month in short.items()}
        self.is_extended = bool(short)
        self.scenarios = replace(kept, series=kept.series | longer)
        self.projection = Projection.of(basis, rates, self.scenarios)
        self._needs = needs

    def identity(self) -> tuple[str, str]:
        """The same for two bridges whose cash flows must be."""
        read = {name: path[: self._needs.get(name, -1) + 1] for name, path in self.projection.series.items()}
        return replace(self.projection, series=read).identity(), content_hash(self.cells.sort("policy_id"))


def _differ_only_in_features(one: Formulas, other: Formulas) -> bool:
    """A run keeps formulas, not code, so this can be shown only of a product that we can record again."""
    if one.features == other.features or (product := BUILT_IN.get(one.name)) is None:
        return False
    try:
        return all(record(product, each.features)[0] == each for each in (one, other))
    except ProductError:
        return False


def _held_flat(scenarios: Scenarios, name: str, month: int, is_fund: bool) -> np.ndarray:
    """A run keeps only the months that it needed. Later ones are as under `extend = "flat"`."""
    path = scenarios.series[name]
    held = monthly_growth(scenarios.series[ONE_YEAR_YIELD][-1], 0) - 1 if is_fund else path[-1]
    return np.vstack([path, np.broadcast_to(held, (month + 1 - len(path), len(held)))])
