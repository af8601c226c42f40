"""The inputs of a product.

One declaration gives an input its plan key, its in-force column, its checks and its shock. Declarations are
attributes of a class derived from `Policy`, and events read them from their `policy` argument.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NewType, get_args

__all__ = ["AgeTable", "Fund", "Table"]
__all__ += ["age_table", "choice", "day", "flag", "fund", "index_series", "table", "treasury"]
__all__ += ["number", "number_list", "rate", "whole"]

# An event passes these to `month.q`, `month.at_age` and `month.total_return`.
Table = NewType("Table", str)
AgeTable = NewType("AgeTable", str)
Fund = NewType("Fund", str)

Cover = Literal["any", "as long", "for life"]

FilingRole = Literal["lapse rate", "benefit base", "lifetime income", "secondary guarantee"]
PremiumRole = Literal["current premium rates", "guaranteed premium rates"]
PostLevelRole = Literal["level period", "shock lapse", "keep post-level profit", "post-level interest"]
TreatyRole = Literal["yrt share", "coinsurance share"]
InputRole = Literal[FilingRole, PremiumRole, PostLevelRole, TreatyRole, "index"]
"""A role tells the reserves what an input is, whatever the product calls it."""

POST_LEVEL_ROLES: tuple[PostLevelRole, ...] = get_args(PostLevelRole)
"""VM-20's test of the profit after the level period reads one input in each of these roles."""

TREATY_ROLES: tuple[TreatyRole, ...] = get_args(TreatyRole)
"""A group with an input in one of these roles is a reinsurance treaty, which ir/treaties.py applies."""

LARGEST_AMOUNT = 1e14
"""Exact sums cannot hold a single amount much above this."""


@dataclass(frozen=True)
class Input:
    """The rules of one input, as plain data. The declaring functions, such as `number`, describe them."""

    kind: Literal[
        "number", "whole", "flag", "choice", "date", "table", "age table", "fund", "yield", "numbers"
    ]
    meaning: str
    default: float | str | None = None
    low: float = 0.0
    high: float = LARGEST_AMOUNT
    by_policy_year: bool = False
    choices: dict[str, float] = field(default_factory=dict)
    optional: bool = False
    zero_before_issue: bool = False
    cover: Cover = "any"
    needed_with: str | None = None
    same_as: str | None = None
    not_below: str | None = None
    instead_of: str | None = None
    part_of: str | None = None
    after_years: str | None = None
    from_age: str | None = None
    percent_from: float | None = None
    adjustment: bool = False
    role: InputRole | None = None
    invested_in: str | None = None
    issue_age: str | None = None
    since: str | None = None
    for_years: str | None = None

    def __post_init__(self) -> None:
        require_one_of((None, *get_args(InputRole)), self.role, "An input's role")
        require_one_of(get_args(Cover), self.cover, "An input's cover")

    @property
    def is_second_life(self) -> bool:
        """Whether this is the mortality table of a further life, whose survival keeps the cover going."""
        return self.kind == "table" and self.issue_age is not None

    @property
    def default_number(self) -> float:
        """The default as events see it, or NaN if there is none."""
        if isinstance(self.default, str):
            return self.choices.get(self.default, math.nan)
        return math.nan if self.default is None else self.default


def require_one_of(known: Collection[str | None], value: str | None, subject: str) -> None:
    """Refuse a misspelt word in a declaration, which would silently switch off the rule that reads it."""
    if value not in known:
        raise ValueError(f"{subject} is one of {', '.join(map(repr, known))}, not {value!r}.")


# The declaring functions return Any, so that an attribute can be annotated with the type that events see.
# Their parameters are named as the fields of Input are, and so `locals()` passes them all on.


def number(
    meaning: str,
    default: float | None = None,
    *,
    low: float = 0.0,
    high: float = LARGEST_AMOUNT,
    by_policy_year: bool = False,
    after_years: str | None = None,
    same_as: str | None = None,
    needed_with: str | None = None,
    instead_of: str | None = None,
    optional: bool = False,
    not_below: str | None = None,
    part_of: str | None = None,
    zero_before_issue: bool = False,
    percent_from: float | None = None,
    cover: Cover = "any",
    adjustment: bool = False,
    role: InputRole | None = None,
    invested_in: str | None = None,
) -> Any:
    """Declare an input that is a number, such as an amount per policy.

    Args:
        meaning: What the input is. Start it with "annual", or end it with "a year", if it is annual:
            an event that applies all of it in every month is then refused.
        default: The value when neither the plan nor the in-force gives one. Without it, one is required.
        low: The least value that is accepted.
        high: The greatest value that is accepted.
        by_policy_year: Whether a plan may give a list by policy year, whose last value carries on.
        after_years: An input that holds the number of policy years after which the list starts.
        same_as: An earlier input, whose value is this one's default.
        needed_with: Another input. This one is required only where that one is not 0.
        instead_of: Another input. One of the two is required, and the one that is not used is 0.
        optional: Whether a row may do without a value.
        not_below: Another input, which this one may not be below.
        part_of: An amount that this input and its other parts, as amounts or shares, may not exceed.
        zero_before_issue: Whether the value must be 0 for a policy that has not been issued.
        percent_from: The size from which a lone number is refused, as a percent that lacks its sign.
        cover: The cover that a row needs: "for life", or "as long" for as many years as this value.
        adjustment: Whether the input changes nothing at its default. It then costs no time at the
            default, and any other value is refused unless an event reads it.
        role: What the input is to the reserves, such as "lapse rate".
        invested_in: The `fund` input that holds this part of the account, with which equity shocks move it.

    Examples:
        >>> class Accident(seriatim.InsuredPolicy):
        ...     extra_benefit: float = seriatim.number("paid on accidental death", default=0, high=1e6)
    """
    return Input("number", **locals())


def rate(
    meaning: str,
    default: float | None = None,
    *,
    low: float = 0.0,
    high: float = 1,
    by_policy_year: bool = False,
    after_years: str | None = None,
    same_as: str | None = None,
    needed_with: str | None = None,
    instead_of: str | None = None,
    not_below: str | None = None,
    part_of: str | None = None,
    zero_before_issue: bool = False,
    percent_from: float | None = None,
    cover: Cover = "any",
    adjustment: bool = False,
    role: InputRole | None = None,
    invested_in: str | None = None,
) -> Any:
    """Declare an input that is a rate or a share, written as a decimal.

    The arguments are those of `number`. A low `high` or `percent_from` catches a percent typed as a number.

    Examples:
        >>> class Participating(seriatim.InsuredPolicy):
        ...     dividend_rate: float = seriatim.rate("annual share of the face amount", high=0.1)
    """
    return Input("number", **locals())


def whole(
    meaning: str,
    default: float | None = None,
    *,
    low: int = 0,
    high: int = 9999,
    by_policy_year: bool = False,
    after_years: str | None = None,
    same_as: str | None = None,
    needed_with: str | None = None,
    instead_of: str | None = None,
    not_below: str | None = None,
    part_of: str | None = None,
    zero_before_issue: bool = False,
    cover: Cover = "any",
    adjustment: bool = False,
    role: InputRole | None = None,
) -> Any:
    """Declare an input that is a whole number, such as an age. The arguments are those of `number`.

    Examples:
        >>> class Graded(seriatim.InsuredPolicy):
        ...     waiting_years: float = seriatim.whole("policy years before full cover", default=2, high=10)
    """
    return Input("whole", **locals())


def flag(meaning: str, default: bool | None = False, *, role: InputRole | None = None) -> Any:
    """Declare an input that is true or false. With `default=None`, a value is required.

    Examples:
        >>> class Refunding(seriatim.InsuredPolicy):
        ...     refund: bool = seriatim.flag("whether premiums are returned at maturity")
    """
    return Input("flag", meaning, None if default is None else float(default), role=role)


def choice(
    meaning: str,
    choices: Mapping[str, float],
    default: str | None = None,
    *,
    same_as: str | None = None,
    needed_with: str | None = None,
    cover: Cover = "any",
    adjustment: bool = False,
) -> Any:
    """Declare an input that is one of several words.

    `choices` maps each word to the number that events see. The other arguments are those of `number`.

    Examples:
        >>> class Smoker(seriatim.InsuredPolicy):
        ...     loading: float = seriatim.choice("multiple of mortality", {"smoker": 2, "other": 1}, "other")
    """
    choices = dict(choices)
    return Input("choice", **locals())


def day(meaning: str, *, optional: bool = False) -> Any:
    """Declare an input that is a date.

    Events see the first policy month that starts on or after it, to compare with `month.policy_month`.
    If it is `optional` and a row has none, they see the first that starts after the valuation date.

    Examples:
        >>> class Convertible(seriatim.InsuredPolicy):
        ...     converts_on: float = seriatim.day("the last day on which the policy can be converted")
    """
    return Input("date", **locals())


def table(
    meaning: str,
    default: str | None = None,
    *,
    same_as: str | None = None,
    needed_with: str | None = None,
    after_years: str | None = None,
    from_age: str | None = None,
    issue_age: str | None = None,
    cover: Cover = "any",
) -> Any:
    """Declare an input that names a mortality table, which an event reads with `month.q`.

    With `issue_age`, it is the table of a second life, and cover lasts until the last life's table ends.
    The arguments are those of `age_table`.

    Examples:
        >>> class Charged(seriatim.InsuredPolicy):
        ...     coi_table: seriatim.Table = seriatim.table("the rates charged", same_as="mortality_table")
    """
    return Input("table", **locals())


def age_table(
    meaning: str,
    default: str | None = None,
    *,
    high: float,
    low: float = 0.0,
    same_as: str | None = None,
    needed_with: str | None = None,
    not_below: str | None = None,
    after_years: str | None = None,
    from_age: str | None = None,
    issue_age: str | None = None,
    since: str | None = None,
    for_years: str | None = None,
    cover: Cover = "any",
    role: InputRole | None = None,
) -> Any:
    """Declare an input that names a table of rates by age, which an event reads with `month.at_age`.

    `low` and `high` bound the table's rates. It is first read at the age that the input `from_age` holds,
    or after the policy years that `after_years` holds. `issue_age` names the input that holds a second life's
    age at issue, if the table is read at that life's age. `since` and `for_years` name the inputs that bound
    `month.compounded`. The other arguments are those of `number`.

    Examples:
        >>> class Waiver(seriatim.InsuredPolicy):
        ...     incidence: seriatim.AgeTable = seriatim.age_table("annual rate of disability", high=0.2)
    """
    return Input("age table", **locals())


def treasury(meaning: str, default: str | None = None) -> Any:
    """Declare an input that names a Treasury yield, which an event reads with `month.series`.

    It is the same for all the rows of a plan, so it cannot be an in-force column.

    Examples:
        >>> class Floating(seriatim.InsuredPolicy):
        ...     loan_yield: str = seriatim.treasury("the yield that loan rates follow", default="ust_5y")
    """
    return Input("yield", **locals())


def fund(meaning: str) -> Any:
    """Declare an input that names a fund of the scenarios, which an event reads with `month.total_return`.

    Examples:
        >>> class Linked(seriatim.InsuredPolicy):
        ...     units: float = seriatim.number("value per policy", invested_in="unit_fund")
        ...     unit_fund: seriatim.Fund = seriatim.fund("the fund that the units track")
    """
    return Input("fund", **locals())


def index_series(meaning: str) -> Any:
    """Declare an input that names an index of the scenarios, which an event reads with `month.total_return`.

    Unlike a `fund`, it holds none of the account. An equity shock moves any number that is `invested_in` it.

    Examples:
        >>> class Indexed(seriatim.InsuredPolicy):
        ...     series: seriatim.Fund = seriatim.index_series("the index that credits follow")
        ...     growth: float = seriatim.number("index now over at last reset", 1, invested_in="series")
    """
    return Input("fund", meaning, role="index")


def number_list(
    meaning: str, default: Sequence[Any] | None = None, *, low: float = 0.0, high: float = LARGEST_AMOUNT
) -> Any:
    """Declare an input that is a list of numbers, or a list of rows, for `look_up`, `interp` and the like.

    Events see a tuple. It is the same for all the rows of a plan, so it cannot be an in-force column.

    Examples:
        >>> class Dynamic(seriatim.InsuredPolicy):
        ...     moneyness: tuple[float, ...] = seriatim.number_list("guarantee over account", [0.8, 1.0, 1.5])
        ...     lapse_factors: tuple[float, ...] = seriatim.number_list("multiple of lapses", high=10)
    """
    return Input("numbers", meaning, None if default is None else json.dumps(default), low, high)
