"""What the engine totals from the state before and after a month's events."""

from collections.abc import Mapping

from seriatim_kernels.ir.tracer import Tracer

OUTGO = ("death_benefits", "surrender_benefits", "maturity_benefits", "expenses", "commissions")

MEASURES = ("policies", "premiums", *OUTGO, "net_cashflow", "separate_account")
"""By month."""

CASH_VALUE, YEAR_END_ACCOUNT = "cash_value", "year_end_account"

FOR_RESERVES = ("net_cashflow", YEAR_END_ACCOUNT, CASH_VALUE)


def measures_of(
    start: Mapping[str, Tracer], end: Mapping[str, Tracer], matures: bool, separate_account: bool
) -> dict[str, Tracer]:
    policies = start["policies"]
    held_before = policies * start["account"] if separate_account else policies.of(0)
    net_cashflow = end["premiums"]
    for name in OUTGO:
        net_cashflow -= end[name]
    if separate_account:
        held_after = 0 if matures else end["policies"] * end["account"]
        net_cashflow -= held_after - held_before - (end["fund_income"] - end["fund_manager_fees"])
    return {
        "policies": policies.of(0) if matures else policies,
        **{name: end[name] for name in ("premiums", *OUTGO)},
        "net_cashflow": net_cashflow,
        "separate_account": held_before,
    }
