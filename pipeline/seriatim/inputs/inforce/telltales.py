"""Unread columns whose cells show that a row is not one policy in force: counts, statuses and end dates."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.reading import Kind, Part, reading, settle
from seriatim.inputs.reading.part import ROW
from seriatim.inputs.reading.reader import as_text
from seriatim.inputs.valuation import Valuation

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
    mend: str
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
                f"{telltale.mend.format(name=name, day=valuation.valuation_date)} or, if it should not "
                f'affect the result, add it to keep_columns = ["{name}"]'
            )


def _first_telling_cell(part: Part, name: str, telltale: _Telltale, valuation: Valuation) -> str | None:
    try:
        [reader] = settle([part], {name: telltale.kind}, valuation.format)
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
