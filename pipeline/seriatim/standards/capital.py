"""C-3 risk-based capital for VM-21's contracts, by the macro tax adjustment of the NAIC's page LR027.

The formula is from secondary sources, so docs/hedging.md lists what is unverified.
"""

import math
from collections.abc import Mapping
from typing import Any

from seriatim.inputs.valuation import CapitalSettings
from seriatim.standards.figures import Figures
from seriatim.standards.reserves import Reserves

SCALAR = 0.25


def c3_capital(cte98: float, additional_amount: float, reserve: float, tax: CapitalSettings) -> float:
    """Return C-3 after tax. The credit for deferred tax is limited to the part that is not admitted."""
    deferred = 0.0 if tax.tax_reserve is None else (reserve - tax.tax_reserve) * tax.tax_rate
    after_tax = (cte98 + additional_amount - reserve) * (1 - tax.tax_rate)
    return max(0.0, SCALAR * (after_tax - min(deferred, tax.non_admitted_dta)))


def capital_of(settings: Mapping[str, Any], reserves: Reserves, filed: Figures) -> dict[str, float]:
    """Return the capital of all the segments that have a capital level, together and net of reinsurance."""
    levels = {name: level for name, each in reserves.items() if (level := each.facts.capital_level)}
    cte98 = math.fsum(reserves[name].tail(level).cte for name, level in levels.items())
    figures, tax = Figures({name: filed.segments[name] for name in levels}), CapitalSettings(**settings)
    reserve = figures.aggregate_reserve or 0.0
    c3 = c3_capital(cte98, reserve - figures.stochastic_reserve, reserve, tax)
    return {
        "cte98": cte98,
        "reserve": reserve,
        "c3": c3,
        "c3_before_tax": c3 / (1 - tax.tax_rate),
        "total_asset_requirement": reserve + c3,
    }
