"""Recognise the in-force columns that are not read, but whose neglect would change the result.

Such a column may be an input under another name, or a count, status or end date whose cells show that a row
is not one policy in force.
"""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind, as_text, infer_format
from seriatim.io.parts import ROW, Part
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import ROLLED_MONTHS


def unread_indicators(part: Part, used: set[str], has_count: bool, valuation: Valuation) -> Iterator[str]:
    """Yield a problem for each count, status or end date that is not `used`, unless it is harmless."""
    for name in (name for name in part.columns if name not in used):
        indicator = next((each for each in INDICATORS if re.search(each.header_pattern, name)), None)
        if indicator is None or (indicator is _COUNT and has_count):
            continue
        if example := indicator.first_example(part, name, valuation):
            hint = indicator.hint.format(name=name, day=valuation.valuation_date)
            yield (
                f"{part.name}: column {name} seems to hold {indicator.meaning} ({example}), but is not read. "
                f'{hint} or, if it should not affect the result, add it to keep_columns = ["{name}"]'
            )


def derivations(headers: Collection[str], issue_date: str) -> dict[str, list[tuple[str, str]]]:
    """Return the SQL by which these columns might give each required one, with what the user must confirm."""

    def like(pattern: str) -> list[str]:
        return [header for header in headers if re.fullmatch(pattern, header)]

    years, months, days = (like(f"(iss|issue|entry)_?({x})") for x in ("year|yr", "month|mth|mo", "day|dy"))
    of_day = "Check these columns." if days else "The day of issue is taken as the first."
    of_duration = "It must count the policy months begun, so that the month of issue is 1."
    durations = like(r"(duration(_?if)?|dur)(_(m|mths?|months?))?|months_(in_force|if)")
    births = like(r"((insured|annuitant)_)?(dob|birth_?(date|dt)|date_of_birth)")
    return {
        "issue_date": [(f"make_date({y}, {m}, {[*days, 1][0]})", of_day) for y in years for m in months]
        + [(f"issue_date_from_duration({header})", of_duration) for header in durations],
        "issue_age": [
            (f"age_{basis}_birthday({header}, {issue_date})", "Use the age basis of your mortality tables.")
            for header in births
            for basis in ("nearest", "last")
        ],
        "face_amount": [(f"{header} * 1000", "Check the size of a unit.") for header in like("units")],
    }


def synonyms_of(name: str, rule: Input | None = None) -> str:
    """Return a pattern of an input's other names. One with a default may add a word, as gmdb_flag does."""
    patterns = [_SYNONYMS[name]] if name in _SYNONYMS else []
    if rule and (rule.default is not None or rule.optional):
        added = "flag|ind|indicator|rider|yn" if rule.kind == "flag" else "rate|amount|amt|factor|code|pp"
        patterns.append(rf"^((has|is|annual|monthly)_)?{re.escape(name)}(_({added}))?$")
    return "|".join(patterns)


# Administration systems and other models give these names to our inputs.
_SYNONYMS = {
    "face_amount": r"^(face(_value)?|sum_(assured|insured|assd)|specified_amount)$",
    "account_value": r"^(av|(fund|accumulation|accumulated|accum)_value|account_balance)$",
    "term_years": r"^((policy|pol|benefit|coverage)_(term|period)(_y|_years)?|term(_(length|period))?)$",
    "lapse_rate": r"^((annual|ann|base)_lapse(_rate)?|lapse_(assumption|pct))$",
    "premium": r"^(prem|(annual|annuali[sz]ed|ann|modal|monthly|gross|planned)_prem(ium)?|premium_pp)$",
    "premium_mode": r"^(mode|(pay|payment|bill|billing|prem|premium)_(mode|freq|frequency))$",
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
    "flat_extra": r"^(perm(anent)?|temp(orary)?)_flat_extra$|^flat_extra_per_(1000|thousand)$",
    "loan_balance": r"^((policy|outstanding|total)_loans?(_(bal|balance|amount|amt))?|indebtedness"
    r"|loans?(_(bal|amount|amt|principal|outstanding))?)$",
    "paid_up_additions_face_amount": r"^(puas?|paid_up_add(ition)?s?)(_(face|face_amount|amount|amt|db))?$",
    "rider_1_face_amount": r"^(((term|adb|spouse|child)_)?rider|adb)_(face|face_amount|amount|amt)$",
    "payment_increase": r"^(cola|escalation|indexation)(_(rate|pct|percent))?$",
}


@dataclass(frozen=True)
class _Indicator:
    """A kind of column that may show that a row is not one policy in force."""

    header_pattern: str
    is_harmless: Callable[[pl.Expr, Valuation], pl.Expr]
    meaning: str
    hint: str
    kind: Kind = Kind.TEXT
    may_be_absent: bool = False  # If a policy in force has no such value, a placeholder is harmless.

    def first_example(self, part: Part, name: str, valuation: Valuation) -> str | None:
        try:
            [reader] = infer_format([part], {name: self.kind}, valuation.format)
        except InputError as error:
            return error.problems[0].removeprefix(f"{part.name}: ")
        for raw in part.batches([name], BATCH_ROWS):
            distinct = raw.unique(name, keep="first", maintain_order=True)
            harmless = reader.typed(distinct).select(self.is_harmless(pl.col(name), valuation)).to_series()
            examples = distinct.select(ROW, as_text(name, raw.schema[name])).remove(harmless)
            if self.may_be_absent:
                examples = examples.filter(~_normalized(pl.col(name)).str.contains(_PLACEHOLDER))
            for row, text in examples.drop_nulls().head(1).iter_rows():
                return f"row {row} has {text[:40]!r}"
        return None


def _normalized(cell: pl.Expr) -> pl.Expr:
    return cell.str.to_lowercase().str.replace_all(r"[\W_]+", "_").str.strip_chars("_")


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
_ACTIVE_STATUS = (
    rf"^({_IN_FORCE}|a|ac|act|inf|pp|pu|rpu|eti|(premium_?|prem_)?paying|(reduced_)?paid_?up|(on_)?waiver"
    r"|extended_term|(in_)?grace(_period)?|in_pay(ment|out)|payout|deferred|reinstated)"
    r"(_(premium_paying|paid_up|waiver))?$"
)
_FILTER = 'Choose the rows to value with a condition such as where = "{}"'

_COUNT = _Indicator(
    rf"^(({_OWNER}|(life|insured|member|head|cell|mp|model_point|{_IN_FORCE})_?)?(count|cnt|weight)s?"
    rf"|((n|no|nb|nbr|num|number|count|total|init|initial|{_IN_FORCE})_?)?(of_?)?{_POLICIES}(_covered)?"
    rf"|(n|no|nb|nbr|num|number|count)_?(of_?)?(pol|policy|insureds|{_IN_FORCE})|{_POLICIES}_(count|cnt)|nop|pol_?ct"
    rf"|n|quantity|qty|multiplicity|scal(e|ing)_factor)(_?{_IN_FORCE})?(_(init|b))?$",
    lambda cell, _: cell == 1,
    "a count of policies",
    'Write policy_count = "{name}" under [columns]',
    Kind.NUMBER,
)

# A column is judged by the first of these that its header matches.
INDICATORS = [
    _COUNT,
    _Indicator(
        f"^{ROLLED_MONTHS}$",
        lambda cell, _: cell == 0,
        "how far a row was rolled forward, with balances that only the rolled valuation's products read",
        "Give the rows to the valuation that roll_forward returned",
        Kind.NUMBER,
    ),
    _Indicator(
        rf"^(is_?)?{_OWNER}?{_IN_FORCE}(_?(flag|flg|ind|indicator|yn))?$",
        lambda cell, _: _normalized(cell).str.contains(rf"^(true|t|yes|y|1)$|{_ACTIVE_STATUS}"),
        "whether a policy is in force, or how many are",
        _FILTER.format("{name} = true"),
    ),
    _Indicator(
        rf"^((is|has)_?)?{_OWNER}?{_ENDED}(_?(flag|flg|ind|indicator|yn))?$",
        lambda cell, _: _normalized(cell).str.contains(r"^(false|f|no|n|0)$"),
        "whether a policy has ended",
        _FILTER.format("{name} = false"),
    ),
    _Indicator(
        rf"^((current|curr|cur|val|valuation|admin|life|plan|{_IN_FORCE})_?)?{_OWNER}?(status|stat|sts)"
        r"(_?(code|cd|desc|description|ind|flag|id|name|text|type)|_(at|on)_val(uation)?(_date)?)?$",
        lambda cell, _: _normalized(cell).str.contains(_ACTIVE_STATUS),
        "the policy's status",
        _FILTER.format("{name} = 'A'"),
    ),
    _Indicator(
        rf"^{_OWNER}?((cover_|insured_|annuitant_)?{_ENDING}_?((eff|effective)_)?(date|dt|dte|on|at)"
        rf"|(date|dt)_?(of_?)?{_ENDING}|dod|expiry|{_OWNER}end|(valid|effective|eff)_(to|until))$",
        lambda cell, valuation: cell > valuation.valuation_date,
        "the day on which a policy ended",
        _FILTER.format("{name} IS NULL OR {name} > '{day}'"),
        Kind.DATE,
        may_be_absent=True,
    ),
    _Indicator(
        rf"^{_OWNER}?((?!term_){_ENDING}_(year|yr)|year_of_{_ENDING})$",
        lambda cell, valuation: cell >= (valuation.valuation_date + timedelta(days=1)).year,
        "the year in which a policy ended",
        _FILTER.format("{name} IS NULL OR {name} > {day.year}"),
        Kind.NUMBER,
        may_be_absent=True,
    ),
    _Indicator(
        rf"^{_OWNER}?(term|trm|termination|exit|lapse|cancel(l?ation)?)_?(reason|rsn|cause)(_?(code|cd))?$"
        rf"|^{_OWNER}?(termination|exit)_?(code|cd|type)$|^cause_of_death$",
        lambda cell, _: _normalized(cell).str.contains(_ACTIVE_STATUS),
        "why a policy ended",
        _FILTER.format("{name} IS NULL"),
        may_be_absent=True,
    ),
    # A smoker_status or a state is harmless unless its cells say otherwise.
    _Indicator(
        rf"^{_OWNER}?(state|phase|condition|reason|decrement|movement|event|disposition|outcome)(_\w+)?$"
        rf"|^(?!.*{_OTHER_PARTY}).*status",
        lambda cell, _: ~_normalized(cell).str.replace("no_lapse", "").str.contains(rf"(^|_){_ENDED}(_|$)"),
        "the policy's status",
        _FILTER.format("{name} = 'Active'"),
    ),
]

INDICATOR_HEADERS = "|".join(indicator.header_pattern for indicator in INDICATORS)
