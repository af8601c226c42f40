"""Unread columns whose cells show that a row is not one policy in force: counts, statuses and end dates."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.basis import Basis
from seriatim.inputs.catalogue import Catalogue
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.where import columns_named
from seriatim.inputs.plans import column_of, fields_in
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind, as_text, infer_format
from seriatim.io.files import reading
from seriatim.io.headers import column_name, letters, near_miss
from seriatim.io.parts import ROW, Part
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import Formulas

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


def unknown_columns(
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


_OWNER = r"((pol|policy|contract|cont|cntr|cert|certificate|cov|cvg|coverage|account|acct|record|rec)_?)"

_POLICIES = r"(pols|policies|contracts|certs|certificates|lives|annuitants|members)"

_OTHER_PARTY = r"(agen|producer|broker|spouse|beneficiary|joint|second|rider|loan|reins|treaty|employ)"

_IN_FORCE = r"(active|in_?force|if|alive|live)"

_ENDING = (
    r"(term|trm|termination|terminated|death|died|deceased|dth|lapsed?|surr|surrender(ed)?|cancel(l?ed|l?ation)?"
    r"|exit|end|ended|cease|cessation|closed?|expiry|expiration|expire[sd]?|maturity|matured|off|decrement)"
)

_ENDED = (
    r"(dead|death|deceased|died|lapsed?|surrender(ed)?|terminated|termination|cancell?ed|matured|expired"
    r"|inactive|not_?taken|rescinded)"
)

_PLACEHOLDER = r"^(none|null|nat|n_?a|[0_]*)$"

_SOUND_STATUS = (
    rf"^({_IN_FORCE}|a|ac|act|inf|pp|pu|rpu|eti|(premium_?|prem_)?paying|(reduced_)?paid_?up|(on_)?waiver"
    r"|extended_term|(in_)?grace(_period)?|in_pay(ment|out)|payout|deferred|reinstated)"
    r"(_(premium_paying|paid_up|waiver))?$"
)


@dataclass(frozen=True)
class _Telltale:
    names: str
    """A pattern of the column's name."""
    kind: Kind
    is_harmless: Callable[[pl.Expr, Valuation], pl.Expr]
    """Tests a cell that is not blank."""
    meaning: str
    hint: str
    may_be_absent: bool = False
    """Whether a policy in force has no such value, so that a placeholder such as N/A is harmless."""


def _words(cell: pl.Expr) -> pl.Expr:
    return cell.str.to_lowercase().str.replace_all(r"[\W_]+", "_").str.strip_chars("_")


_FILTER = 'Choose the rows to value with a condition such as where = "{}"'

_COUNT = _Telltale(
    rf"^(({_OWNER}|(life|insured|member|head|cell|mp|model_point|{_IN_FORCE})_?)?(count|cnt|weight)s?"
    rf"|((n|no|nb|nbr|num|number|count|total|init|initial|{_IN_FORCE})_?)?(of_?)?{_POLICIES}(_covered)?"
    rf"|(n|no|nb|nbr|num|number|count)_?(of_?)?(pol|policy|insureds|{_IN_FORCE})|{_POLICIES}_(count|cnt)|nop|pol_?ct"
    rf"|n|quantity|qty|multiplicity|scal(e|ing)_factor)(_?{_IN_FORCE})?(_(init|b))?$",
    Kind.NUMBER,
    lambda cell, _: cell == 1,
    "a count of policies",
    'Write policy_count = "{name}" under [columns]',
)

# The first whose name fits is used.
_TELLTALES = [
    _COUNT,
    _Telltale(
        rf"^(is_?)?{_OWNER}?{_IN_FORCE}(_?(flag|flg|ind|indicator|yn))?$",
        Kind.TEXT,
        lambda cell, _: _words(cell).str.contains(rf"^(true|t|yes|y|1)$|{_SOUND_STATUS}"),
        "whether a policy is in force, or how many are",
        _FILTER.format("{name} = true"),
    ),
    _Telltale(
        rf"^((is|has)_?)?{_OWNER}?{_ENDED}(_?(flag|flg|ind|indicator|yn))?$",
        Kind.TEXT,
        lambda cell, _: _words(cell).str.contains(r"^(false|f|no|n|0)$"),
        "whether a policy has ended",
        _FILTER.format("{name} = false"),
    ),
    _Telltale(
        rf"^((current|curr|cur|val|valuation|admin|life|plan|{_IN_FORCE})_?)?{_OWNER}?(status|stat|sts)"
        r"(_?(code|cd|desc|description|ind|flag|id|name|text|type)|_(at|on)_val(uation)?(_date)?)?$",
        Kind.TEXT,
        lambda cell, _: _words(cell).str.contains(_SOUND_STATUS),
        "the policy's status",
        _FILTER.format("{name} = 'A'"),
    ),
    _Telltale(
        rf"^{_OWNER}?((cover_|insured_|annuitant_)?{_ENDING}_?((eff|effective)_)?(date|dt|dte|on|at)"
        rf"|(date|dt)_?(of_?)?{_ENDING}|dod|expiry|{_OWNER}end|(valid|effective|eff)_(to|until))$",
        Kind.DATE,
        lambda cell, valuation: cell > valuation.valuation_date,
        "the day on which a policy ended",
        _FILTER.format("{name} IS NULL OR {name} > '{day}'"),
        may_be_absent=True,
    ),
    _Telltale(
        rf"^{_OWNER}?((?!term_){_ENDING}_(year|yr)|year_of_{_ENDING})$",
        Kind.NUMBER,
        lambda cell, valuation: cell >= (valuation.valuation_date + timedelta(days=1)).year,
        "the year in which a policy ended",
        _FILTER.format("{name} IS NULL OR {name} > {day.year}"),
        may_be_absent=True,
    ),
    _Telltale(
        rf"^{_OWNER}?(term|trm|termination|exit|lapse|cancel(l?ation)?)_?(reason|rsn|cause)(_?(code|cd))?$"
        rf"|^{_OWNER}?(termination|exit)_?(code|cd|type)$|^cause_of_death$",
        Kind.TEXT,
        lambda cell, _: _words(cell).str.contains(_SOUND_STATUS),
        "why a policy ended",
        _FILTER.format("{name} IS NULL"),
        may_be_absent=True,
    ),
    # A smoker_status or a state is innocent unless its cells say otherwise.
    _Telltale(
        rf"^{_OWNER}?(state|phase|condition|reason|decrement|movement|event|disposition|outcome)(_\w+)?$"
        rf"|^(?!.*{_OTHER_PARTY}).*status",
        Kind.TEXT,
        lambda cell, _: ~_words(cell).str.replace("no_lapse", "").str.contains(rf"(^|_){_ENDED}(_|$)"),
        "the policy's status",
        _FILTER.format("{name} = 'Active'"),
    ),
]

TELLING_NAMES = "|".join(telltale.names for telltale in _TELLTALES)


def telling_columns(
    part: Part, accounted_for: Collection[str], inputs: Collection[str], valuation: Valuation
) -> Iterator[str]:
    """Yield a problem for each such column, unless all of its cells agree with one policy in force a row."""
    for name in (name for name in part.columns if name not in accounted_for):
        telltale = next((each for each in _TELLTALES if re.search(each.names, name)), None)
        if telltale is None or (telltale is _COUNT and "policy_count" in inputs):
            continue
        if example := _first_telling_cell(part, name, telltale, valuation):
            yield (
                f"{part.name}: column {name} seems to hold {telltale.meaning} ({example}), but is not read. "
                f"{telltale.hint.format(name=name, day=valuation.valuation_date)} or, if it should not "
                f'affect the result, add it to keep_columns = ["{name}"]'
            )


def _first_telling_cell(part: Part, name: str, telltale: _Telltale, valuation: Valuation) -> str | None:
    try:
        [reader] = infer_format([part], {name: telltale.kind}, valuation.format)
    except InputError as error:
        return error.problems[0].removeprefix(f"{part.name}: ")
    for offset in range(0, part.rows, BATCH_ROWS):
        with reading(part.name):
            raw = part.scan(offset, BATCH_ROWS).select(ROW, name).collect()
            distinct = raw.unique(name, keep="first", maintain_order=True)
        harmless = reader.typed(distinct).select(telltale.is_harmless(pl.col(name), valuation)).to_series()
        telling = distinct.filter(~harmless.fill_null(False)).select(ROW, as_text(name, raw.schema[name]))
        if telltale.may_be_absent:
            telling = telling.filter(~_words(pl.col(name)).str.contains(_PLACEHOLDER))
        for row, text in telling.drop_nulls().head(1).iter_rows():
            return f"row {row} has {text[:40]!r}"
    return None
