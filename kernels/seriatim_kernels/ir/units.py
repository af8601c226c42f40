"""Refusing formulas whose units are wrong: an amount per policy for a total, or an annual rate for a month's.

Both are valid Python, and both give a wrong reserve. They are found in the graph, so on every branch.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.dsl.product import Event, ProductError
from seriatim_kernels.dsl.state import FUND_FLOWS
from seriatim_kernels.ir.branches import Place
from seriatim_kernels.ir.graph import Formulas, Node, needed, reached, reads_scenario
from seriatim_kernels.ir.operations import COMPARISONS


@dataclass(frozen=True)
class RecordedEvent:
    """The steps of the state's quantities before and after an event, and the user's lines that set them."""

    event: Event
    before: dict[str, int]
    after: dict[str, int]
    places: dict[str, Place | None]


Events = Mapping[str, Sequence[RecordedEvent]]
"""They are keyed by phase: "opening", "monthly" and "maturity"."""


def pointing_at(
    event: Event, product: str, problem: str, place: Place | None, whole_path: bool = True
) -> str:
    name = getattr(getattr(event, "func", event), "__name__", type(event).__name__)
    return f"{name} of product {product}: {problem}{place.quoted(whole_path) if place else ''}"


def check_units(formulas: Formulas, events: Events) -> None:
    _check_proportions(formulas, events)
    _check_periods(formulas, events)


def _refuse(
    formulas: Formulas,
    events: Events,
    phase: str,
    name: str,
    problem: str,
    is_wrong: Callable[[int], bool],
    is_suspect: Callable[[int], bool] = lambda _: True,
) -> NoReturn:
    """Blame the user's event that made the quantity wrong, or that fed the built-in event that did."""
    run = events[phase]
    last = max(
        position
        for position, each in enumerate(run)
        if position == 0 or name not in each.before or not is_wrong(each.before[name])
    )
    sources = set(needed(formulas, [run[last].after[name]]))
    carried = {formulas.steps[step].name for step in sources if formulas.steps[step].operation == "balance"}
    for each in [*reversed(run[: last + 1]), *run[last + 1 :], *events["opening"]]:
        for key in sorted(each.places.keys() & each.after.keys(), key=lambda key: (key != name, key)):
            if (each.after[key] in sources or key in carried) and is_suspect(each.after[key]):
                raise ProductError(pointing_at(each.event, formulas.name, problem, each.places[key]))
    raise ProductError(pointing_at(run[last].event, formulas.name, problem, None))


# A step's degree is d if multiplying the row's count by k multiplies the step by k ** d.
Degree = float | None
"""None is the degree of 0, which fits any."""

_MIXED = math.inf

_NEGLIGIBLE = 1e-6
"""A constant this small, as in `max(state.policies, 1e-9)`, only keeps a division defined."""


def _check_proportions(formulas: Formulas, events: Events) -> None:
    totals = (*formulas.cash_flows, *FUND_FLOWS, *formulas.outputs)
    wanted = {"policies": 1, "account": 0, "cash_value": 0} | dict.fromkeys(totals, 1)
    if not formulas.has_separate_account:
        del wanted["account"], wanted["fund_income"]
    # Each round is a month, so that a mistake is found before it has spread to other balances.
    balances: dict[str, Degree] = dict.fromkeys(formulas.balances)
    phases = {"opening": formulas.opening}
    while True:
        degrees = _degrees(formulas, balances)
        for phase, name in ((phase, name) for phase in phases for name in wanted):
            if phase != "opening" and name == "cash_value":
                continue
            wrong = {step for step, degree in enumerate(degrees) if degree not in (None, wanted[name])}
            if phases[phase].state.get(name) in wrong:
                problem = (
                    f"state.{name} is not in proportion to state.policies, so policy_count and reinsurance "
                    "would not scale it; multiply each amount per policy by state.policies, or by a part "
                    "of it such as state.deaths, exactly once"
                    if wanted[name]
                    else f"state.{name} is an amount per policy, so it may not depend on how many there are"
                )
                _refuse(formulas, events, phase, name, problem, wrong.__contains__)
        source = phases.get("monthly", formulas.opening)
        later = {name: _alike([degree, degrees[source.state[name]]]) for name, degree in balances.items()}
        if later == balances and "monthly" in phases:
            return
        balances = later
        phases = {"monthly": formulas.monthly} | (
            {"maturity": formulas.maturity} if formulas.maturity else {}
        )


def _alike(degrees: Sequence[Degree]) -> Degree:
    found = set(degrees) - {None}
    return _MIXED if len(found) > 1 else next(iter(found), None)


def _times(one: Degree, other: Degree, power: float = 1) -> Degree:
    if one is None or other is None:
        return None
    return _MIXED if _MIXED in (one, other) else one + power * other


def _degrees(formulas: Formulas, balances: Mapping[str, Degree]) -> list[Degree]:
    degrees: list[Degree] = []
    for operation, operands, name in formulas.steps:
        of = [degrees[operand] for operand in operands]
        constants = [_constant(formulas, operand) for operand in operands]
        terms = [None if abs(c) <= _NEGLIGIBLE else d for d, c in zip(of, constants, strict=True)]
        degree: Degree
        if operation == "balance":
            degree = balances.get(name)
        elif not operands:
            is_zero = operation == "constant" and not float(name)
            degree = None if is_zero else float((operation, name) == ("input", "policy_count"))
        elif operation in ("add", "subtract", "negate", "absolute", "larger", "smaller"):
            degree = _alike(terms)
        elif operation in COMPARISONS:
            degree = _MIXED if _alike(terms) == _MIXED else 0
        elif operation == "choose":
            degree = _MIXED if of[0] == _MIXED else _alike(terms[1:])
        elif operation in ("multiply", "divide"):
            degree = _times(of[0], of[1], 1 if operation == "multiply" else -1)
        elif operation == "multiply_add":
            degree = _alike([_times(of[0], of[1]), terms[2]])
        elif operation == "sqrt" or (operation == "power" and constants[1] > 0):
            degree = _times(0, of[0], 0.5 if operation == "sqrt" else constants[1])
        else:
            degree = _alike([0, *of])
        degrees.append(degree)
    return degrees


def _constant(formulas: Formulas, step: int) -> float:
    """Return NaN, which fails every comparison, for a step that is not a constant."""
    operation, _, name = formulas.steps[step]
    return float(name) if operation == "constant" else math.nan


_ANNUAL = re.compile(r"^(annual|yearly)\b|\b(a year|per year|per annum)$", re.IGNORECASE)

_DECREMENT = re.compile(r"lapse|surrender|mortality|death|decrement", re.IGNORECASE)

_LONGEST_PERIOD = 0.25
"""A factor up to this is taken to turn a year's rate into that of a shorter period."""

_PASSING = ("add", "subtract", "negate", "absolute", "larger", "smaller", "multiply_add", "exp", "log")


def _check_periods(formulas: Formulas, events: Events) -> None:
    def annual(is_wanted: Callable[[str, Input], object], tables: bool) -> dict[int, str]:
        return {
            number: f"month.q(policy.{name})" if operation == "q" else f"policy.{name}"
            for number, (operation, _, name) in enumerate(formulas.steps)
            if (operation == "q" and tables)
            or (
                operation == "input"
                and _ANNUAL.search(formulas.inputs[name].meaning)
                and is_wanted(name, formulas.inputs[name])
            )
        }

    decrements = annual(lambda key, rule: _DECREMENT.search(f"{key} {rule.meaning}"), tables=True)
    rates = annual(lambda key, rule: rule.high <= 1, tables=True)
    expenses = annual(lambda key, rule: "expense" in key and rule.high > 1, tables=False)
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
            _refuse(formulas, events, "monthly", name, problem, found.__contains__, found.__contains__)

    once, twice = _converted(formulas, _still_annual(formulas, decrements))
    if formulas.monthly.state["policies"] in twice:
        problem = (
            "an annual rate is made monthly twice; leave state.mortality_rate, "
            "and any other rate that goes to monthly(), annual"
        )
        _refuse(formulas, events, "monthly", "policies", problem, twice.__contains__, once.__contains__)


def _still_annual(formulas: Formulas, sources: Mapping[int, str]) -> dict[int, str]:
    """Return the steps that hold one of these annual rates whole in every month, each with its source."""
    timing, found = _timing(formulas), dict(sources)
    shortening = _shortening(formulas, timing)
    carried = [name for name in formulas.balances if name not in ("policies", "account")]
    while True:
        known = len(found)
        for number, (operation, operands, name) in enumerate(formulas.steps):
            passed: Sequence[int] = ()
            if operation == "balance" and name in carried:
                passed = formulas.opening.state[name], formulas.monthly.state[name]
            elif operation in _PASSING:
                passed = operands
            elif operation == "multiply":
                passed = [step for step, factor in (operands, operands[::-1]) if factor not in shortening]
            elif operation == "divide" and _constant(formulas, operands[1]) < 1 / _LONGEST_PERIOD:
                passed = operands[:1]
            elif operation == "choose" and (operands[0] not in timing or found.keys() >= set(operands[1:])):
                passed = operands[1:]
            if source := next((found[step] for step in passed if step in found), None):
                found[number] = source
        if len(found) == known:
            return found


def _timing(formulas: Formulas) -> set[int]:
    """Return the steps that may pick out some months, by the calendar, a counter or a scenario's flag."""

    def is_money(step: Node) -> bool:
        return reads_scenario(step) or (step.operation == "balance" and step.name in ("policies", "account"))

    def counts_months(step: Node) -> bool:
        return step.operation == "balance" or step.name in ("index", "policy_month")

    counting, amounts = reached(formulas, counts_months)[0], reached(formulas, is_money)[0]
    found: set[int] = set()
    for number, (operation, operands, _) in enumerate(formulas.steps):
        is_read = any(reads_scenario(formulas.steps[operand]) for operand in operands)
        picks = number in counting and operation in (*COMPARISONS, "remainder", "modulo")
        if operation in ("less", "at_most") and _splits_years(formulas, operands):
            picks = False  # policy_month >= 12 picks out years, and every month of them
        if (is_read and operation in ("equal", "unequal")) or (
            number not in amounts and (picks or not found.isdisjoint(operands))
        ):
            found.add(number)
    return found


def _splits_years(formulas: Formulas, compared: Sequence[int]) -> bool:
    """Return whether the clock itself is compared with 12, 24 and so on, or with 12 times something."""
    steps = [formulas.steps[each] for each in compared]
    factors = [*compared, *(each for step in steps if step.operation == "multiply" for each in step.operands)]
    months = [_constant(formulas, each) for each in factors]
    return any(step.operation == "clock" for step in steps) and any(n > 0 and n % 12 == 0 for n in months)


def _shortening(formulas: Formulas, timing: Collection[int]) -> set[int]:
    """Return the steps by which an annual rate may be multiplied to give that of a month."""
    found = set(timing)
    for number, (operation, operands, name) in enumerate(formulas.steps):
        among = [operand in found for operand in operands]
        if (
            operation == "monthly"
            or 0 < abs(_constant(formulas, number)) <= _LONGEST_PERIOD
            or (operation == "input" and "month" in f"{name} {formulas.inputs[name].meaning}".lower())
            or (
                operation == "balance"
                and formulas.opening.state.get(name) in found
                and _is_fixed(formulas, name)
            )
            or (operation == "divide" and _constant(formulas, operands[1]) >= 1 / _LONGEST_PERIOD)
            or (operation in ("multiply", "divide") and any(among))
            or (operation == "choose" and any(among) and (among[0] or not _is_whole(formulas, operands[1:])))
            or (operation in _PASSING and all(among))
        ):
            found.add(number)
    return found


def _is_whole(formulas: Formulas, branches: Sequence[int]) -> bool:
    """Return whether both are constants and one leaves all of an annual rate, as in `0.2 if x else 1`."""
    constants = [_constant(formulas, branch) for branch in branches]
    return not any(map(math.isnan, constants)) and max(constants) >= 1


def _is_fixed(formulas: Formulas, balance: str) -> bool:
    return formulas.steps[formulas.monthly.state[balance]] == Node("balance", name=balance)


def _converted(formulas: Formulas, annual: Collection[int]) -> tuple[set[int], set[int]]:
    """Return the steps that hold an annual rate made monthly, and those that rest on one made so twice."""
    once, twice = set[int](), set[int]()
    for number, (operation, operands, _) in enumerate(formulas.steps):
        constants = [_constant(formulas, operand) for operand in operands]
        if operation == "monthly" or (operation == "divide" and constants[1] == 12):
            if operands[0] in once:
                twice.add(number)
            elif operands[0] in annual:
                once.add(number)
        elif operation in ("multiply", "choose", "larger", "smaller") and 12 not in constants:
            once.update([number] if once.intersection(operands) else [])
        if twice.intersection(operands):
            twice.add(number)
    return once, twice
