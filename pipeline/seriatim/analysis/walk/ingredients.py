"""The conditions of one step of a walk, which takes each of its ingredients from one of two runs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from seriatim.analysis.revaluation import Conditions
from seriatim.inputs.basis import AGE_TABLES, Basis, Plan, template_fields
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.segments import TEN_YEAR_YIELD, SegmentBasis, with_indices, with_yields
from seriatim.projection.model import Model
from seriatim.runs.run import Run
from seriatim.standards.reinsurance import GIVEN_AMOUNTS
from seriatim_kernels import ProductError
from seriatim_kernels.ir.graph import ROLLED_MONTHS, Formulas
from seriatim_kernels.ir.record import record
from seriatim_kernels.ir.resume import resumable
from seriatim_kernels.products import BUILT_IN


@dataclass(frozen=True)
class Ingredients:
    """Each field names an ingredient of a walk's step, and holds the run from which it is taken."""

    date: Run
    given_reserves: Run
    rows: Run
    scenarios: Run
    assumptions: Run
    formulas: Run
    assets: Run

    @cached_property
    def model(self) -> Model:
        """Return the step's model, which has only the plans that its assumptions and formulas both have."""
        runs = self.date, self.scenarios, self.assumptions, self.formulas
        dated, markets, assumed, modelled = (run.record.model for run in runs)
        rates = dict(assumed.rates)
        names = {name.casefold() for name in rates}
        for other in (dated, modelled):
            rates |= {name: table for name, table in other.rates.items() if name.casefold() not in names}
        products, plans = _merge_plans(assumed.basis, modelled.basis)
        if self.formulas is not self.date and any(
            ROLLED_MONTHS in each.inputs for each in dated.basis.products
        ):
            products = tuple(map(resumable, products))  # The current rows are rolled ones.
        scenarios = self.scenarios.record.scenarios
        basis = replace(
            assumed.basis,
            valuation_date=dated.basis.valuation_date,
            new_business=dated.basis.new_business,
            products=products,
            plans=plans,
            tables=tuple(name for name in rates if not name.startswith(AGE_TABLES)),
            age_tables=tuple(name.removeprefix(AGE_TABLES) for name in rates if name.startswith(AGE_TABLES)),
            funds=markets.basis.funds,
            prescribed_segments=modelled.basis.prescribed_segments * (TEN_YEAR_YIELD in scenarios.series),
            base_per_draw=self.rows.record.model.basis.base_per_draw,
        )
        return Model.of(basis, rates, scenarios)

    def conditions(self, stats: InforceStats, statutory: bool, notes: set[str]) -> Conditions:
        """Return the conditions for rows of these statistics, and note what had to be approximated."""
        segments = {name: replace(each, statutory=statutory) for name, each in self._segments(stats, notes)}
        basis, kept = self.model.basis, self.scenarios.record
        needs, funds = with_yields(stats.last_months, segments), with_indices(basis.funds, segments)
        scenarios = kept.scenarios.held_flat(needs, funds)
        if scenarios is not kept.scenarios:
            notes.add("Some steps needed more months than a run kept of its scenarios, which were held flat.")
        # The segments may take a test for which only their own run has the scenarios.
        sets = filter(None, (kept.deterministic_scenarios, self.assets.record.deterministic_scenarios))
        deterministic = max(sets, key=lambda each: len(each.ids), default=None)
        deterministic = deterministic and deterministic.held_flat(needs, funds)
        return Conditions(Model.of(basis, self.model.rates, scenarios), segments, scenarios, deterministic)

    def unread(self, prior_only: Collection[str]) -> tuple[str, ...]:
        """Return those columns, among the ones that only the prior in-force has, that are no longer read."""
        if self.assumptions is not self.rows:
            return ()
        basis, own = self.rows.record.model.basis, self.model.basis
        products = [basis.products[plan.product] for plan in basis.plans if plan.product is not None]
        replaced = {key for product in products for key in product.inputs} | {"segment"}
        unread = [name for name in prior_only if self.formulas is self.rows or name in replaced]
        texts = [value for plan in own.plans for value in plan.values.values() if isinstance(value, str)]
        in_table_names = {field for text in texts for field in template_fields(text)}
        in_table_names |= {key.column for key in own.table_keys} - replaced
        return tuple(name for name in unread if name not in in_table_names)

    def _segments(self, stats: InforceStats, notes: set[str]) -> Iterator[tuple[str, SegmentBasis]]:
        """Yield the settings of each segment that has rows to value, with the horizon of those rows."""
        basis, kept = stats.basis, self.scenarios.record.scenarios.series.keys()
        for name, months in sorted(stats.months.items()):
            runs = self.assets, self.scenarios, self.rows
            known = [run.record.segments[name] for run in runs if name in run.record.segments]
            usable = [each for each in known if kept >= {*with_yields({}, {name: each}), *each.other_assets}]
            if known[:1] != usable[:1]:
                notes.add(
                    "Prior assets need a series that the current run lacks, so they change under rates."
                )
            standard = basis.products[min(stats.products[name])].standard
            segment = usable[0] if usable else SegmentBasis(standard, None, 0.0, None, 0, 0)
            if given := self.given_reserves.record.segments.get(name):
                amounts = {key: getattr(given, key) for key in (*GIVEN_AMOUNTS, "unmodelled_risks")}
                both = {
                    key: each for key, each in amounts.items() if None not in (each, getattr(segment, key))
                }
                segment = replace(segment, **both)
            if (segment := segment.with_horizon(months, basis.projection_years)).months:
                yield name, segment


def _merge_plans(assumed: Basis, modelled: Basis) -> tuple[tuple[Formulas, ...], tuple[Plan, ...]]:
    """Return products and plans that have the values of one basis and the formulas of the other."""
    others = {plan.name.casefold(): plan for plan in modelled.plans}
    products, plans = list(modelled.products), []
    for plan in assumed.plans:
        if (other := others.get(plan.name.casefold())) is None:
            continue
        own = assumed.products if plan.product is None else [assumed.products[plan.product]]
        has_products = plan.product is not None and other.product is not None
        if has_products and _differ_only_in_features(own[0], products[other.product or 0]):
            if own[0] not in products:
                products.append(own[0])
            plans.append(replace(plan, product=products.index(own[0])))
        else:
            # An input that only the other formulas have is part of the model, and not an assumption.
            declared = {key for product in own for key in product.inputs}
            values = {key: value for key, value in other.values.items() if key not in declared} | plan.values
            plans.append(replace(plan, product=other.product, features=other.features, values=values))
    return tuple(products), tuple(plans)


def _differ_only_in_features(one: Formulas, other: Formulas) -> bool:
    """Return whether both come from one built-in product. A run keeps no code of any other to compare."""
    if one.features == other.features or (product := BUILT_IN.get(one.name)) is None:
        return False
    try:
        return all(record(product, each.features)[0] == each for each in (one, other))
    except ProductError:
        return False
