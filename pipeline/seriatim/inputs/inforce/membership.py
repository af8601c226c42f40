"""The plan, product and segment that each row belongs to."""

from typing import NamedTuple

import polars as pl

from seriatim.errors import suggestion
from seriatim.inputs.basis import Basis
from seriatim.inputs.inforce.coded import Coded, words_in
from seriatim.inputs.plans import Plan


class Member(NamedTuple):
    plan: int
    product: int
    segment: str


class Outsider(NamedTuple):
    """A row that belongs nowhere."""

    plan: int | None
    column: str | None = None
    problem: str | None = None
    """None if the fault is its plan's, and has been told."""


def with_membership(cells: pl.DataFrame, basis: Basis) -> pl.DataFrame:
    """Adds `_plan` and `_segment`."""
    members = membership_of(cells, basis)
    segments = members.map(lambda member: member.segment if isinstance(member, Member) else None)
    return cells.with_columns(
        _plan=members.map(lambda member: member.plan).column(pl.Int64), _segment=segments.column(pl.String)
    )


def membership_of(cells: pl.DataFrame, basis: Basis) -> Coded[Member | Outsider]:
    plans = {plan.name.strip().casefold(): position for position, plan in enumerate(basis.plans)}
    variants: dict[str, list[int]] = {}
    for position, formulas in enumerate(basis.products):
        variants.setdefault(formulas.name.casefold(), []).append(position)
    segments = {name.casefold(): name for name in basis.segments}
    plan_names, product_names = [plan.name for plan in basis.plans], ", ".join(variants)
    columns = set(cells.columns)

    def with_features(name: str, plan: Plan) -> int | None:
        """The product as it was recorded with all of the plan's features that it has."""
        features = {position: basis.products[position].features for position in variants.get(name, ())}
        fitting = [position for position in features if features[position].items() <= plan.features.items()]
        return max(reversed(fitting), key=lambda position: len(features[position]), default=None)

    def membership(plan_name: str | None, product_name: str | None, segment: str | None) -> Member | Outsider:
        position = plans.get((plan_name or "").casefold()) if "plan" in columns else 0
        if position is None:
            return Outsider(None, "plan", f"is not one of the plans; {suggestion('', plan_names)}")
        plan = basis.plans[position]
        product = plan.product
        named = (product_name or "").casefold()
        if named and (product is None or named != basis.products[product].name.casefold()):
            product = with_features(named, plan)
        if not plan.sound:
            return Outsider(position)
        if product is None:
            mend = (
                f'choose from {product_names}, or write keep_columns = ["product"] if it means something else'
            )
            return Outsider(position, "product", f"is not a product; {mend}")
        segment = segment or plan.segment
        if segment is None and "segment" in columns:
            return Outsider(position, "segment", f"is blank, and plan {plan.name} has none to fall back on")
        segment = segment or basis.products[product].name
        return Member(position, product, segments.get(segment.casefold(), segment))

    written = words_in(cells, "plan").beside(words_in(cells, "product")).beside(words_in(cells, "segment"))
    return written.map(lambda words: membership(*words[0], words[1]))
