"""Match the in-force's headers with the names that the model reads.

A column that is not read is refused if ignoring it would change the result. It may be an input under another
name, or a count, status or end date whose cells show that a row is not one policy in force.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import Basis, Plan, template_fields
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.where import columns_named
from seriatim.inputs.plans import ProductRegistry
from seriatim.inputs.valuation import Valuation
from seriatim.io.cells import Kind, as_text, infer_format
from seriatim.io.headers import column_name, comparable_name, near_miss
from seriatim.io.parts import ROW, Part
from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.ir.graph import Formulas

IDENTIFYING = dict.fromkeys(["policy_id", "plan", "product", "segment"], Kind.TEXT)
IDENTIFYING["valuation_date"] = Kind.DATE
_INPUT_KINDS = {"number": Kind.NUMBER, "whole": Kind.NUMBER, "flag": Kind.FLAG, "date": Kind.DATE}
_CODE_TYPES: dict[Kind, type] = {Kind.TEXT: str, Kind.FLAG: bool, Kind.NUMBER: float}


class Columns:
    """The in-force columns that a valuation refers to, or that any of its products could read."""

    def __init__(self, valuation: Valuation, basis: Basis, registry: ProductRegistry) -> None:
        self._valuation, self._basis, self._registry = valuation, basis, registry
        self.in_templates = template_columns(basis.plans)
        inputs = map(column_of, registry.keys().inputs)
        self.known = list(dict.fromkeys([*IDENTIFYING, *self.in_templates, *inputs]))
        self.mapped = {name: column_name(header) for name, header in valuation.columns.items()}
        self.kept = [column_name(header) for header in valuation.keep_columns]
        tested = [] if valuation.where is None else columns_named(valuation.where)
        every = [*map(column_name, tested), *self.known, *self.kept, *self.mapped.values()]
        spellings = {comparable_name(header): header for header in every}
        self.in_where = {name: spellings[comparable_name(name)] for name in tested}
        self.expected = list(spellings.values())

    def match(self, parts: Sequence[Part]) -> tuple[dict[str, str], dict[str, Kind]]:
        """Return the header for each key that the files have, and the kind of each of those headers."""
        present = {header for part in parts for header in part.source_columns}
        unmapped = {name: name for name in self.known if name not in [*self.kept, *self.mapped.values()]}
        found = {name: header for name, header in (unmapped | self.mapped).items() if header in present}
        if "product" in found:
            self._registry.record_all(plan.features for plan in self._basis.plans if plan.is_valid)
        kinds = self._kinds()
        headers = {key: found[column_of(key)] for key in kinds if column_of(key) in found}
        return headers, {header: kinds[key] for key, header in headers.items()}

    def problems(self, parts: Sequence[Part], headers: Mapping[str, str]) -> Iterator[str]:
        """Yield a problem for each missing column, and each setting that does not fit the columns."""
        kinds = {column_of(key): kind for key, kind in self._kinds().items() if key in headers}
        yield from self._unmatched_settings(parts)
        yield from self._missing_columns(parts, headers)
        for name, codes in self._valuation.codes.items():
            if name not in kinds:
                yield f"codes.{name} is not a column that the model reads; {suggestion(name, kinds)}"
            elif not all(isinstance(value, _CODE_TYPES.get(kinds[name], ())) for value in codes.values()):
                yield f"codes.{name}: each code must stand for a value of the column's kind, {kinds[name]}"
            elif len({code.strip().lower() for code in codes}) < len(codes):
                yield f"codes.{name}: two codes differ only in case; remove one"
        numeric = [name for name, kind in kinds.items() if kind == Kind.NUMBER]
        for name in self._valuation.percent_columns:
            if name not in numeric:
                hint = suggestion(name, numeric)
                yield f"percent_columns: the model reads no column of numbers {name}; {hint}"
        for name in self.in_templates:
            if kinds.get(name, Kind.TEXT) != Kind.TEXT:
                yield f"column {name} is a product's input, so it cannot be a plan's {{{name}}} too"

    def misnamed(self, parts: Sequence[Part], products: Sequence[Formulas]) -> Iterator[str]:
        """Yield a problem for each unread column that seems to be an input of one of these products."""
        inputs = {column_of(key): rule for product in products for key, rule in product.inputs.items()}
        read = {*IDENTIFYING, *self.in_templates, *(name for name in inputs if inputs[name].kind != "yield")}
        registry, in_use = self._registry, {product.name for product in products}
        declared = [registry.keys(product) for product in registry.products if product.name in in_use]
        in_tables = {column_of(key): key for keys in declared for key in keys.inputs if "." in key}
        # A single word such as glwb is a common column in its own right, until a plan writes that table.
        plan_only = {name for keys in declared for name in keys.tables if "_" in name.rstrip("_0123456789")}
        plan_only |= {*(table for product in products for table in product.features), *inputs}

        first_file = {header: part.name for part in reversed(parts) for header in part.source_columns}
        name_of = {header: name for name, header in self.mapped.items()}
        explained = [*self.kept, *name_of, *self.in_where]
        synonyms = {
            name: pattern
            for name, rule in inputs.items()
            if name not in first_file and name not in self.mapped and (pattern := _synonyms(name, rule))
        }
        for header, file in first_file.items():
            name = name_of.get(header, header)
            if header in self.kept or name in read:
                continue
            if name in plan_only:
                problem = "cannot vary by row; write it in the plan,"
            elif table := in_tables.get(name, "").partition(".")[0]:
                problem = f"is read only for a plan that writes the table {table}; write {table} = {{ ... }},"
            elif name not in self.known and (meant := near_miss(header, read, explained, synonyms)):
                problem = f'is not known; did you mean {meant}? Write {meant} = "{header}" under [columns]'
            else:
                continue
            yield (
                f"{file}: column {header} {problem} or, if the model should not read it, "
                f'add it to keep_columns = ["{header}"]'
            )

    def _kinds(self) -> dict[str, Kind]:
        kinds: dict[str, Kind] = {}
        for product in self._registry.formulas:
            for key, rule in product.inputs.items():
                kind = _INPUT_KINDS.get(rule.kind, Kind.TEXT)
                if rule.kind != "yield" and (key in IDENTIFYING or kinds.setdefault(key, kind) != kind):
                    raise InputError(
                        f"Product {product.name} has an input {key}, which means something else already."
                    )
        return dict.fromkeys(self.in_templates, Kind.TEXT) | kinds | IDENTIFYING

    def _unmatched_settings(self, parts: Sequence[Part]) -> Iterator[str]:
        present = {header for part in parts for header in part.source_columns}
        for name, header in self.mapped.items():
            if name not in self.known:
                yield (
                    f"columns.{name} is not a name that the model reads; {suggestion(name, self.known)} "
                    '(write our_name = "Their name")'
                )
            elif header not in present:
                yield f"columns.{name}: the in-force has no column {header}; {suggestion(header, present)}"
        for name, header in self.in_where.items():
            if part := next((part for part in parts if header not in part.columns), None):
                hint = suggestion(header, part.source_columns)
                if header in self.mapped:
                    hint = f"use the file's own name, {self.mapped[header]}"
                yield f"where: {part.name} has no column {name}; {hint} (text goes in 'single quotes')"

    def _missing_columns(self, parts: Sequence[Part], headers: Mapping[str, str]) -> Iterator[str]:
        plans = self._basis.plans
        required = [*self.in_templates, *(["plan"] if len(plans) > 1 else [])]
        # Every file needs ids. Another column need only be in one file, and is blank in the others.
        for name in ["policy_id", *(name for name in required if name not in headers)]:
            if part := next((part for part in parts if headers.get(name) not in part.columns), None):
                found = ", ".join(header[:40] for header in part.source_columns[:30])
                yield f"{part.name} has no column {name}; add it, or name it under [columns]. It has {found}"
        for plan in plans:
            if plan.is_valid and plan.product is None and "product" not in headers:
                yield f"plans.{plan.name}.product is required"


def column_of(key: str) -> str:
    """Return the column name for a key, such as `glwb_base` for `glwb.base`."""
    return key.replace(".", "_")


def template_columns(plans: Iterable[Plan]) -> list[str]:
    names = dict.fromkeys(value for plan in plans for value in plan.values.values() if isinstance(value, str))
    return list(dict.fromkeys(column for name in names for column in template_fields(name)))


def unread_indicators(part: Part, used: set[str], has_count: bool, valuation: Valuation) -> Iterator[str]:
    """Yield a problem for each count, status or end date that is not `used`, unless it is harmless."""
    for name in (name for name in part.columns if name not in used):
        indicator = next((each for each in _INDICATORS if re.search(each.header_pattern, name)), None)
        if indicator is None or (indicator is _COUNT and has_count):
            continue
        if example := indicator.first_example(part, name, valuation):
            hint = indicator.hint.format(name=name, day=valuation.valuation_date)
            yield (
                f"{part.name}: column {name} seems to hold {indicator.meaning} ({example}), but is not read. "
                f'{hint} or, if it should not affect the result, add it to keep_columns = ["{name}"]'
            )


def _synonyms(name: str, rule: Input) -> str:
    """Return a pattern of an input's other names. One with a default may add a word, as gmdb_flag does."""
    patterns = [_SYNONYMS[name]] if name in _SYNONYMS else []
    if rule.default is not None or rule.optional:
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
_INDICATORS = [
    _COUNT,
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

INDICATOR_HEADERS = "|".join(indicator.header_pattern for indicator in _INDICATORS)
