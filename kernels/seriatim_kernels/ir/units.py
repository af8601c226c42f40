"""Checks that refuse formulas whose units are wrong.

Two mistakes are valid Python and give a wrong reserve: an amount per policy that is used as a total, and an
annual rate that is applied in every month. The checks read the graph, so they cover every branch.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from seriatim_kernels.dsl.product import Event, ProductError
from seriatim_kernels.dsl.state import FUND_FLOWS
from seriatim_kernels.ir.branches import Place
from seriatim_kernels.ir.graph import Formulas, Node, degrees_of, needed, reached, reads_scenario
from seriatim_kernels.ir.operations import Degree, Family, Varies, common_degree

_ANNUAL = re.compile(r"^(annual|yearly)\b|\b(a year|per year|per annum)$", re.IGNORECASE)
_DECREMENT = re.compile(r"lapse|surrender|mortality|death|decrement", re.IGNORECASE)

_LONGEST_PERIOD = 0.25
"""A factor up to this is taken to turn an annual rate into the rate for a shorter period."""

_KEEP_PERIOD = (Family.KEEPS_PERIOD, Family.LIMIT)
_CORE_BALANCES = ("policies", "account")


@dataclass(frozen=True)
class RecordedEvent:
    """The nodes of the state's quantities before and after an event, and the user's lines that set them."""

    event: Event
    before: dict[str, int]
    after: dict[str, int]
    places: dict[str, Place | None]


Nodes = Collection[int]
Events = Mapping[str, Sequence[RecordedEvent]]  # The keys are "opening", "monthly" and "maturity".


def check_units(formulas: Formulas, events: Events) -> None:
    """Raise a ProductError that points at the user's line, if the formulas make either mistake."""
    _check_proportions(formulas, events)
    _check_periods(formulas, events)


def event_message(
    event: Event, product: str, problem: str, place: Place | None, whole_path: bool = True
) -> str:
    """Return a message that names the event and its problem, and quotes the line."""
    name = getattr(getattr(event, "func", event), "__name__", type(event).__name__)
    return f"{name} of product {product}: {problem}{place.quoted(whole_path) if place else ''}"


def _refuse(
    formulas: Formulas, events: Events, phase: str, name: str, problem: str, wrong: Nodes, suspects: Nodes
) -> NoReturn:
    """Blame the user's line that set one of the `suspects`, and so made a quantity a `wrong` node."""
    run = events[phase]
    last = max(at for at, each in enumerate(run) if at == 0 or each.before.get(name) not in wrong)
    sources = set(needed(formulas, [run[last].after[name]]))
    carried = {formulas.nodes[index].balance for index in sources}
    for each in [*reversed(run[: last + 1]), *run[last + 1 :], *events["opening"]]:
        for key in sorted(each.places.keys() & each.after.keys(), key=lambda key: (key != name, key)):
            index = each.after[key]
            if (index in sources or key in carried) and index in suspects:
                raise ProductError(event_message(each.event, formulas.name, problem, each.places[key]))
    raise ProductError(event_message(run[last].event, formulas.name, problem, None))


def _check_proportions(formulas: Formulas, events: Events) -> None:
    """Require that totals are in proportion to the number of policies, and amounts per policy are not."""
    totals = (*formulas.cash_flows, *FUND_FLOWS, *formulas.outputs)
    wanted = {"policies": 1, "account": 0, "cash_value": 0} | dict.fromkeys(totals, 1)
    if not formulas.has_separate_account:
        del wanted["account"], wanted["fund_income"]
    # Each round is a month, so that a mistake is found before it has spread to other balances.
    balances: dict[str, Degree] = dict.fromkeys(formulas.balances)
    phases = {"opening": formulas.opening}
    while True:
        degrees = degrees_of(formulas, balances)
        for phase, name in ((phase, name) for phase in phases for name in wanted):
            wrong = {index for index, degree in enumerate(degrees) if degree not in (None, wanted[name])}
            if phases[phase].state.get(name) in wrong and (phase == "opening" or name != "cash_value"):
                problem = (
                    f"state.{name} is not in proportion to state.policies, so policy_count and reinsurance "
                    "would not scale it; multiply each amount per policy by state.policies, or by a part "
                    "of it such as state.deaths, exactly once"
                    if wanted[name]
                    else f"state.{name} is an amount per policy, so it may not depend on how many there are"
                )
                _refuse(formulas, events, phase, name, problem, wrong, suspects=range(len(degrees)))
        state = phases.get("monthly", formulas.opening).state
        later = {name: common_degree([degree, degrees[state[name]]]) for name, degree in balances.items()}
        if later == balances and "monthly" in phases:
            return
        balances, phases = later, dict(zip(("monthly", "maturity"), formulas.phases[1:], strict=False))


def _check_periods(formulas: Formulas, events: Events) -> None:
    """Require that an annual rate or amount is made monthly exactly once, or applied once a year."""
    decrements, rates, expenses = dict[int, str](), dict[int, str](), dict[int, str]()
    for index, node in enumerate(formulas.nodes):
        if node.operation == "q":
            decrements[index] = rates[index] = f"month.q(policy.{node.name})"
        elif (key := node.input) and _ANNUAL.search((rule := formulas.inputs[key]).meaning):
            if _DECREMENT.search(f"{key} {rule.meaning}"):
                decrements[index] = f"policy.{key}"
            if rule.high <= 1:
                rates[index] = f"policy.{key}"
            elif "expense" in key:
                expenses[index] = f"policy.{key}"
    for name, sources, hint in (
        ("policies", decrements, "monthly(rate)"),
        ("death_benefits", decrements, "monthly(rate)"),
        ("account", rates, "rate / 12, monthly(rate) or monthly_growth(rate)"),
        ("expenses", expenses, "amount / 12"),
    ):
        found = _still_annual(formulas, sources)
        if source := found.get(formulas.monthly.state[name]):
            problem = (
                f"{source} is annual, but all of it is applied to state.{name} in every month; "
                f"write {hint}, or apply it in one month of the year"
            )
            _refuse(formulas, events, "monthly", name, problem, wrong=found, suspects=found)

    once, twice = _made_monthly(formulas, _still_annual(formulas, decrements))
    if formulas.monthly.state["policies"] in twice:
        problem = (
            "an annual rate is made monthly twice; leave state.mortality_rate, "
            "and any other rate that goes to monthly(), annual"
        )
        _refuse(formulas, events, "monthly", "policies", problem, wrong=twice, suspects=once)


def _still_annual(formulas: Formulas, sources: Mapping[int, str]) -> dict[int, str]:
    """Return the nodes that hold all of one of these annual rates in every month, each with its source."""
    selectors, found = _month_selectors(formulas), dict(sources)
    fractions = _year_fractions(formulas, selectors)
    carried = [name for name in formulas.balances if name not in _CORE_BALANCES]
    while True:
        known = len(found)
        for index, node in enumerate(formulas.nodes):
            operands, passed = node.operands, list[int]()
            if node.balance in carried:
                passed += formulas.opening.state[node.name], formulas.monthly.state[node.name]
            elif node.family in _KEEP_PERIOD:
                passed += operands
            elif node.family is Family.PRODUCT:
                passed += [rate for rate, factor in (operands, operands[::-1]) if factor not in fractions]
            elif node.family is Family.RATIO and _constants(formulas, node)[1] < 1 / _LONGEST_PERIOD:
                passed += operands[:1]
            elif node.family is Family.BRANCH:
                condition, *sides = operands
                passed += sides if condition not in selectors or found.keys() >= set(sides) else []
            if source := next((found[each] for each in passed if each in found), None):
                found[index] = source
        if len(found) == known:
            return found


def _month_selectors(formulas: Formulas) -> set[int]:
    """Return the nodes that may pick out some months, by the calendar, a counter or a scenario's flag."""
    counters, _ = reached(formulas, lambda node: node.source.varies is Varies.BY_MONTH)
    amounts, _ = reached(formulas, lambda node: reads_scenario(node) or node.balance in _CORE_BALANCES)
    found: set[int] = set()
    for index, node in enumerate(formulas.nodes):
        operands = [formulas.nodes[operand] for operand in node.operands]
        is_flag = node.family is Family.EQUALITY and any(map(reads_scenario, operands))
        picks_months = index in counters and (
            node.family in (Family.EQUALITY, Family.REMAINDER)
            or (node.family is Family.ORDER and not _picks_years(formulas, operands))
        )
        # An `and` holds only in the months in which each of its parts does.
        is_and = node.family is Family.BRANCH and (operands[2].constant == 0 or operands[2] == operands[0])
        is_flag |= is_and and not found.isdisjoint(node.operands[:2])
        if is_flag or (index not in amounts and (picks_months or not found.isdisjoint(node.operands))):
            found.add(index)
    return found


def _picks_years(formulas: Formulas, compared: Sequence[Node]) -> bool:
    """Return whether a clock is compared with a multiple of 12, which selects every month of some years."""
    products = [node for node in compared if node.family is Family.PRODUCT]
    factors = [each for node in products for each in _constants(formulas, node)]
    is_whole_years = any(months > 0 and months % 12 == 0 for months in [*map(_constant, compared), *factors])
    return is_whole_years and any(node.operation == "clock" for node in compared)


def _year_fractions(formulas: Formulas, selectors: Nodes) -> set[int]:
    """Return the nodes by which an annual rate may be multiplied to give the rate for a month."""
    found = set(selectors)
    for index, node in enumerate(formulas.nodes):
        among, constants = [operand in found for operand in node.operands], _constants(formulas, node)
        if node.input:
            is_fraction = "month" in f"{node.name} {formulas.inputs[node.name].meaning}".lower()
        elif node.balance:
            was_fraction = formulas.opening.state.get(node.name) in found
            is_fraction = was_fraction and formulas.nodes[formulas.monthly.state[node.name]] == node
        elif node.family is Family.PRODUCT:
            is_fraction = any(among)
        elif node.family is Family.RATIO:
            is_fraction = any(among) or constants[1] >= 1 / _LONGEST_PERIOD
        elif node.family is Family.BRANCH:
            # In `0.2 if x else 1`, one branch leaves all of an annual rate.
            leaves_all = not any(map(math.isnan, constants[1:])) and max(constants[1:]) >= 1
            is_fraction = among[0] or (any(among) and not leaves_all)
        elif node.family in _KEEP_PERIOD:
            is_fraction = all(among)
        else:
            is_fraction = node.family is Family.TWELFTH_ROOT or 0 < abs(_constant(node)) <= _LONGEST_PERIOD
        if is_fraction:
            found.add(index)
    return found


def _made_monthly(formulas: Formulas, annual: Nodes) -> tuple[set[int], set[int]]:
    """Return the nodes that hold an annual rate made monthly, and those that use one made so twice."""
    once, twice = set[int](), set[int]()
    for index, node in enumerate(formulas.nodes):
        constants = _constants(formulas, node)
        if node.family is Family.TWELFTH_ROOT or (node.family is Family.RATIO and constants[1] == 12):
            if node.operands[0] in once:
                twice.add(index)
            elif node.operands[0] in annual:
                once.add(index)
        elif node.family in (Family.PRODUCT, Family.BRANCH, Family.LIMIT) and 12 not in constants:
            once.update([index] if once.intersection(node.operands) else [])
        if twice.intersection(node.operands):
            twice.add(index)
    return once, twice


def _constant(node: Node) -> float:
    """Return the node's value if it is a constant, and otherwise NaN, which fails every comparison."""
    return math.nan if node.constant is None else node.constant


def _constants(formulas: Formulas, node: Node) -> list[float]:
    return [_constant(formulas.nodes[operand]) for operand in node.operands]
