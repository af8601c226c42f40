"""Reinsurance, as a step that divides a contract's formulas between the insurer and each treaty.

Events describe the contract before reinsurance. A treaty reads only the cash flows and their roles, so it
applies to any product. Each takes a share of what the earlier ones leave, and so at most the whole is ceded.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from seriatim_kernels.dsl.inputs import TREATY_ROLES, Input
from seriatim_kernels.dsl.state import CashFlowRole
from seriatim_kernels.ir.graph import Formulas, Graph, Node, Phase, needed, reached, settled_degrees
from seriatim_kernels.ir.measures import (
    CASH_VALUE,
    CEDED_PREFIX,
    NET_CASHFLOW,
    POLICY_ASSETS,
    SEPARATE_ACCOUNT,
    hedge_targets,
)
from seriatim_kernels.ir.rows import Floats

QUOTA_SHARE = "quota_share"
TREATY_FLOWS: dict[str, tuple[CashFlowRole, ...]] = {
    "premiums": ("gross premium",),
    "claims": ("death benefit", "survival benefit"),
    "allowances": ("expense",),
}
"""A treaty's measures, such as `yrt_claims`, add up its parts of the cash flows that have these roles."""

Amounts = dict[str, int]  # Each measure has its node.


def treaties_of(inputs: Mapping[str, Input]) -> dict[str, str]:
    """Return each treaty's name and the key of its share, in the order in which the treaties apply."""
    shares = [key for key, rule in inputs.items() if rule.role in TREATY_ROLES]
    shares.sort(key=lambda key: (key.partition("_")[2].partition(".")[0], inputs[key].role != "yrt share"))
    return {key.partition(".")[0]: key for key in (*shares, QUOTA_SHARE)}


def yrt_treaties(inputs: Mapping[str, Input]) -> list[str]:
    return [key.partition(".")[0] for key, rule in inputs.items() if rule.role == "yrt share"]


def treaty_keys(inputs: Mapping[str, Input]) -> set[str]:
    """Return the inputs that the treaties read, although no event does."""
    treaties = treaties_of(inputs)
    return {key for key in inputs if key.partition(".")[0] in treaties}


def shares_ceded(inputs: Mapping[str, Input], values: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the shares of the treaties to which any of these rows cedes."""
    return {name: values[key] for name, key in treaties_of(inputs).items() if (values[key] > 0).any()}


def treaty_measures(treaties: Iterable[str]) -> list[str]:
    return [f"{treaty}_{flow}" for treaty in treaties for flow in (*TREATY_FLOWS, NET_CASHFLOW)]


def retained_share(inputs: Mapping[str, Input], values: Mapping[str, Floats]) -> Floats:
    """Return the share of each row's account, cash value and net premium reserve that is not coinsured."""
    shares = (values[key] for name, key in treaties_of(inputs).items() if name not in yrt_treaties(inputs))
    return reduce(np.multiply, (1 - share for share in shares))


def ceded_amount(inputs: Mapping[str, Input], value_of: Callable[[str], Floats]) -> Floats:
    """Return the part of each policy's face amount that is ceded. The face less the account is at risk."""
    face, ceded = value_of("face_amount"), np.array(0.0)
    account = value_of("account_value") if (yrt := yrt_treaties(inputs)) else ceded
    for name, key in treaties_of(inputs).items():
        covered = face - ceded
        if name in yrt:
            covered = np.clip(covered - account - value_of(f"{name}.retention"), 0, value_of(f"{name}.limit"))
        else:
            account = account * (1 - value_of(key))
        ceded = ceded + covered * value_of(key)
    return ceded


def has_amount_at_risk(formulas: Formulas) -> bool:
    return _amount_at_risk(formulas, Graph(formulas.nodes)) is not None


def with_treaties(formulas: Formulas, treaties: Collection[str]) -> Formulas:
    """Return the formulas with every measure net of these treaties, and with measures for what is ceded."""
    return _Cession(formulas, treaties).formulas() if treaties else formulas


class _Cession:
    """The graph of a contract, while the arithmetic of its treaties is added to it."""

    def __init__(self, gross: Formulas, treaties: Collection[str]) -> None:
        self._gross, self._graph = gross, Graph(gross.nodes)
        self._zero, self._one = self._graph.constant(0), self._graph.constant(1)
        self._yrt = [name for name in yrt_treaties(gross.inputs) if name in treaties]
        self._at_risk = (_amount_at_risk(gross, self._graph) if self._yrt else None) or self._zero
        self._degrees = settled_degrees(gross)
        self._due: Amounts = {}  # These balances carry claims that fall at a month's end into the next.
        # Each treaty has its share, and the share of the contract that earlier treaties have not coinsured.
        self._shares: dict[str, tuple[int, int]] = {}
        self._retained = self._one
        for name, key in treaties_of(gross.inputs).items():
            if name in treaties:
                self._shares[name] = (share := self._graph.add("input", name=key)), self._retained
                if name not in self._yrt:
                    self._retained = self._times(self._retained, self._minus(self._one, share))

    def formulas(self) -> Formulas:
        gross = self._gross
        monthly, maturity = self._month(gross.monthly), gross.maturity and self._month(gross.maturity)
        opening = replace(
            gross.opening,
            state=dict.fromkeys(self._due, self._zero) | gross.opening.state,
            measures=self._divided(gross.opening, CASH_VALUE),
        )
        monthly.state.update(self._due)
        nodes, balances = tuple(self._graph.nodes), (*gross.balances, *self._due)
        return replace(
            gross, nodes=nodes, balances=balances, opening=opening, monthly=monthly, maturity=maturity
        )

    def _month(self, phase: Phase) -> Phase:
        """Return the monthly or the maturity phase, with its cash flows passed through each treaty."""
        left = {name: phase.measures[name] for name in (*self._gross.cash_flows, NET_CASHFLOW)}
        at_risk, by_treaty = self._at_risk, Amounts()
        for name, (share, retained) in self._shares.items():
            if name in self._yrt:
                excess = self._minus(at_risk, self._term(name, "retention"))
                excess = self._graph.add("larger", excess, self._zero)
                amount = self._times(share, self._graph.add("smaller", excess, self._term(name, "limit")))
                ceded = self._renewable_term(name, self._times(amount, self._term(name, "guaranteed")), phase)
            else:
                amount, ceded = (
                    self._times(share, at_risk),
                    self._coinsurance(name, share, retained, left, phase),
                )
            at_risk = self._minus(at_risk, amount)
            left |= {flow: self._minus(left[flow], part) for flow, part in ceded.items()}
            by_treaty |= self._settlement(name, ceded)

        # A trace shows the counts and the other totals that go with the net cash flows.
        named = self._gross.named(phase)
        totals = [
            name for name, index in named.items() if self._degrees[index] == 1 or name in phase.measures
        ]
        measures = {name: self._times(named[name], self._retained) for name in totals}
        coinsured = SEPARATE_ACCOUNT, POLICY_ASSETS, *hedge_targets([self._gross])
        for name in filter(phase.measures.__contains__, coinsured):
            measures |= self._divided(phase, name)
        measures |= left | by_treaty
        all_ceded = self._sum(by_treaty[f"{name}_{NET_CASHFLOW}"] for name in self._shares)
        return Phase(dict(phase.state), measures | {CEDED_PREFIX + NET_CASHFLOW: all_ceded}, phase.checks)

    def _renewable_term(self, name: str, amount: int, phase: Phase) -> Amounts:
        """Return the part of each cash flow that goes to a treaty which covers this amount on each policy."""
        gross, graph, premiums, claims = self._gross, self._graph, self._zero, self._zero
        if not gross.has_cover:
            return {}
        if phase is gross.monthly:
            rate = graph.add("monthly", self._rated(graph.add("q", name=f"{name}.mortality_table")))
            rate = self._times(rate, self._term(name, "premium_multiplier"))
            premiums = self._times(self._times(_exposed(gross), rate), amount)
            claims = self._times(phase.state["deaths"], amount)
        benefit = _death_benefit(gross)
        if gross.cash_flows[benefit].timing == "end":  # The claim is recovered when the benefit is paid.
            at_once = self._times(claims, graph.add("clock", name="at_last_age"))
            self._due.setdefault(due := f"{name}_claims_due", self._minus(claims, at_once))
            claims = self._sum([graph.add("balance", name=due), at_once])
        return {"premiums": premiums, benefit: claims, NET_CASHFLOW: self._minus(premiums, claims)}

    def _rated(self, rate: int) -> int:
        """Return a treaty's annual rate with the policy's rating and flat extra, whose deaths it pays."""
        graph = self._graph
        built_in = [key for key, rule in self._gross.inputs.items() if rule.adjustment]
        if "rating" in built_in:
            rate = self._times(rate, graph.add("input", name="rating"))
        if "flat_extra" in built_in:
            extra, years = (graph.add("input", name=key) for key in ("flat_extra", "flat_extra_years"))
            applies = graph.add("at_most", graph.add("clock", name="policy_year"), years)
            rate = self._sum([rate, self._times(graph.add("divide", extra, graph.constant(1000)), applies)])
        return rate

    def _coinsurance(self, name: str, share: int, retained: int, left: Amounts, phase: Phase) -> Amounts:
        """Return a share of the cash flows that are left. Allowances stand in for a share of the expenses."""
        ceded = {flow: self._times(share, amount) for flow, amount in left.items()}
        if name == QUOTA_SHARE:
            return ceded
        premiums = self._sum(phase.measures[flow] for flow in self._gross.with_role("gross premium"))
        per_policy = self._graph.add("divide", self._term(name, "policy_allowance"), self._graph.constant(12))
        allowances = self._times(premiums, self._term(name, "premium_allowance"))
        allowances = self._sum([allowances, self._times(phase.measures["policies"], per_policy)])
        allowances = self._times(allowances, self._times(share, retained))
        expenses = [ceded.pop(flow) for flow in self._gross.with_role("expense")]
        net = self._minus(self._sum([ceded[NET_CASHFLOW], *expenses]), allowances)
        return ceded | {"expenses": allowances, NET_CASHFLOW: net}

    def _settlement(self, treaty: str, ceded: Amounts) -> Amounts:
        """Return a treaty's measures, from its part of each of the contract's cash flows."""
        flows = {name: self._gross.with_role(*roles) for name, roles in TREATY_FLOWS.items()}
        return {
            f"{treaty}_{name}": self._sum(ceded[flow] for flow in own if flow in ceded)
            for name, own in (flows | {NET_CASHFLOW: [NET_CASHFLOW]}).items()
        }

    def _divided(self, phase: Phase, name: str) -> Amounts:
        """Return the retained and the ceded part of an amount that only coinsurance moves."""
        net = self._times(phase.measures[name], self._retained)
        return {name: net, CEDED_PREFIX + name: self._minus(phase.measures[name], net)}

    def _term(self, treaty: str, key: str) -> int:
        return self._graph.add("input", name=f"{treaty}.{key}")

    def _times(self, one: int, other: int) -> int:
        if self._zero in (one, other):
            return self._zero
        return one if other == self._one else self._graph.add("multiply", one, other)

    def _minus(self, one: int, other: int) -> int:
        return one if other == self._zero else self._graph.add("subtract", one, other)

    def _sum(self, terms: Iterable[int]) -> int:
        return reduce(partial(self._graph.add, "add"), filter(self._zero.__ne__, terms), self._zero)


def _death_benefit(formulas: Formulas) -> str:
    """Return the base policy's death benefit, which is the first that is paid. Later ones are riders."""
    state, names = formulas.monthly.state, formulas.with_role("death benefit")
    return next((name for name in names if formulas.nodes[state[name]].constant != 0), "")


def _amount_at_risk(formulas: Formulas, graph: Graph) -> int | None:
    """Add the benefit on one death, less the account that it releases, unless the formulas do not show it."""
    state = formulas.monthly.state
    if "deaths" not in state or (paid := state.get(_death_benefit(formulas))) is None:
        return None
    if "amount_at_risk" in state:
        return state["amount_at_risk"]
    # Dividing by the deaths would fail in a month without any, when a premium is still due.
    counted, _ = reached(formulas, lambda node: node.balance == "policies")
    for_one = {state["deaths"]: graph.constant(1)}
    for index in needed(formulas, [paid], lambda index: index in for_one or index not in counted):
        if not (node := formulas.nodes[index]).operands:
            return None
        for_one[index] = graph.add(node.operation, *(for_one.get(each, each) for each in node.operands))
    return graph.add("subtract", for_one.get(paid, paid), state.get("account_mid_month", state["account"]))


def _exposed(formulas: Formulas) -> int:
    """Return the policies from which the deaths are taken, which leaves out those who lapsed before."""
    state, monthly = formulas.monthly.state, formulas.monthly
    before = (formulas.nodes[index] for index in needed(formulas, [state["policies"]]))
    taking = (node for node in before if node == Node("subtract", (*node.operands[:1], state["deaths"])))
    return next((node.operands[0] for node in taking), monthly.measures["policies"])
