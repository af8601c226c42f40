"""Formulas that resume a projection at a later date, from rows that carry every balance.

A rolled row is an ordinary row in which the inputs that open a balance, such as `account_value`, hold their
later values. The opening events run as ever, so shocks and the cash value read those inputs. A further input
adds to each balance whatever the opening events cannot know. A row without the further inputs is a new one.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from seriatim_kernels.dsl.inputs import Input
from seriatim_kernels.dsl.policy import LINKS
from seriatim_kernels.dsl.state import GENERAL_SHARE
from seriatim_kernels.ir.graph import (
    CARRIED,
    ROLLED_MONTHS,
    Formulas,
    Graph,
    Node,
    Phase,
    needed,
    settled_degrees,
)
from seriatim_kernels.ir.measures import POLICY_ASSETS, SEPARATE_ACCOUNT
from seriatim_kernels.ir.operations import Family
from seriatim_kernels.ir.treaties import treaties_of, treaty_keys, with_treaties

BEFORE_ROLL = "before_roll_"
"""Where monthly events read an input that has been rolled, they read its old value under this prefix."""

COUNT = "policy_count"
OPTIONS_HELD, OPTION_PAYOFF = "options_held", "option_payoff"
_INDEX = Node("clock", name="index")
_UNLIMITED = 1e300


def resumable(formulas: Formulas, also_kept: Collection[str] = ()) -> Formulas:
    """Return formulas that take rolled rows too. The old values of the inputs `also_kept` are kept."""
    if ROLLED_MONTHS in formulas.inputs:
        return formulas
    graph = Graph(formulas.nodes)
    rolled = graph.add("input", name=ROLLED_MONTHS)
    opening = formulas.opening.state | {
        name: graph.add("choose", rolled, source, formulas.opening.state[name])
        for name, source in _set_in_first_month(formulas).items()
    }
    formulas = replace(formulas, nodes=tuple(graph.nodes), opening=replace(formulas.opening, state=opening))
    read = _read_monthly(formulas)
    kept = [key for key in formulas.inputs if key in also_kept or key in read & rolled_inputs(formulas)]

    def in_total(key: str, is_per_policy: bool) -> int:
        given = graph.add("input", name=key)
        return graph.add("multiply", given, graph.add("input", name=COUNT)) if is_per_policy else given

    then = {graph.add("clock", name="index"): graph.add("add", graph.add("clock", name="index"), rolled)}
    for key in kept:
        now = graph.add("input", name=key)
        then[now] = graph.add("choose", rolled, in_total(before_roll(key), key == COUNT), now)
    monthly, maturity = (
        each and _with_nodes(graph, formulas, each, then) for each in (formulas.monthly, formulas.maturity)
    )
    assert monthly

    carried, zero = carried_balances(formulas), graph.constant(0)
    opened = {}
    for name, is_total in carried.items():
        # This is not `add`, which would drop an opening of 0 and so hide which operand was recorded.
        extra = in_total(CARRIED + name, is_total)
        opened[name] = graph.add("multiply_add", extra, graph.constant(1), opening.get(name, zero))
    # The cash value follows a balance that it was worked out from. An input or a constant may mean another.
    computed = {
        opening[name]: opened[name] for name in opened if graph.nodes[opening.get(name, zero)].operands
    }
    measures = _with_nodes(graph, formulas, formulas.opening, computed).measures

    if OPTIONS_HELD in formulas.balances and OPTION_PAYOFF in monthly.measures:
        # A new row's first month pays for the options that it holds. A rolled row has paid, and owns them.
        options = graph.add("add", graph.add("balance", name=OPTIONS_HELD), monthly.measures[OPTION_PAYOFF])
        options = graph.add("choose", graph.add("clock", name="index"), zero, options)
        others = monthly.measures.get(POLICY_ASSETS, monthly.measures[SEPARATE_ACCOUNT])
        monthly.measures[POLICY_ASSETS] = graph.add("add", others, graph.add("choose", rolled, options, zero))

    # The values were checked when they were given, and a rolled 1.0 is not a percent that lacks its sign.
    inputs = {key: replace(rule, percent_from=None) for key, rule in formulas.inputs.items()}
    inputs[ROLLED_MONTHS] = Input("whole", "months since the projection began", optional=True)
    further = [*(CARRIED + name for name in carried), *map(before_roll, kept)]
    inputs |= dict.fromkeys(further, Input("number", "", low=-_UNLIMITED, high=_UNLIMITED, optional=True))
    opens = Phase(opening | opened, measures, formulas.opening.checks)
    return replace(
        formulas, inputs=inputs, nodes=tuple(graph.nodes), opening=opens, monthly=monthly, maturity=maturity
    )


def before_roll(key: str) -> str:
    return BEFORE_ROLL + key.replace(".", "_")


def carried_balances(formulas: Formulas) -> dict[str, bool]:
    """Return the balances that a rolled row carries, and whether each is a total for the row's policies.

    A total is carried for one policy, so that it follows a change of the row's count.
    """
    ceding = with_treaties(formulas, treaties_of(formulas.inputs))  # A treaty may have a claim due.
    degrees, nodes = settled_degrees(ceding), ceding.nodes
    return {
        name: 1 in (degrees[ceding.opening.state[name]], degrees[ceding.monthly.state[name]])
        for name in ceding.balances
        if name != OPTIONS_HELD and not (_never_changes(ceding, name) and nodes[ceding.opened(name)].is_fixed)
    }


def opening_inputs(formulas: Formulas) -> dict[str, str]:
    """Return the input that stands for each balance in the in-force, where there is one.

    It is the input at which the balance opens, or else the nearest that the opening reads and that describes
    a position on the valuation date, as against a term of the contract.
    """
    inputs, read = formulas.inputs, _read_monthly(formulas)
    links = [link for link in LINKS if link not in ("needed_with", "same_as", "instead_of", "part_of")]
    taken = {
        COUNT,
        *treaty_keys(inputs),
        *(getattr(rule, link) for rule in inputs.values() for link in links),
    }
    free = [
        key
        for key, rule in inputs.items()
        if (rule.kind == "number" or rule.zero_before_issue) and not (rule.by_policy_year or key in taken)
    ]
    found = {"policies": COUNT}
    changing = [name for name in formulas.balances if not _never_changes(formulas, name)]
    for name in changing:
        if (key := formulas.nodes[formulas.opened(name)].input) in free and key not in found.values():
            found.setdefault(name, key)
    for name in changing:
        reads = _nearest_inputs(formulas, formulas.opened(name))
        for key in (key for key in reads if key in free and key not in found.values()):
            rule = inputs[key]
            is_position = (
                rule.zero_before_issue or rule.invested_in or (rule.part_of and name == GENERAL_SHARE)
            )
            if (is_position or key not in read) and not rule.instead_of:
                found.setdefault(name, key)
    return {name: found[name] for name in formulas.balances if name in found}


def rolled_inputs(formulas: Formulas) -> set[str]:
    """Return the inputs whose values a roll changes."""
    keys = set(opening_inputs(formulas).values())
    return keys | {key for key, rule in formulas.inputs.items() if rule.instead_of in keys}


def showing_balances(formulas: Formulas, month: str) -> Formulas:
    """Add the input `month`, and a measure for each balance that is 0 but at the start of that month."""
    graph = Graph(formulas.nodes)
    zero = graph.constant(0)
    is_then = graph.add("equal", graph.add("clock", name="index"), graph.add("input", name=month))
    shown = {
        CARRIED + name: graph.add("choose", is_then, graph.add("balance", name=name), zero)
        for name in formulas.balances
    }
    monthly, maturity = (
        each and replace(each, measures=each.measures | shown)
        for each in (formulas.monthly, formulas.maturity)
    )
    assert monthly
    return replace(
        formulas,
        inputs=formulas.inputs | {month: Input("whole", "")},
        nodes=tuple(graph.nodes),
        opening=Phase(formulas.opening.state, dict.fromkeys(formulas.opening.measures, zero)),
        monthly=monthly,
        maturity=maturity,
    )


def _nearest_inputs(formulas: Formulas, result: int) -> list[str]:
    """Return the inputs that a node's value is made of, breadth first. Conditions do not count."""
    found = [result]
    for index in found:
        node = formulas.nodes[index]
        found += [each for each in node.operands[node.family is Family.BRANCH :] if each not in found]
    return [key for index in found if (key := formulas.nodes[index].input)]


def _never_changes(formulas: Formulas, balance: str) -> bool:
    return formulas.nodes[formulas.monthly.state[balance]].balance == balance


def _results(phase: Phase) -> list[int]:
    return [*phase.state.values(), *phase.measures.values(), *(check.node for check in phase.checks)]


def _read_monthly(formulas: Formulas) -> set[str]:
    results = [index for phase in formulas.phases[1:] for index in _results(phase)]
    return {key for index in needed(formulas, results) if (key := formulas.nodes[index].input)}


def _set_in_first_month(formulas: Formulas) -> dict[str, int]:
    """Return the balances that month 0 sets to an input, as it does a loan, each with that input's node."""
    nodes, found = formulas.nodes, {}
    for node in (node for node in nodes if node.operation == "choose"):
        test, source, balance = (nodes[index] for index in node.operands)
        compared = {nodes[index] for index in test.operands if nodes[index].constant != 0}
        if test.operation == "equal" and compared == {_INDEX} and source.input and balance.balance:
            found[balance.name] = node.operands[1]
    return found


def _with_nodes(graph: Graph, formulas: Formulas, phase: Phase, changes: Mapping[int, int]) -> Phase:
    """Return a phase whose results are worked out with some nodes in place of others."""
    moved = dict(changes)
    for index in needed(formulas, _results(phase)):
        if index not in moved and not moved.keys().isdisjoint((node := formulas.nodes[index]).operands):
            moved[index] = graph.add(node.operation, *(moved.get(each, each) for each in node.operands))
    state, measures = (
        {name: moved.get(index, index) for name, index in part.items()}
        for part in (phase.state, phase.measures)
    )
    checks = tuple(replace(check, node=moved.get(check.node, check.node)) for check in phase.checks)
    return Phase(state, measures, checks)
