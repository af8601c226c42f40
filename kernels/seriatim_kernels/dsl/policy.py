"""The `Policy` classes, which gather a product's inputs, and the groups of inputs that make up features."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from seriatim_kernels.dsl.inputs import TREATY_ROLES, Input, Table, day, flag, number, rate, table, whole

__all__ = ["InsuredPolicy", "Policy", "group", "repeated"]


def group(declared: type, *, always: bool = False, adjustment: bool = False) -> Any:
    """Declare a feature: a group of inputs that a plan writes as a table, or leaves out.

    The attributes of the class `declared` are its inputs. Events see None for a feature that the plan leaves
    out, and spend no time on it. With `always`, every plan has the feature. With `adjustment`, a subclass
    may use the name for something else, and built-in events then see None.

    Examples:
        >>> class Bonus:
        ...     rate: float = seriatim.rate("added to the benefit on each anniversary", high=0.1)
        >>> class Endowment(seriatim.InsuredPolicy):
        ...     bonus: Bonus | None = seriatim.group(Bonus)
    """
    if groups_of(declared):
        raise TypeError(f"{declared.__name__} holds a group, so it cannot be one")
    return Group(inputs_of(declared), always, adjustment)


def repeated(declared: type, name: str, *, first: int = 1, last: int = 99, always: bool = False) -> Any:
    """Declare a group that a plan may write many times, as the tables `name_1`, `name_2` and so on.

    Events see a tuple of the groups that the plan writes, in the order of their numbers. Each input has a
    column of its own, such as `name_2_value`. A `balance(per=...)` keeps a value for each group.

    Args:
        declared: The class whose attributes are each group's inputs.
        name: The name of the tables, without their numbers.
        first: The number of the first table.
        last: The number of the last table that a plan may write.
        always: Whether every plan has all of the tables.

    Examples:
        >>> class Loan:
        ...     amount: float = seriatim.number("outstanding, per policy")
        >>> class Borrowing(seriatim.InsuredPolicy):
        ...     loans: tuple[Loan, ...] = seriatim.repeated(Loan, "loan")
    """
    return Repeated(group(declared, always=always), [f"{name}_{n}" for n in range(first, last + 1)])


@dataclass(frozen=True, eq=False)
class Group:
    members: dict[str, Input]
    always: bool
    adjustment: bool = False


@dataclass(frozen=True)
class Repeated:
    group: Group
    tables: list[str]


_TABLE_LINKS = ("after_years", "from_age", "issue_age", "since", "for_years")
LINKS = ("needed_with", "same_as", "instead_of", "not_below", "part_of", "invested_in", *_TABLE_LINKS)
"""These rules name another input. Within a group, they may name a member without the group's prefix."""


def inputs_of(declared: type, without: Collection[str] = ()) -> dict[str, Input]:
    """Return a class's inputs, inherited ones first. The members of a group are named `group.member`."""
    found: dict[str, Input] = {}
    for name, value in _declarations(declared).items():
        if isinstance(value, Input):
            found[name] = value
        elif isinstance(value, Group) and name not in without:
            found |= _members_of(value, name)
    if not without:
        return found
    # A member that refers to a feature which is left out, such as a second life's improvement, goes with it.
    return {
        key: rule for key, rule in found.items() if "." not in key or linked_groups(rule).isdisjoint(without)
    }


@lru_cache(maxsize=4096)
def _members_of(declared: Group, name: str) -> dict[str, Input]:
    found = {}
    for member, rule in declared.members.items():
        links = [link for link in LINKS if getattr(rule, link) in declared.members]
        siblings: dict[str, Any] = {link: f"{name}.{getattr(rule, link)}" for link in links}
        found[f"{name}.{member}"] = replace(rule, **siblings) if siblings else rule
    return found


def linked_groups(rule: Input) -> set[str]:
    """Return the groups of the inputs that an input's rules name. One outside any group gives ""."""
    return {other.rpartition(".")[0] for link in LINKS if (other := getattr(rule, link))}


def groups_of(declared: type) -> dict[str, Group]:
    return {name: value for name, value in _declarations(declared).items() if isinstance(value, Group)}


def repeats_of(declared: type) -> dict[str, list[str]]:
    """Return the names of the tables of each repeated group."""
    found = _declarations(declared)
    return {
        name: [table for table in each.tables if _keeps_meaning(found[table], each.group)]
        for name, each in found.items()
        if isinstance(each, Repeated)
    }


def taken_over(declared: type) -> dict[str, float | tuple[()] | None]:
    """Return the adjustments and repeated groups whose names a subclass uses for something of its own.

    Each has the value that built-in events see in its place, with which they do nothing.
    """
    found: dict[str, float | tuple[()] | None] = {}
    for name, old in (each for ancestor in declared.__mro__ for each in vars(ancestor).items()):
        is_free = isinstance(old, Repeated) or (isinstance(old, Input | Group) and old.adjustment)
        if is_free and not _keeps_meaning(getattr(declared, name), old):
            found[name] = old.default_number if isinstance(old, Input) else None if type(old) is Group else ()
    return found


def _keeps_meaning(new: object, old: Input | Group | Repeated) -> bool:
    if isinstance(old, Input):
        return isinstance(new, Input) and new.adjustment
    if isinstance(old, Group):
        return isinstance(new, Group) and new.members.keys() >= old.members.keys()
    return isinstance(new, Repeated) and _keeps_meaning(new.group, old.group)


def _declarations(declared: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for ancestor in reversed(declared.__mro__):
        for name, value in vars(ancestor).items():
            if isinstance(old := found.get(name), Repeated) and not _keeps_meaning(value, old):
                found = {key: each for key, each in found.items() if each is not old.group}
            tables = dict.fromkeys(value.tables, value.group) if isinstance(value, Repeated) else {}
            for key, each in (tables | {name: value}).items():
                found[key] = _with_inherited_roles(each, found.get(key))
    return found


def _with_inherited_roles(new: Any, old: object) -> Any:
    """Keep the role of an input that is declared again, so that a new default cannot switch off a rule."""
    if isinstance(new, Input) and isinstance(old, Input) and old.role and not new.role:
        # A product's own table of a treaty's name is applied by its own events.
        return new if old.role in TREATY_ROLES else replace(new, role=old.role)
    if isinstance(new, Group) and isinstance(old, Group):
        members = {key: _with_inherited_roles(new.members[key], old.members.get(key)) for key in new.members}
        return replace(new, members=members)
    return new


class Coinsurance:
    """A treaty that takes a share of the contract, and pays allowances in place of its expenses."""

    share: float = rate("share ceded, of what earlier treaties leave", role="coinsurance share")
    premium_allowance: float = rate(
        "share of ceded premium", 0, high=2.5, by_policy_year=True, percent_from=1
    )
    policy_allowance: float = number("per ceded policy, a year", default=0, by_policy_year=True)


class YearlyRenewableTerm:
    """A treaty that takes the amount at risk above a retention, for a premium from a table."""

    retention: float = number("amount at risk that is kept, per policy")
    mortality_table: Table = table("the rates that the reinsurance premium is based on")
    premium_multiplier: float = number("multiple of the table's rates", high=40, by_policy_year=True)
    share: float = rate("share ceded, of the amount above the retention", default=1, role="yrt share")
    limit: float = number("the most above the retention that is covered, per policy", default=1e9, high=1e12)
    guaranteed: bool = flag("whether the reinsurer cannot raise its rates, so that VM-20 projects the treaty")
    reserve_credit: float = number("per policy, against the net premium reserve, if given", optional=True)


class Policy:
    """The inputs that every product has. A product with no others has no cover, and matures in month 0."""

    issue_date: object = day("the day of issue")
    face_amount: float = number("per policy; for an annuity, the guaranteed value")
    policy_count: float = number("policies that the row stands for", default=1)
    quota_share: float = rate("share of every cash flow that is ceded to reinsurers", default=0)
    net_premium_reserve: float = number(
        "per policy, before reinsurance, if it is worked out elsewhere", optional=True
    )
    coinsurance: Coinsurance | None = group(Coinsurance)
    further_coinsurance: tuple[Coinsurance, ...] = repeated(Coinsurance, "coinsurance", last=9)


class InsuredPolicy(Policy):
    """The inputs of cover on one life, which lasts from issue until the term or the mortality table ends."""

    issue_age: float = whole("age at issue", high=150)
    term_years: float = whole("years of cover from issue; past the table's end is cover for life", low=1)
    mortality_table: Table = table("the table of death rates")
    yrt: YearlyRenewableTerm | None = group(YearlyRenewableTerm)
    further_yrt: tuple[YearlyRenewableTerm, ...] = repeated(YearlyRenewableTerm, "yrt", last=9)
