"""The plan, product and segment that each row belongs to."""

import polars as pl

from seriatim.errors import suggestion
from seriatim.inputs.basis import Basis
from seriatim.inputs.plans import Plan

_MEMBERSHIP = {
    "_plan": pl.Int64,
    "_product": pl.Int64,
    "_segment": pl.String,
    "_column": pl.String,
    "_problem": pl.String,
}
Membership = tuple[int | None, int | None, str | None, str | None, str | None]


def with_membership(typed: pl.DataFrame, basis: Basis) -> pl.DataFrame:
    """Adds `_plan`, `_product` and `_segment`; or, where a row has none, `_column` and `_problem`."""
    plans = {plan.name.strip().casefold(): position for position, plan in enumerate(basis.plans)}
    variants: dict[str, list[int]] = {}
    for position, formulas in enumerate(basis.products):
        variants.setdefault(formulas.name.casefold(), []).append(position)
    segments = {name.casefold(): name for name in basis.segments}
    product_names = ", ".join(variants)

    def with_features(name: str, plan: Plan) -> int | None:
        """The product as it was recorded with all of the plan's features that it has."""
        features = {position: basis.products[position].features for position in variants.get(name, ())}
        fitting = [position for position in features if features[position].items() <= plan.features.items()]
        return max(reversed(fitting), key=lambda position: len(features[position]), default=None)

    def membership(cells: dict[str, str | None]) -> Membership:
        position = plans.get((cells["plan"] or "").casefold()) if "plan" in cells else 0
        if position is None:
            names = [plan.name for plan in basis.plans]
            return None, None, None, "plan", f"is not one of the plans; {suggestion('', names)}"
        plan = basis.plans[position]
        product = plan.product
        named = (cells.get("product") or "").casefold()
        if named and (product is None or named != basis.products[product].name.casefold()):
            product = with_features(named, plan)
        if not plan.sound:
            return position, None, None, None, None
        if product is None:
            mend = (
                f'choose from {product_names}, or write keep_columns = ["product"] if it means something else'
            )
            return position, None, None, "product", f"is not a product; {mend}"
        segment = cells.get("segment") or plan.segment
        if segment is None and "segment" in cells:
            return position, None, None, "segment", f"is blank, and plan {plan.name} has none to fall back on"
        segment = segment or basis.products[product].name
        return position, product, segments.get(segment.casefold(), segment), None, None

    columns = [name for name in ("plan", "product", "segment") if name in typed.columns]
    if not columns:
        return typed.join(
            pl.DataFrame([membership({})], _MEMBERSHIP, orient="row"), how="cross", maintain_order="left"
        )
    kinds = typed.select(columns).unique()
    found = pl.DataFrame([membership(cells) for cells in kinds.to_dicts()], _MEMBERSHIP, orient="row")
    return typed.join(kinds.hstack(found), on=columns, nulls_equal=True, how="left", maintain_order="left")
