"""What a user should know that the model assumed, or passed over."""

from collections.abc import Iterator

from seriatim.inputs.block import Block
from seriatim.inputs.inforce.policies import FUTURE_YEARS
from seriatim.inputs.inforce.strays import IDENTIFYING
from seriatim.inputs.inforce.where import columns_named
from seriatim.inputs.plans import fields_in
from seriatim.inputs.reading.names import letters
from seriatim.inputs.valuation import Segment
from seriatim_kernels.products.mortality import VM20_FUTURE_YEARS


def defaults_used(block: Block) -> dict[str, dict[str, float | bool | str]]:
    """By plan or segment, each key that was left out and the value that it took."""
    columns = block.extracts[0].names
    defaults: dict[str, dict[str, float | bool | str]] = {}
    for position, product in sorted(block.survey.plans):
        plan = block.basis.plans[position]
        used = defaults.setdefault(f"plans.{plan.name}", {})
        formulas = block.basis.products[product]
        for key, rule in formulas.inputs.items():
            if key in plan.values or key in columns:
                continue
            if rule.default is not None:
                used[key] = bool(rule.default) if rule.kind == "flag" else rule.default
            elif rule.same_as or rule.optional:
                used[key] = rule.same_as or "none"
        if position in block.survey.improving_under_vm20 and FUTURE_YEARS in used:
            used[FUTURE_YEARS] = VM20_FUTURE_YEARS
        used |= dict.fromkeys(formulas.left_out, "none")
    for name, segment in block.segments.items():
        given = block.valuation.segments.get(name, Segment()).model_dump(
            exclude_unset=True, exclude_none=True
        )
        taken: dict[str, float | bool | str] = {"standard": segment.standard, "spread": segment.spread}
        if segment.standard != "pv":
            taken |= {"starting_assets": "solved", "borrowing_spread": segment.spread}
        defaults[f"segments.{name}"] = {key: value for key, value in taken.items() if key not in given}
    return {where: used for where, used in defaults.items() if used}


def unread_columns(block: Block) -> list[str]:
    names = block.extracts[0].names
    read = {names[key] for key in _keys_read(block) if key in names}
    tested = {letters(name) for name in columns_named(block.valuation.where)} if block.valuation.where else ()
    present = dict.fromkeys(name for extract in block.extracts for name in extract.part.source_columns)
    return [name for name in present if name not in read and letters(name) not in tested]


def _keys_read(block: Block) -> Iterator[str]:
    yield from IDENTIFYING
    for position, product in block.survey.plans:
        yield from block.basis.products[product].inputs
        for value in block.basis.plans[position].values.values():
            yield from fields_in(value) if isinstance(value, str) else ()
