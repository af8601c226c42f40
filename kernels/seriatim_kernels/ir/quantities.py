"""Turn any quantity on a product's state into a measure, which a kernel can total over policies.

A quantity's degree in the number of policies says whether it is a total already. Its degree in money then
tells an amount per policy, which can be summed, from a rate, which can only be averaged.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Literal

from seriatim_kernels.ir.graph import IN_FORCE_FOR, Formulas, Graph, Node, Phase, settled_degrees
from seriatim_kernels.ir.operations import Family

Kind = Literal["total", "amount", "rate", "neither"]
"""An amount and a rate are per policy. What is `neither` is in no proportion to the number of policies."""

AT_END = "_at_end"
SUM, WEIGHT = "sum of ", "weight of "  # A quantity's two measures have its name after these.

LARGEST_RATE = 1000
"""An input whose range goes beyond this is taken as an amount of money."""


def kinds_of(formulas: Formulas) -> dict[str, Kind]:
    """Return the kind of every named quantity. A balance has a name for each end of the month."""
    by_count, by_money = settled_degrees(formulas), settled_degrees(_counting_money(formulas))
    kinds: dict[str, Kind] = {}
    for name in (*formulas.traced, *formulas.balances):
        nodes = [_node(formulas, phase, name) for phase, _ in _phases_with(formulas, name)]
        counts, money = ({degrees[index] for index in nodes} - {None} for degrees in (by_count, by_money))
        if counts <= {1} or name in formulas.monthly.measures:
            kinds[name] = "total"
        elif counts == {0}:
            kinds[name] = "amount" if money == {1} else "rate"
        else:
            kinds[name] = "neither"
    return kinds


def with_sums(formulas: Formulas, names: Collection[str]) -> Formulas:
    """Return the formulas with a SUM and a WEIGHT measure for each of these quantities that they have.

    The weight is the policies in force, and the sum is a total as it is, or else the quantity times those.
    """
    graph, kinds = Graph(formulas.nodes), kinds_of(formulas)
    added: dict[bool, dict[str, int]] = {True: {}, False: {}}  # The key says whether the phase is monthly.
    for name in filter(kinds.__contains__, names):
        added[True] |= dict.fromkeys((SUM + name, WEIGHT + name), graph.constant(0))
        for phase, policies in _phases_with(formulas, name):
            node = _node(formulas, phase, name)
            total = node if kinds[name] == "total" else graph.add("multiply", policies, node)
            added[phase is formulas.monthly] |= {SUM + name: total, WEIGHT + name: policies}
    monthly, maturity = formulas.monthly, formulas.maturity
    return replace(
        formulas,
        nodes=tuple(graph.nodes),
        monthly=replace(monthly, measures=monthly.measures | added[True]),
        maturity=maturity and replace(maturity, measures=maturity.measures | added[False]),
    )


def _phases_with(formulas: Formulas, name: str) -> Iterator[tuple[Phase, int]]:
    """Yield each phase that has the quantity, with the node of the policies for which it holds."""
    if name.endswith(AT_END) and name.removesuffix(AT_END) in formulas.balances:
        yield formulas.monthly, formulas.monthly.state["policies"]  # A policy that matures leaves nothing.
        return
    at_start = formulas.nodes.index(Node("balance", name="policies"))
    for phase in formulas.phases[1:]:
        if name in formulas.balances or name in formulas.named(phase):
            yield phase, phase.state.get(IN_FORCE_FOR + name, at_start)


def _node(formulas: Formulas, phase: Phase, name: str) -> int:
    named = formulas.named(phase)
    return named[name] if name in named else formulas.nodes.index(Node("balance", name=name))


def _counting_money(formulas: Formulas) -> Formulas:
    """Return formulas in which each amount of money stands where the number of policies did."""

    def is_money(key: str) -> bool:
        rule = formulas.inputs[key]
        return rule.kind == "number" and rule.high > LARGEST_RATE and key != "policy_count"

    def swapped(node: Node) -> Node:
        if node.input or node.family in (Family.EQUALITY, Family.ORDER):
            return Node("input", name="policy_count" if node.input and is_money(node.name) else "")
        is_pair = len(node.operands) == 2 and node.family in (Family.KEEPS_PERIOD, Family.LIMIT)
        if is_pair or node.family is Family.BRANCH:
            # A number that is written in an event, as in `min(fee, 50)`, has the units of what it meets.
            condition, pair = node.operands[:-2], node.operands[-2:]
            if len(others := [index for index in pair if formulas.nodes[index].constant is None]) == 1:
                return node._replace(operands=(*condition, *others, *others))
        return node

    return replace(formulas, nodes=tuple(map(swapped, formulas.nodes)))
