"""Columns that the model would not read, though they look as if it should."""

from collections.abc import Sequence

from seriatim.inputs.basis import Basis
from seriatim.inputs.catalogue import Catalogue
from seriatim.inputs.plans import column_of, fields_in
from seriatim.inputs.reading import Kind, Part, column_name, near_miss
from seriatim.inputs.valuation import Valuation
from seriatim_kernels.formulas.graph import Formulas

IDENTIFYING = {
    "policy_id": Kind.TEXT,
    "plan": Kind.TEXT,
    "product": Kind.TEXT,
    "segment": Kind.TEXT,
    "valuation_date": Kind.DATE,
}


def template_fields(basis: Basis) -> list[str]:
    """The columns that plans build names from."""
    words = dict.fromkeys(v for plan in basis.plans for v in plan.values.values() if isinstance(v, str))
    return list(dict.fromkeys(field for word in words for field in fields_in(word)))


def stray_columns(
    parts: Sequence[Part], used: Sequence[Formulas], valuation: Valuation, basis: Basis, catalogue: Catalogue
) -> dict[str, str]:
    """The problem with each, by its name. Only the products in use count: others' keys are ordinary words."""
    inputs = {column_of(key): rule for formulas in used for key, rule in formulas.inputs.items()}
    read = {*IDENTIFYING, *template_fields(basis), *(name for name in inputs if inputs[name].kind != "yield")}
    names = {formulas.name for formulas in used}
    declared = [catalogue.keys(product) for product in catalogue.products if product.name in names]
    members = {column_of(key): key for keys in declared for key in keys.inputs if "." in key}
    # A single word such as glwb or npr is a common column in its own right, until a plan writes that table.
    of_plans = {table for keys in declared for table in keys.tables if "_" in table.rstrip("_0123456789")}
    of_plans |= {*(table for formulas in used for table in formulas.features), *inputs}

    kept = [column_name(name) for name in valuation.keep_columns]
    ours = {column_name(theirs): name for name, theirs in valuation.columns.items()}
    others = {column_of(key) for product in catalogue.products for key in catalogue.keys(product).inputs}
    problems = {}
    for name, file in {name: part.name for part in reversed(parts) for name in part.columns}.items():
        meaning = ours.get(name, name)
        ignore = f'or, if the model should not read it, add it to keep_columns = ["{name}"]'
        if name in kept or meaning in read:
            continue
        if meaning in of_plans:
            problem = f"cannot vary by row; write it in the plan, {ignore}"
        elif meaning in members:
            table = members[meaning].partition(".")[0]
            problem = (
                f"is read only for a plan that writes the table {table}; write {table} = {{ ... }}, {ignore}"
            )
        elif meaning not in others and (meant := near_miss(name, read, [*kept, *ours])):
            problem = f'is not known; did you mean {meant}? Write {meant} = "{name}" under [columns] {ignore}'
        else:
            continue
        problems[name] = f"{file}: column {name} {problem}"
    return problems
