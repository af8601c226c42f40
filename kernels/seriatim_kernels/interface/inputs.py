"""Declaring a product's inputs: each is a plan key, and may be an in-force column instead."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NewType

Table = NewType("Table", str)
Fund = NewType("Fund", str)

LARGEST_AMOUNT = 1e14  # exact sums hold no single amount much above this


@dataclass(frozen=True)
class Input:
    """One input's rules. A flag is held as 0 or 1, and a choice as the number that it stands for."""

    kind: Literal["number", "whole", "flag", "choice", "date", "table", "fund"]
    meaning: str
    default: float | None = None
    low: float = 0.0
    high: float = LARGEST_AMOUNT
    by_policy_year: bool = False
    choices: dict[str, float] = field(default_factory=dict)
    needed_with: str | None = None
    """Required only where this other input is not zero."""
    zero_before_issue: bool = False
    not_below: str | None = None
    """Another member of the same group."""


def number(meaning: str, default: float | None = None, **rules: Any) -> Any:
    """A number from `low` to `high`. With `by_policy_year`, it may be a list whose last value carries on."""
    return Input("number", meaning, default, **rules)


def rate(meaning: str, default: float | None = None, *, high: float = 1, by_policy_year: bool = False) -> Any:
    """A decimal share. Keep `high` as low as is plausible: it catches percents typed as numbers."""
    return number(meaning, default, high=high, by_policy_year=by_policy_year)


def whole(meaning: str, default: float | None = None, *, low: int = 0, high: int = 9999) -> Any:
    return Input("whole", meaning, default, low, high)


def flag(meaning: str, default: bool | None = False) -> Any:
    return Input("flag", meaning, None if default is None else float(default))


def choice(meaning: str, choices: Mapping[str, float], *, needed_with: str | None = None) -> Any:
    """One of several words, which events see as the word's number."""
    return Input("choice", meaning, choices=dict(choices), needed_with=needed_with)


def table(meaning: str) -> Any:
    """The name of a mortality table, to be read with `month.q`."""
    return Input("table", meaning)


def fund(meaning: str) -> Any:
    """The name of a scenario column, to be read with `month.total_return`."""
    return Input("fund", meaning)


@dataclass(frozen=True)
class _Group:
    members: dict[str, Input]


def group(declared: type, **left_out: float) -> Any:
    """A table of inputs that a plan gives whole or not at all; `left_out` holds their values if not."""
    members = inputs_of(declared)
    return _Group({name: replace(rule, default=left_out[name]) for name, rule in members.items()})


def inputs_of(declared: type) -> dict[str, Input]:
    """A class's inputs, inherited ones first. A group's members are named `group.member`."""
    found: dict[str, Input] = {}
    for ancestor in reversed(declared.__mro__):
        for name, value in vars(ancestor).items():
            if isinstance(value, Input):
                found[name] = value
            elif isinstance(value, _Group):
                found |= {f"{name}.{member}": rule for member, rule in value.members.items()}
    return found


def _date(meaning: str) -> Any:
    return Input("date", meaning)


class Policy:
    """What every product reads. With nothing more there is no cover: the row matures in month 0."""

    issue_date: object = _date("the day of issue")
    face_amount: float = number("per policy; for an annuity, the guaranteed value")
    policy_count: float = number("policies that the row stands for", default=1)


class InsuredPolicy(Policy):
    """Cover on one life, from issue until the term or the mortality table ends."""

    issue_age: float = whole("age at issue", high=150)
    term_years: float = whole("years of cover from issue; past the table's end is cover for life", low=1)
    mortality_table: Table = table("the table of death rates")
