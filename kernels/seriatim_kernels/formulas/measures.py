"""What the engine totals from the state before and after a month's events."""

from collections.abc import Mapping

from seriatim_kernels.formulas.quantity import Quantity

OUTGO = ("death_benefits", "surrender_benefits", "maturity_benefits", "expenses", "commissions")
MEASURES = ("policies", "premiums", *OUTGO, "net_cashflow", "separate_account")
"""By month."""
CASH_VALUE, YEAR_END_ACCOUNT = "cash_value", "year_end_account"
CEDED = {measure: f"ceded_{measure}" for measure in ("net_cashflow", YEAR_END_ACCOUNT, CASH_VALUE)}
"""Every other total is net of reinsurance. These are the reinsurers' parts, where a segment cedes any."""
FOR_RESERVES = (*CEDED, *CEDED.values())


def measures_of(
    start: Mapping[str, Quantity], end: Mapping[str, Quantity], matures: bool, separate_account: bool
) -> dict[str, Quantity]:
    policies = start["policies"]
    held_before = policies * start["account"] if separate_account else policies.of(0)
    terms = [(1, end["premiums"]), *((-1, end[name]) for name in reversed(OUTGO))]
    if separate_account:
        terms += [(1, held_before), (1, end["fund_income"])]
        terms += [] if matures else [(-1, end["policies"] * end["account"])]
    return {
        "policies": policies.of(0) if matures else policies,
        **{name: end[name] for name in ("premiums", *OUTGO)},
        "net_cashflow": _signed_sum(terms, policies),
        "separate_account": held_before,
    }


def _signed_sum(terms: list[tuple[int, Quantity]], policies: Quantity) -> Quantity:
    """Done for every cell, so in few operations: terms per policy are added before they are scaled."""
    steps = policies.branches.graph.steps
    per_policy, others = policies.of(0), []
    for sign, term in terms:
        operation, operands, _ = steps[term.step]
        factors = [Quantity(policies.branches, operand) for operand in operands]
        if operation == "multiply" and policies.step in operands:
            per_policy += sign * factors[1 - operands.index(policies.step)]
        elif term.step != policies.of(0).step:
            others.append((sign, factors if operation == "multiply" else [term, term.of(1)]))
    total = policies * per_policy
    for sign, (one, other) in others:
        total = (sign * one).apply("multiply_add", other, total)
    return total
