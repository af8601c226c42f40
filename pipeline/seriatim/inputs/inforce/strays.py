"""Columns that the model would not read, though they look as if it should."""

import re
from collections.abc import Sequence

from seriatim.inputs.basis import Basis
from seriatim.inputs.catalogue import Catalogue
from seriatim.inputs.inforce.where import columns_named
from seriatim.inputs.plans import column_of, fields_in
from seriatim.inputs.reading import Kind, Part, column_name, near_miss
from seriatim.inputs.reading.names import letters
from seriatim.inputs.valuation import Valuation
from seriatim_kernels.formulas.graph import Formulas
from seriatim_kernels.interface.inputs import Input

IDENTIFYING = {
    "policy_id": Kind.TEXT,
    "plan": Kind.TEXT,
    "product": Kind.TEXT,
    "segment": Kind.TEXT,
    "valuation_date": Kind.DATE,
}

# What administration systems and other models call our inputs. Counts are judged by their cells instead.
OTHER_NAMES = {
    "face_amount": r"^(face(_value)?|sum_(assured|insured|assd)|specified_amount)$",
    "account_value": r"^(av|(fund|accumulation|accumulated|accum)_value|account_balance)$",
    "term_years": r"^((policy|pol|benefit|coverage)_(term|period)(_y|_years)?|term(_(length|period))?)$",
    "lapse_rate": r"^((annual|ann|base)_lapse(_rate)?|lapse_(assumption|pct))$",
    "premium": r"^(prem|(annual|annuali[sz]ed|ann|modal|monthly|gross|planned)_prem(ium)?|premium_pp)$",
    "premium_mode": r"^(mode|(pay|payment|billing|prem|premium)_(mode|freq|frequency))$",
    "premium_years": r"^(ppp|ppt|(prem|premium|pay)(_pay|_paying|_payment)?_(term|period|years)(_y)?)$",
    "premiums_paid_to": r"^(ptd|((prem|premium)_)?paid_(to|through|thru)(_date|_dt)?)$",
    "quota_share": r"^(qs|ceded|cession|coinsurance|coins|reinsurance|reinsured|reins)"
    r"(_(share|pct|percent|rate))?$|^(share|pct|percent)_(ceded|reinsured)$",
    "rating": r"^((table|substandard|mortality|mort|uw)_rating|substandard|extra_mortality)(_\w+)?$"
    r"|^table_rate$",
    "mortality_multiplier": r"^(mortality|mort|qx?)_(mult|multiple|factor|load(ing)?|pct|percent|adj)$",
    "commission_rate": r"^(comm|commissions?)(_(pct|percent))?$",
    "acquisition_expense": r"^(acq|acquisition|initial|issue)_(cost|exp|expense)s?$",
    "maintenance_expense": r"^(maint|maintenance|renewal|admin|(per_)?policy)_(cost|exp|expense)s?$"
    r"|^expenses?(_per_policy)?$",
    "premium_expense": r"^(prem|premium)_tax(_(rate|pct|percent))?$",
    "expense_inflation": r"^inflation(_rate)?$",
    "premium_load": r"^(sales|front_end)_(load|charge)$",
    "account_fee": r"^(m_?e|m_and_e|asset|mortality_(and_)?expense)_(fee|charge|rate)$|^m_e$",
    "fund_expense": r"^(fund|management|mgmt)_(fee|charge)$|^(expense_ratio|mer)$",
    "surrender_charge": r"^(cdsc|sc_(rate|pct)|(surr|surrender|withdrawal)_(penalty|fee|charge))$",
    "death_benefit_option": r"^(dbo|db_opt(ion)?)$",
    "free_share": r"^free_(withdrawal|partial)",
    "certain_years": r"^((period|years|term)_certain|certain_(period|term|months))$"
    r"|^guaranteed?_(period|term|months|years)$",
    "deferral_years": r"^(deferral|deferred|deferment)(_(period|months))?$",
    "payment_increase": r"^(cola|escalation|indexation)(_(rate|pct|percent))?$",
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
    files = {name: part.name for part in reversed(parts) for name in part.source_columns}
    other_names = {
        name: pattern
        for name, rule in inputs.items()
        if name not in files and name not in valuation.columns and (pattern := _other_names(name, rule))
    }
    tested = {letters(name) for name in columns_named(valuation.where)} if valuation.where else set()
    problems = {}
    for name, file in files.items():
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
        elif meaning not in others and (meant := near_miss(name, read, [*kept, *ours, *tested], other_names)):
            problem = f'is not known; did you mean {meant}? Write {meant} = "{name}" under [columns] {ignore}'
        else:
            continue
        problems[name] = f"{file}: column {name} {problem}"
    return problems


def _other_names(name: str, rule: Input) -> str:
    """An input with a default is also recognized with a word added, as in gmdb_flag."""
    patterns = [OTHER_NAMES[name]] if name in OTHER_NAMES else []
    if rule.default is not None or rule.optional:
        added = "flag|ind|indicator|rider|yn" if rule.kind == "flag" else "rate|amount|amt|factor|code|pp"
        patterns.append(rf"^((has|is|annual|monthly)_)?{re.escape(name)}(_({added}))?$")
    return "|".join(patterns)
