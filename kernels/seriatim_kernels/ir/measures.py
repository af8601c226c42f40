"""What a product's formulas tell the rest of the engine: the measures to total, and the equity exposure.

A measure is an amount that a kernel can total over policies, by period and scenario.
"""

from collections import defaultdict
from collections.abc import Iterable

from seriatim_kernels.dsl.state import State, cash_flows_of
from seriatim_kernels.ir.graph import Formulas, needed

NET_CASHFLOW, CASH_VALUE, YEAR_END_ACCOUNT = "net_cashflow", "cash_value", "year_end_account"

SEPARATE_ACCOUNT, CEDED_PREFIX = "separate_account", "ceded_"

POLICY_ASSETS = "policy_assets"
"""A product with balances that are assets, such as loans, has this sum of them and the separate account."""

FOR_RESERVES = (NET_CASHFLOW, YEAR_END_ACCOUNT, CASH_VALUE)
"""Reserves are worked out from these measures and any hedge targets, so every projection totals them."""

MEASURES = ("policies", *cash_flows_of(State), NET_CASHFLOW, SEPARATE_ACCOUNT)
"""Every product has these monthly measures, and may declare more."""

RESERVED_NAMES = (
    *(*FOR_RESERVES, SEPARATE_ACCOUNT, POLICY_ASSETS, "net_premium_reserve", "due_and_deferred_premium"),
    *(CEDED_PREFIX + name for name in (*FOR_RESERVES, SEPARATE_ACCOUNT, POLICY_ASSETS)),
    *("segment", "scenario", "month", "policy_year", "age"),
)
"""A product's own cash flows and outputs share tables with these measures and columns."""


def year_end_accounts(formulas: Formulas) -> dict[str, int]:
    """Return the accounts to total at each year end, by name. Each goes with one of the cash values."""
    prefixes = (name.removesuffix(CASH_VALUE) for name in formulas.opening.measures)
    held = POLICY_ASSETS if POLICY_ASSETS in formulas.monthly.measures else SEPARATE_ACCOUNT
    return {each + YEAR_END_ACCOUNT: formulas.monthly.measures[each + held] for each in prefixes}


def periods_of(formulas: Formulas, measures: Iterable[str], months: int) -> dict[str, int]:
    """Return the number of periods in each total: the measures, the year-end accounts and the cash values."""
    years = dict.fromkeys(year_end_accounts(formulas), (months + 11) // 12)
    return dict.fromkeys(measures, months) | years | dict.fromkeys(formulas.opening.measures, 1)


def hedge_targets(products: Iterable[Formulas]) -> list[str]:
    return sorted({name for product in products for name in product.with_role("hedge target")})


def detail_measures(products: Iterable[Formulas]) -> tuple[str, ...]:
    """Return the monthly measures of a run with detail: the common ones, then the products' own by name."""
    declared = {name for product in products for name in (*product.cash_flows, *product.outputs)}
    return (*MEASURES, *sorted(declared.difference(MEASURES)))


def benefits_of(products: Iterable[Formulas]) -> list[str]:
    """Return the cash flows whose present value is an exclusion ratio's denominator."""
    marked = (product.with_role("death benefit", "survival benefit") for product in products)
    return list(dict.fromkeys(name for names in marked for name in names))


def conflicting_measures(products: Iterable[Formulas]) -> list[str]:
    """Return the names that two products declare with different meanings, which no one column could hold."""
    meanings: dict[str, set[object]] = defaultdict(set)
    for product in products:
        for name, flow in product.cash_flows.items():
            meanings[name].add((flow.sign, flow.role))
        for name in product.outputs:
            meanings[name].add(product.output_roles.get(name))
    return [name for name, found in meanings.items() if len(found) > 1]


def equity_exposure(formulas: Formulas) -> dict[str, str] | None:
    """Return the inputs that move with the market on the valuation date, each with its fund or its index.

    An input that is `part_of` another takes its amount or share out of the other's fund. The result is empty
    if nothing moves, and None if it is not clear what the product holds in each.
    """
    inputs, account = formulas.inputs, formulas.opened("account")
    funds = [key for key, rule in inputs.items() if rule.kind == "fund" and rule.role != "index"]
    marked = {key: rule.invested_in for key, rule in inputs.items() if rule.invested_in}
    exposure = {key: fund for key, fund in marked.items() if fund in funds}
    if not funds or not formulas.has_separate_account or formulas.nodes[account].constant == 0:
        return {key: index for key, index in marked.items() if key not in exposure}
    opened_from = {key for index in needed(formulas, [account]) if (key := formulas.nodes[index].input)}

    # An account that opens at one input needs no marks, so long as only one fund is left to hold each part.
    if whole := formulas.nodes[account].input:
        unmarked = [fund for fund in funds if fund not in exposure.values()]
        for key in (key for key, rule in inputs.items() if rule.part_of == whole):
            beside = [fund for fund in unmarked if fund.rpartition(".")[0] == key.rpartition(".")[0]]
            if len(beside) == 1:
                exposure.setdefault(key, beside[0])
        if len(left := [fund for fund in funds if fund not in exposure.values()]) == 1:
            exposure.setdefault(whole, left[0])

    is_clear = opened_from and opened_from <= exposure.keys() and set(funds) == set(exposure.values())
    return exposure | marked if is_clear else None
