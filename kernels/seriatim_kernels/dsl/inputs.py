"""Declaring a product's inputs: each is a plan key, and may be an in-force column instead."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NewType

Table = NewType("Table", str)

AgeTable = NewType("AgeTable", str)

Fund = NewType("Fund", str)


LARGEST_AMOUNT = 1e14  # exact sums hold no single amount much above this


@dataclass(frozen=True)
class Input:
    """One input's rules. A flag is held as 0 or 1, and a choice as the number that it stands for."""

    kind: Literal["number", "whole", "flag", "choice", "date", "table", "age table", "fund", "yield"]
    meaning: str
    default: float | str | None = None
    low: float = 0.0
    high: float = LARGEST_AMOUNT
    by_policy_year: bool = False
    choices: dict[str, float] = field(default_factory=dict)
    optional: bool = False
    zero_before_issue: bool = False
    cover: Literal["any", "as long", "for life"] = "any"
    """The cover that a row with this input must have: as many years as its value, or to the table's end."""

    needed_with: str | None = None
    """Required only where this other input is not zero."""
    same_as: str | None = None
    """An earlier input, whose value is this one's default."""
    not_below: str | None = None
    instead_of: str | None = None
    """Either this input or that is required. Where this is given, that is 0."""
    part_of: str | None = None
    """An amount that this and its other parts, as amounts or shares, may not exceed."""
    after_years: str | None = None
    """A list starts, and a table is first read, after this many policy years."""
    from_age: str | None = None
    """A table is first read at this age."""

    percent_from: float | None = None
    """A lone number of this size or more is more likely a percent, so it must be written with its sign."""
    adjustment: bool = False
    """It changes nothing at its default, where kernels leave it out. Any other value must reach an event."""

    @property
    def default_number(self) -> float:
        """The default as events see it, or NaN if there is none."""
        if isinstance(self.default, str):
            return self.choices.get(self.default, math.nan)
        return math.nan if self.default is None else self.default


_OTHER_INPUTS = ("needed_with", "same_as", "not_below", "instead_of", "part_of", "after_years", "from_age")


def number(meaning: str, default: float | None = None, **rules: Any) -> Any:
    """A number from `low` to `high`. With `by_policy_year`, it may be a list whose last value carries on."""
    return Input("number", meaning, default, **rules)


def rate(meaning: str, default: float | None = None, *, high: float = 1, **rules: Any) -> Any:
    """A decimal share. Keep `high` or `percent_from` low, since they catch percents typed as numbers."""
    return number(meaning, default, high=high, **rules)


def whole(meaning: str, default: float | None = None, *, low: int = 0, high: int = 9999, **rules: Any) -> Any:
    return Input("whole", meaning, default, low, high, **rules)


def flag(meaning: str, default: bool | None = False) -> Any:
    return Input("flag", meaning, None if default is None else float(default))


def choice(meaning: str, choices: Mapping[str, float], default: str | None = None, **rules: Any) -> Any:
    """One of several words, which events see as the word's number."""
    return Input("choice", meaning, default, choices=dict(choices), **rules)


def day(meaning: str, *, optional: bool = False) -> Any:
    """A date, which events see as the first policy month that starts on or after it.

    If it is optional and not given, they see the first that starts after the valuation date.
    """
    return Input("date", meaning, optional=optional)


def table(meaning: str, **rules: Any) -> Any:
    """The name of a mortality table, to be read with `month.q`."""
    return Input("table", meaning, **rules)


def age_table(meaning: str, default: str | None = None, *, high: float, **rules: Any) -> Any:
    """The name of a table of other rates by age, from `low` to `high`, to be read with `month.at_age`."""
    return Input("age table", meaning, default, high=high, **rules)


def treasury(meaning: str, default: str | None = None) -> Any:
    """The name of a Treasury yield, to be read with `month.series`. It is the same for all of a plan."""
    return Input("yield", meaning, default)


def fund(meaning: str) -> Any:
    """The name of a scenario column, to be read with `month.total_return`."""
    return Input("fund", meaning)


@dataclass(frozen=True, eq=False)
class Group:
    members: dict[str, Input]
    always: bool


def group(declared: type, *, always: bool = False) -> Any:
    """A feature: a table of inputs. Events see None if the plan leaves it out, unless `always`."""
    if groups_of(declared):
        raise TypeError(f"{declared.__name__} holds a group, so it cannot be one")
    return Group(inputs_of(declared), always)


def groups_of(declared: type) -> dict[str, Group]:
    return {name: value for name, value in _declarations(declared).items() if isinstance(value, Group)}


def inputs_of(declared: type, without: Collection[str] = ()) -> dict[str, Input]:
    """A class's inputs, inherited ones first. A group's members are named `group.member`."""
    found: dict[str, Input] = {}
    for name, value in _declarations(declared).items():
        if isinstance(value, Input):
            found[name] = value
        elif isinstance(value, Group) and name not in without:
            for member, rule in value.members.items():
                siblings: dict[str, Any] = {
                    link: f"{name}.{other}"
                    for link in _OTHER_INPUTS
                    if (other := getattr(rule, link)) in value.members
                }
                found[f"{name}.{member}"] = replace(rule, **siblings)
    return found


def unknown_links(inputs: Mapping[str, Input]) -> list[str]:
    """The rules that name an input which is not there."""
    return [
        f"{key} has {link}={other!r}"
        for key, rule in inputs.items()
        for link in _OTHER_INPUTS
        if (other := getattr(rule, link)) and other not in inputs
    ]


def redeclared_adjustments(declared: type) -> list[str]:
    """Return the adjustments that the class inherits, but has replaced with a declaration of its own."""
    current = _declarations(declared)
    return [
        name
        for ancestor in declared.__mro__
        for name, value in vars(ancestor).items()
        if isinstance(value, Input) and value.adjustment and current[name] is not value
    ]


def _declarations(declared: type) -> dict[str, Any]:
    return {name: value for ancestor in reversed(declared.__mro__) for name, value in vars(ancestor).items()}


class Policy:
    """What every product reads. With nothing more there is no cover: the row matures in month 0."""

    issue_date: object = day("the day of issue")
    face_amount: float = number("per policy; for an annuity, the guaranteed value")
    policy_count: float = number("policies that the row stands for", default=1)
    quota_share: float = rate("share of every cash flow that is ceded to reinsurers", default=0)
    net_premium_reserve: float = number(
        "per policy, before reinsurance, if it is worked out elsewhere", optional=True
    )


class InsuredPolicy(Policy):
    """Cover on one life, from issue until the term or the mortality table ends."""

    issue_age: float = whole("age at issue", high=150)
    term_years: float = whole("years of cover from issue; past the table's end is cover for life", low=1)
    mortality_table: Table = table("the table of death rates")
